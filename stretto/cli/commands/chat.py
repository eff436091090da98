"""`stretto chat`."""

import os
from typing import Any

from stretto.cli.connecting import load_for, open_client
from stretto.cli.inputs import read_budget, read_context
from stretto.cli.options import BudgetUsd, Context, Model, ProjectFolder, TaskQueue
from stretto.cli.output import command, end_question, note, put_question


async def chat(
    name: str,
    /,
    *,
    conversation: str | None = None,
    model: Model = None,
    budget: BudgetUsd = None,
    context: Context = None,
    task_queue: TaskQueue = None,
    project: ProjectFolder = None,
) -> int:
    """Talk with a step. Each line is a turn, or the answer to an open question or approval.

    Args:
        name: An agent, a workflow, or a step in steps.py.
        conversation: Go on with the conversation of this name. Default: a new one.
    """
    options: dict[str, Any] = {"model": model, "budget": read_budget(budget, None)}
    options["context"] = read_context(context or ())
    loaded = load_for(name, project, task_queue)

    from stretto.cli.asking import next_line
    from stretto.cli.attending import attend
    from stretto.client.ids import new_id

    conversation, status = conversation or new_id(name), 0
    async with open_client(loaded, task_queue, named=project) as client:
        turns = await client.conversation(conversation).resume()
        note(
            f"Ctrl-D leaves. To come back: {command('chat', name, '--conversation', conversation)}"
        )
        while True:
            for turn in turns:
                status = await attend(turn, json=False, project=project, piped=not os.isatty(0))
            if os.isatty(0):
                put_question("> ")
            end_question(entered=bool(line := await next_line()))
            if not line:
                return status
            turns = []
            if text := line.strip():
                turns = [await client.start(name, text, conversation=conversation, **options)]
