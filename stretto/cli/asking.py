"""What `run` does about an approval or a question: ask at the terminal, or say how to answer."""

import asyncio
import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from stretto.activities.runtime.call import in_thread
from stretto.cli.output import end_question, note, put_question
from stretto.client.approvals import OnApproval, commands, wording
from stretto.client.handle import Handle
from stretto.core.data.errors import UsageError
from stretto.core.data.limits import parse_json
from stretto.core.wire.calls import Approval

Pause = Callable[[], AbstractContextManager[object]]
"""Keeps the progress view off the screen during a question."""

_LOOK_EVERY = 2


def asker(handle: Handle[Any], paused: Pause, *, piped: bool = False) -> OnApproval:
    """With `piped`, the next lines of stdin are the answers."""

    async def ask(approval: Approval) -> None:
        with paused():
            note(wording(approval, indent=2 if _seated() else None))
            if piped:
                await _from_pipe(handle, approval)
            elif not (_seated() and await _converse(handle, approval)):
                ways = "\n  or: ".join(commands(handle.id, approval))
                note(f"  Answer from another terminal: {ways}")

    return ask


async def next_line() -> str:
    """Empty at the end. It reads no further than the line, and never holds up an exit."""
    line: bytes = await asyncio.wrap_future(in_thread(io.FileIO(0, closefd=False).readline))
    return line.decode("utf-8-sig", "replace")


async def _from_pipe(handle: Handle[Any], approval: Approval) -> None:
    while line := await next_line():
        try:
            if await _reply(handle, approval, line.strip()):
                return
            note("That is no answer. An approval takes y, a, e JSON, or n and a reason.")
        except UsageError as error:
            note(str(error))
    raise UsageError(f'the input has ended, and "{handle.id}" still waits. Chat again to answer.')


def _seated() -> bool:
    """Whether someone can both see a question and answer it. A background job would be stopped."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0)


async def _converse(handle: Handle[Any], approval: Approval) -> bool:
    """False if the input ended before an answer came."""
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # what was typed ahead is no answer to this question
    question = f"Approve? [y]es, [a]lways for {approval.step}, [e]dit JSON, "
    question += "[n]o and an optional reason: "
    if approval.kind == "question" and approval.expects:
        schema = approval.expects.accepts
        question = (
            "Answer: " if schema == {"type": "string"} else f"Answer ({json.dumps(schema)}): "
        )
    while True:
        put_question(question)
        line = None
        try:
            line = await _line(handle, approval)
        finally:
            end_question(entered=bool(line))
        if line is None or approval not in await handle.approvals():
            note("The request no longer waits for an answer.")
            return True
        if not line:
            return False
        try:
            if await _reply(handle, approval, line.strip()):
                return True
        except UsageError as error:
            note(str(error))


async def _reply(handle: Handle[Any], approval: Approval, line: str) -> bool:
    """False if the line is no answer."""
    word, _, rest = line.partition(" ")
    match word.lower().rstrip(",:"), rest.strip():
        case _ if line and approval.kind == "question":
            await handle.answer(approval, line)
        case "y" | "yes" | "a" | "always" as yes, "":
            await handle.approve(approval, always=yes.startswith("a"))
        case "e" | "edit", text if text and (input := parse_json(text, "the input")) is not None:
            await handle.approve(approval, input=input)
        case "n" | "no", reason:
            await handle.deny(approval, reason)
        case _:
            return False
    return True


async def _line(handle: Handle[Any], approval: Approval) -> str | None:
    """None once the request has been answered elsewhere or withdrawn."""
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, typed.set)
    try:
        while True:
            try:
                await asyncio.wait_for(typed.wait(), _LOOK_EVERY)
                return os.read(0, 4096).decode(errors="replace")
            except TimeoutError:
                if approval not in await handle.approvals():
                    return None
    finally:
        loop.remove_reader(0)
