"""One step's worth of a coding agent: a process, a workspace, a session and a checked answer."""

import asyncio

from acp import RequestError

from stretto.activities.acp import prompts
from stretto.activities.acp.catalog import choose
from stretto.activities.acp.failures import explain
from stretto.activities.acp.process import AgentProcess
from stretto.activities.acp.processes import AgentProcesses
from stretto.activities.acp.session import Session
from stretto.activities.acp.workspace import Workspace, open_workspace
from stretto.activities.models.structured import check_answer
from stretto.activities.runtime.call import Call
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import Schema
from stretto.core.data.values import Value
from stretto.core.wire.turns import Message, Reply, Setup, Turn


async def converse(
    model: str, setup: Setup, messages: list[Message], turn: Turn, call: Call
) -> Reply:
    choice = choose(model, call.services.settings)
    if setup.tools:
        raise StepError(
            f"{model} is a coding agent, which uses its own tools and can't be given "
            f'"{setup.tools[0].name}". Remove `tools` and `skills`, or use a model API.',
            "config",
        )
    async with call.services.get(AgentProcesses).lease(choice, turn.seat) as process:
        try:
            return await _work(process, setup, messages, turn, call)
        except RequestError as error:
            raise explain(error, choice, call.services.secrets) from None
        except TransientError as error:
            if error.kind == "timeout" and not process.lost:  # the step's own
                raise TransientError(f"{error}{process.last_words()}", "timeout") from None
            raise


async def _work(
    process: AgentProcess, setup: Setup, messages: list[Message], turn: Turn, call: Call
) -> Reply:
    async with open_workspace(process, call, warm=turn.seat is not None) as workspace:
        given = [file for message in messages for file in message.files]
        placed = await workspace.place(given, process.choice.id)
        workspace.expect(setup.outputs)
        session = Session(process, call)
        call.meter = session.meter
        async with call.timed():
            await process.start()
            await session.open(workspace.folder, setup.options)
            images = []
            if given and process.offers("promptCapabilities", "image"):
                images = await asyncio.to_thread(prompts.images, list(placed.values()))
            said = await session.prompt(prompts.opening(setup, messages, list(placed)), images)
            text, output = await _mend(said, session, workspace, setup, turn)
        await session.close()
        return Reply(
            model=process.choice.name,
            text=text,
            output=output.data,
            origin=output.origin,
            tool_calls=session.tool_calls,
            files=await workspace.collect(),
        )


async def _mend(
    said: list[str], session: Session, workspace: Workspace, setup: Setup, turn: Turn
) -> tuple[str, Value]:
    """The answer's text and output, after asking for whatever it lacks."""
    if (missing := workspace.missing()) and turn.repairs:
        said = await session.prompt(prompts.reminder(missing)) or said
    text, output = "\n\n".join(said), Value()
    if setup.output is not None:
        text, output = await _fitting(said, session, setup.output, turn)
    if missing := workspace.missing():
        choice = session.choice
        raise StepError(
            f"{choice.name} did not write {', '.join(missing)} as a plain file in its workspace. "
            f"Check its instructions, and that `permission` under {choice.section} lets it "
            f'write: it is "{choice.settings.permission}".',
            "missing_output",
        )
    return text, output


async def _fitting(
    said: list[str], session: Session, schema: Schema, turn: Turn
) -> tuple[str, Value]:
    """The last message and its value, once that fits the schema."""
    repairs = 0
    while True:
        text = said[-1] if said else ""
        output, problems = await asyncio.to_thread(check_answer, text, schema, turn.output_type)
        if not problems:
            return text, output
        if (repairs := repairs + 1) > turn.repairs:
            raise StepError(
                f"the answer of {session.choice.name} does not fit `output`: "
                f"{'; '.join(problems)}. Simplify the schema, or use a stronger model.",
                "invalid_output",
            )
        said = await session.prompt(prompts.repair(problems))
