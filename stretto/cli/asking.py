"""The person at the terminal during a run: their approvals, answers and messages."""

import asyncio
import fcntl
import io
import json
import os
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from temporalio.service import RPCError

from stretto.activities.runtime.call import in_thread
from stretto.cli.output import end_question, note, put_question
from stretto.client.approvals import OnApproval, commands, wording
from stretto.client.handle import Handle
from stretto.core.data.errors import UsageError
from stretto.core.data.limits import parse_json
from stretto.core.wire.calls import Approval

Pause = Callable[[], AbstractContextManager[object]]
"""Keeps the progress view off the screen during a question."""

_LOOK_EVERY, _KEY_EVERY = 2, 0.1
_prompt = asyncio.Lock()
"""Held while one is open."""


def asker(handle: Handle[Any], paused: Pause, *, piped: bool = False) -> OnApproval:
    """With `piped`, the next lines of stdin are the answers."""

    async def ask(approval: Approval) -> None:
        async with _prompt:
            with paused():
                note(wording(approval, indent=2 if _seated() else None))
                if piped:
                    await _from_pipe(handle, approval)
                elif not (_seated() and await _converse(handle, approval)):
                    ways = "\n  or: ".join(commands(handle.id, approval))
                    note(f"  Answer from another terminal: {ways}")

    return ask


async def keep_steering(handle: Handle[Any], paused: Pause) -> None:
    """Enter alone opens a prompt. Other lines stay unread: they may be meant for the shell."""

    async def send(text: str) -> None:
        try:
            await tell(handle, text)
        except (UsageError, RPCError) as error:
            note(str(error))

    while os.isatty(0):
        await asyncio.sleep(_KEY_EVERY)
        async with _prompt:
            if not (_seated() and _bytes_typed() == 1 and os.read(0, 1) == b"\n"):
                continue
            with paused():
                text = (await _line("Message (Enter for none): ") or "").strip()
        if text:
            sending = asyncio.create_task(send(text))
            try:
                await asyncio.shield(sending)
            finally:  # if the run has just ended, they must hear that nobody got it
                await sending


async def tell(handle: Handle[Any], text: str, to: str | None = None) -> None:
    taken = await handle.send(text, to=to)
    note("Sent." if taken else "Sent. No agent has it yet, so the run keeps it for the next one.")


def _bytes_typed() -> int:
    """Of the lines that are complete."""
    return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)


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
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed ahead is no answer to this question
    question = f"Approve? [y]es, [a]lways for {approval.step}, [e]dit JSON, "
    question += "[n]o and an optional reason: "
    if approval.kind == "question" and approval.expects:
        schema = approval.expects.accepts
        question = (
            "Answer: " if schema == {"type": "string"} else f"Answer ({json.dumps(schema)}): "
        )

    async def is_over() -> bool:
        return approval not in await handle.approvals()

    while True:
        if (line := await _line(question, is_over)) is None or await is_over():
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


async def _line(question: str, is_over: Callable[[], Awaitable[bool]] | None = None) -> str | None:
    """None once it `is_over`, as when the request was answered elsewhere or withdrawn."""
    loop, typed, line = asyncio.get_running_loop(), asyncio.Event(), None
    put_question(question)
    loop.add_reader(0, typed.set)
    try:
        while True:
            try:
                await asyncio.wait_for(typed.wait(), _LOOK_EVERY)
                return (line := os.read(0, 4096).decode(errors="replace"))
            except TimeoutError:
                if is_over and await is_over():
                    return None
    finally:
        loop.remove_reader(0)
        end_question(entered=bool(line))
        if line is None and _seated():  # or half a line would go to whatever reads next
            with suppress(termios.error):
                termios.tcflush(0, termios.TCIFLUSH)
