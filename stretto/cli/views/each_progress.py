"""A batch's progress: a bar on a terminal, and elsewhere a line now and then."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from stretto.batch.progress import Progress
from stretto.cli.asking import Pause
from stretto.cli.output import dollars, note, one_line
from stretto.client.events.rate_limits import watch_rate_limits
from stretto.client.handle import Handle

_LOG_EVERY = 10
_BAR_WIDTH = 20


@contextmanager
def showing(progress: Progress, handle: Handle[Any]) -> Iterator[Pause]:
    """Gives a way to keep the display off the screen for a while."""
    drawn, told = sys.stderr.isatty(), False

    def tell(waiting: str) -> None:
        nonlocal told
        progress.waiting = one_line(waiting)
        if waiting and not (drawn or told):
            told = True
            note(_facts(progress))

    async def log() -> None:
        while not drawn:
            await asyncio.sleep(_LOG_EVERY)
            note(_facts(progress))

    with ExitStack() as stack:
        for work in (watch_rate_limits(handle.connection, handle.id, tell), log()):
            stack.callback(asyncio.create_task(work).cancel)
        yield stack.enter_context(_bar(progress)) if drawn else nullcontext


def _facts(progress: Progress) -> str:
    rate, left = progress.rate, progress.time_left
    facts = [
        f"{progress.ended:,}/{progress.rows:,}",
        f"{progress.failed:,} failed" if progress.failed else "",
        f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min",
        "cost unknown" if progress.cost_usd is None else dollars(progress.cost_usd),
        "" if left is None else f"{left} left",
        progress.waiting,
    ]
    return "  ".join(filter(None, facts))


@contextmanager
def _bar(progress: Progress) -> Iterator[Pause]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def draw() -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(progress.rows, progress.ended, _BAR_WIDTH), _facts(progress))
        return line

    @contextmanager
    def paused() -> Iterator[None]:
        live.stop()
        try:
            yield
        finally:
            if not over:
                live.start()

    over = False
    with Live(get_renderable=draw, console=Console(stderr=True), transient=True) as live:
        try:
            yield paused
        finally:
            over = True
