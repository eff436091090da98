"""The agent loop: ask the model, run the tools it asks for, and go on until it answers."""

from typing import Any

from stretto.core.data.errors import StepError
from stretto.core.data.files import File
from stretto.core.data.plain import Data
from stretto.core.data.results import Result, ToolCall
from stretto.core.data.usage import NOTHING, Account
from stretto.core.data.values import Value
from stretto.core.wire.plans import AgentPlan
from stretto.core.wire.runs import SAID
from stretto.core.wire.turns import MISFIT, WRITE_FILE, Caching, Message, Reply, Setup, Turn
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.agent.identity import Identity
from stretto.workflows.shapes.agent.steering import Steering
from stretto.workflows.shapes.agent.toolbox import Toolbox

RETRIES = 4


class _Checkpoint(Data):
    """An agent that has just asked for tools. A fresh history takes it up from here."""

    reply: Reply
    turns: int
    """Those that count towards `max_turns`."""
    rounds: int
    repairs: int
    files: dict[str, File]
    tool_calls: list[ToolCall]
    used: list[str]
    account: Account
    context: int
    clock: float


async def agent(plan: AgentPlan, value: Value, scope: Scope) -> Result[Any]:
    model = scope.ambient.model_for(plan.model)
    instructions = plan.instructions
    if not isinstance(instructions, str):
        instructions = (await scope(instructions, Value(), "instructions")).text
        scope = scope.apart()  # a checkpoint counts only the turns
        scope.tally.model = model
    async with Toolbox(plan, value, scope, model) as tools:
        talk = _Conversation(plan, scope, model, instructions, tools)
        await talk.identity.settle(tools.steps)
        with Steering(plan, scope) as steering:
            messages = [Message(role="user", text=value.prompt, files=value.files, is_task=True)]
            turns = 0
            if checkpoint := talk.restore():
                turns = checkpoint.turns
                steering.skip_to(checkpoint.rounds)
                messages = await tools.use(checkpoint.reply, talk.identity)
            while True:
                messages += await tools.background.news(steering.turn + 1)
                messages += steering.news(live=talk.is_live)
                with tools.telling():
                    reply = await talk.say(messages)
                    while reply.again:
                        if reply.summary:
                            scope.emit(
                                "compacted", summary=reply.summary, transcript=reply.transcript
                            )
                        reply = await talk.say([])
                if reply.tool_requests or tools.background.pending:
                    turns += 1
                    if turns >= plan.max_turns:
                        raise StepError(
                            f"there is no final answer after {plan.max_turns} turns. "
                            "Raise max_turns, then resume.",
                            "max_turns",
                        )
                    talk.checkpoint(reply, turns, steering.turn)
                    messages = await tools.use(reply, talk.identity)
                    if not messages:
                        await tools.background.wait(steering.arrival(live=talk.is_live))
                elif complaint := talk.complaint(reply):
                    messages = [Message(role="user", text=complaint, minor=True)]
                elif not talk.identity.outlasting and steering.holds_up_the_end():
                    messages = await talk.reopen(reply)
                else:
                    talk.identity.finish(tools.steps, tools.used)
                    output = reply.text if plan.output is None else reply.output
                    files = list(talk.files.values())
                    origin = reply.origin if reply.text.strip() or files else {"blank": True}
                    return Result(output=output, text=reply.text, files=files, origin=origin)


class _Conversation:
    def __init__(
        self, plan: AgentPlan, scope: Scope, model: str | None, instructions: str, tools: Toolbox
    ) -> None:
        self._plan, self._scope = plan, scope
        self._setup: Setup | None = Setup(
            model=model,
            instructions=instructions + tools.instructions,
            tools=tools.specs,
            output=plan.output,
            outputs=plan.outputs,
            temperature=plan.temperature,
            options=plan.options,
        )
        self.identity = Identity(plan, scope, self._setup)
        self._tools = tools
        self._prior = scope.ambient.prior if tools.is_followed or not scope.run.old_keys else None
        self._keep = tools.is_followed or tools.can_work_in_background
        self._repairs = 0
        self.files: dict[str, File] = {}

    @property
    def is_live(self) -> bool:
        return self.identity.is_live(self._prior)

    @property
    def _cache(self) -> Caching:
        """That a conversation goes on, the worker sees for itself."""
        plan = self._plan
        shared = plan.cache == "always" or plan.prefixes.keys() & self._scope.repeated
        return "off" if not plan.cache else "shared" if shared else "once"

    async def reopen(self, reply: Reply) -> list[Message]:
        """To go on after a final answer, whose transcript is stored only when it is needed."""
        if reply.transcript is None:
            said = Message(role="assistant", text=reply.text, model=reply.model)
            turn = self._last.model_copy(update={"messages": [*self._last.messages, said]})
            self._prior = await self._scope.calls.free_call("keep", turn)
        return []

    async def say(self, messages: list[Message]) -> Reply:
        plan, scope = self._plan, self._scope
        turn = self._last = Turn(
            prior=self._prior,
            setup=self._setup,
            messages=messages,
            max_tokens=plan.max_tokens,
            output_type=plan.output_type,
            keep=self._keep,
            seat=scope.pool,
            repairs=plan.repairs,
            compact=plan.compact,
            max_tool_result=plan.max_tool_result,
            cache=self._cache,
            values=scope.run.request.values,
        )
        for message in messages:
            if message.role == "user" and message.from_person:
                self._tools.note(scope.path, message)
        retries = RETRIES if scope.ambient.retries is None else scope.ambient.retries
        reply = Reply.model_validate(await self.identity.ask(turn, retries))
        if not self.identity.scope_after(self._prior).ambient.pinned:  # or it had another setup
            self._setup = None
        self.files.update((file.path, file) for file in reply.files)
        scope.result.tool_calls += reply.tool_calls
        self._go_on_from(reply)
        return reply

    def checkpoint(self, reply: Reply, turns: int, rounds: int) -> None:
        scope = self._scope
        if not self._tools.background.pending:  # which only its own turn can start again
            state = _Checkpoint(
                reply=reply,
                turns=turns,
                rounds=rounds,
                repairs=self._repairs,
                files=self.files,
                tool_calls=scope.result.tool_calls,
                used=sorted(self._tools.used),
                account=scope.tally.account,
                context=scope.tally.context,
                clock=scope.tally.clock,
            )
            scope.reuse.rollover.checkpoint(scope.ambient.place, f"{scope.key}/turn", state)

    def restore(self) -> _Checkpoint | None:
        scope = self._scope
        if not (carried := scope.reuse.rollover.carried(f"{scope.key}/turn")):
            return None
        state = _Checkpoint.model_validate(carried)
        self._repairs, self.files, self._tools.used = state.repairs, state.files, set(state.used)
        scope.result.tool_calls = state.tool_calls
        scope.tally.add(state.account.model_copy(update={"fresh": NOTHING}))
        scope.tally.context = state.context
        scope.tally.waited_until(state.clock)
        self._go_on_from(state.reply)
        return state

    def _go_on_from(self, reply: Reply) -> None:
        scope, self._prior = self._scope, reply.transcript
        if self._tools.is_followed and scope.run.format == 1:
            scope.run.transcript = reply.transcript
        elif self._tools.is_followed:
            scope.run.log.drop(SAID)
            scope.run.log.add(SAID, scope.path, scope.span, {"transcript": reply.transcript})

    def complaint(self, reply: Reply) -> str | None:
        """What the model must mend in this answer. Raises once it has had its chances."""
        missing = [path for path in self._plan.outputs if path not in self.files]
        if not (missing or reply.problems):
            return None
        self._repairs += 1
        # A resumed run gets the same answers again, so it goes on where this one gave up.
        goes_on = not self._scope.ambient.trial and self._scope.recall("gave up", self._prior)
        if self._repairs > self._plan.repairs and not goes_on:
            self._scope.decide(True, "gave up", self._prior)
            if missing:
                raise StepError(
                    f"the agent didn't write {', '.join(missing)}. "
                    "Ask for it in the instructions, or use a stronger model.",
                    "missing_output",
                )
            raise StepError(
                f"the answer breaks the output's schema: {'; '.join(reply.problems)}. "
                "Resume to ask again, or use a stronger model.",
                "invalid_output",
            )
        if missing:
            return f"You have not written {', '.join(missing)}. Do so now with {WRITE_FILE}."
        faults = "".join(f"\n- {problem}" for problem in reply.problems)
        return f"{MISFIT}{faults}\nAnswer again, with the JSON alone."
