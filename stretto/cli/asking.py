"""What `run` does about an approval: ask at the terminal, or say how to answer."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from stretto.cli.output import command, end_question, note, put_question
from stretto.client.approvals import OnApproval
from stretto.client.handle import Handle
from stretto.core.wire.calls import Approval

Pause = Callable[[], AbstractContextManager[object]]
"""Keeps the progress view off the screen during a question."""

_LOOK_EVERY = 2


def asker(handle: Handle[Any], paused: Pause) -> OnApproval:
    async def ask(approval: Approval) -> None:
        with paused():
            # In full: what is cut off can't be judged.
            shown = json.dumps(approval.input, ensure_ascii=False, indent=2 if _seated() else None)
            note(f"{approval.path} needs an approval for: {shown}")
            if not (_seated() and await _converse(handle, approval)):
                approve, deny = (command(v, handle.id, approval.id) for v in ("approve", "deny"))
                note(f"  Answer from another terminal: {approve}\n  or: {deny}")

    return ask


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
    question = f"Approve? [y]es, [a]lways for {approval.step}, [n]o and an optional reason: "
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
        word, _, reason = line.strip().partition(" ")
        match word.lower().rstrip(",:"), reason:
            case "y" | "yes" | "a" | "always" as yes, "":
                await handle.approve(approval, always=yes.startswith("a"))
                return True
            case "n" | "no", _:
                await handle.deny(approval, reason.strip())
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
