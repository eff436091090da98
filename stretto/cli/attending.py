"""Staying with a run until it ends, and saying how it ended."""

import asyncio
import contextlib
import json as jsonlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stretto.cli.asking import Pause, asker, keep_steering
from stretto.cli.failures import FAILED, INTERRUPTED
from stretto.cli.output import command, counted, emit, emit_json, note, one_line
from stretto.cli.views import words
from stretto.cli.views.live import live
from stretto.client.handle import Handle
from stretto.client.history.histories import LiveHistories
from stretto.client.history.progress import progress
from stretto.client.liveness import has_worker
from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import RunFailed
from stretto.core.data.results import Result
from stretto.core.data.values import to_json

_CANCELLING = "Cancelling, and keeping the calls that finish. Press Ctrl-C again to leave at once."
_SHOW_CURSOR = "\x1b[?25h"


async def attend(
    handle: Handle[Any],
    *,
    json: bool,
    project: Path | None = None,
    again: str | None = None,
    piped: bool = False,
    detach: bool = False,
) -> int:
    """Show progress, ask for approvals, print the result, and return the exit status.

    `again` is the command that carries on, where that is not `stretto resume`.
    """
    if detach:
        return await leave(handle, json=json)
    again = again or command("resume", handle.id, *(("--project", project) if project else ()))
    began = time.monotonic()
    with cancelling_on_interrupt(handle, again):
        async with live(handle) as view:
            result = await ending_of(handle, view.paused, piped=piped)
    if result.error:
        note(await _failure_text(handle, result, again))
    else:
        note(_summary(handle.id, result, time.monotonic() - began))
    if json:
        emit_json(result)
    elif not result.error and (output := to_json(result.output)) is not None:
        plain = isinstance(output, str)
        emit(output if plain else jsonlib.dumps(output, ensure_ascii=False, indent=2))
    return FAILED if result.error else 0


async def ending_of(handle: Handle[Any], paused: Pause, *, piped: bool = False) -> Result[Any]:
    """The result, also that of a failure. Approvals and messages are taken on the way."""
    while handle.taken_over:
        await ending_of(handle.taken_over.pop(0), paused, piped=piped)
    steering = asyncio.create_task(keep_steering(handle, paused))
    try:
        return await handle.result(on_approval=asker(handle, paused, piped=piped))
    except RunFailed as failure:
        return failure.result
    finally:
        steering.cancel()
        await asyncio.gather(steering, return_exceptions=True)


async def leave(handle: Handle[Any], *, json: bool) -> int:
    """For `--detach`."""
    run = await LiveHistories(handle.connection.temporal).describe(handle.id, handle.run_id)
    status = await handle.status()
    if json:
        emit_json(Result(id=handle.id, status=status))
    else:
        emit(handle.id)
    if status == "running" and not await has_worker(handle.connection, run):
        note(
            f'No worker serves the queue "{run.task_queue}", so the run waits. Start one in the '
            f"project's folder: {command('worker', '--task-queue', run.task_queue)}"
        )
    note(f"Follow it with: {command('watch', handle.id)}")
    return 0


@contextlib.contextmanager
def cancelling_on_interrupt(handle: Handle[Any], again: str) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM cancels the run, and the second ends this process."""
    loop = asyncio.get_running_loop()
    asked: list[object] = []

    # Not the loop's own handlers: those never run while a step blocks the loop.
    def interrupted(*_: object) -> None:
        if asked:
            cursor = _SHOW_CURSOR if sys.stderr.isatty() else ""
            with contextlib.suppress(OSError):
                os.write(2, f"{cursor}\nLeft without waiting. To carry on: {again}\n".encode())
            os._exit(INTERRUPTED)
        asked.append(asyncio.run_coroutine_threadsafe(handle.cancel(), loop))
        # From a thread, because this handler may have cut into a write to stderr.
        threading.Thread(target=note, args=[_CANCELLING]).start()

    before = {each: signal.signal(each, interrupted) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


async def _failure_text(handle: Handle[Any], result: Result[Any], again: str) -> str:
    """The place, the cause, what is kept, and the next move."""
    assert result.error
    if result.error.kind == "changed":  # it names both ways on
        return str(RunFailed(result)).replace(command("resume", handle.id), again)
    try:
        calls = (await progress(handle.connection, handle.id, handle.run_id)).calls
    except StepError:  # a blob is missing, which is no reason to hide the failure itself
        return str(RunFailed(result))
    kept = f"{counted(calls, 'finished call')} {'is' if calls == 1 else 'are'} kept"
    match result.error.kind:
        case "auth":
            move = f"Fix the key, then: {again}"
        case "budget" if result.error.message.startswith("the run "):
            move = f"To spend more: {again} {budget_flag(result.error)}"
        case "denied":
            move = f"To be asked again: {again}"
        case "cancelled":
            move = f"To carry on: {again}"
        case _:
            move = f"{'Later' if result.error.transient else 'Fix that, then'}: {again}"
    return f"{RunFailed(result)}\n  {kept if calls else 'No call had finished'}. {move}"


def budget_flag(error: ErrorInfo) -> str:
    """The option that raises the cap which the run reached."""
    return "--budget-tokens N" if "tokens" in error.message else "--budget USD"


def _summary(id: str, result: Result[Any], seconds: float) -> str:
    text = f"run {id} completed ({words.figures(seconds, result.usage)}){words.savings(result)}"
    if result.files:
        fetch = command("files", id, "--out", ".")
        text += f"\n  It made {counted(len(result.files), 'file')}. To download: {fetch}"
    for message in result.unread:
        text += f"\n  No agent came to read: {one_line(message)[:200]}"
    return text
