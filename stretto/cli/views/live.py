"""Progress on stderr while a command waits: a tree on a terminal, and else a few lines."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from stretto.cli.output import note, one_line
from stretto.cli.views import words
from stretto.cli.views.tree import Node, Tree
from stretto.client.events.rate_limits import watch_rate_limits
from stretto.client.handle import Handle
from stretto.core.wire.events import CallFinished, Event, StepFinished

if TYPE_CHECKING:
    from rich.live import Live

_FRAME = 0.1
_TALLEST = 30
_LAST_FRAME_WAIT = 0.5
_MOST_LINES = 20
_REPORT_EVERY = 15


class View:
    delay = 1.0
    """A run that ends sooner is not looked at."""

    def __init__(self) -> None:
        self.tree = Tree(keep=_TALLEST)
        self.on_screen = False
        self._waiting = ""
        self._lines = 0
        self._reported_at = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the terminal to the caller, as for a question."""
        yield

    def take_in(self, event: Event) -> None:
        self.tree.take_in(event)
        node = self.tree.nodes.get(event.span)
        if self._lines >= _MOST_LINES or node is None:
            return
        if isinstance(event, StepFinished) and node.parent and node.parent is self.tree.root:
            told = words.figures(event.duration_ms / 1000, event.usage)
            self._say(f"{event.path}: {'resumed' if event.resumed else event.status} ({told})")
        elif isinstance(event, CallFinished) and event.error and event.error.transient:
            self._say(f"{event.path}: try {event.attempt} failed: {event.error.message}")

    def waits(self, waiting: str) -> None:
        if waiting and (not self._waiting or time.monotonic() - self._reported_at > _REPORT_EVERY):
            self._waiting = waiting
            self._say(waiting)

    def refresh(self) -> None:
        root, due = self.tree.root, time.monotonic() - self._reported_at > _REPORT_EVERY
        if root and due and (root.rows or self._lines >= _MOST_LINES) and not self.tree.approvals:
            so_far = words.figures(root.seconds(datetime.now(UTC)), root.usage)
            self._say(f"{root.path}: {words.remarks(root) or 'running'} ({so_far})")

    def close(self) -> None:
        pass

    def _say(self, line: str) -> None:
        self._lines, self._reported_at = self._lines + 1, time.monotonic()
        note(one_line(line))


class _TreeView(View):
    delay = 0.15

    def __init__(self) -> None:
        super().__init__()
        self._terminal = sys.stderr
        self._live: Live | None = None
        self._pauses = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._clear()
        try:
            yield
        finally:
            self._pauses -= 1

    def take_in(self, event: Event) -> None:
        self.tree.take_in(event)

    def waits(self, waiting: str) -> None:
        self._waiting = one_line(waiting)

    def refresh(self) -> None:
        from rich.console import Console
        from rich.live import Live

        from stretto.cli.views.frame import frame

        if self._pauses or self.tree.root is None:
            return
        if self._live is None:
            self._live = Live(
                console=Console(file=self._terminal), auto_refresh=False, transient=True
            )
            self._live.start()
            self.on_screen = True
        width, height = self._live.console.size
        lines = max(2, min(height - 3, _TALLEST))
        drawing = frame(self.tree, datetime.now(UTC), width - 2, lines)
        if self._waiting and not self.tree.result:
            drawing.append(f"\n{self._waiting}", "yellow")
        elif os.isatty(0) and any(map(_listens, self.tree.nodes.values())):
            drawing.append("\nPress Enter to send a message.", "dim")
        self._live.update(drawing, refresh=True)

    def close(self) -> None:
        """The last frame stays, if it shows the end."""
        if self.on_screen and self.tree.result:
            self.refresh()
            if self._live:
                self._live.transient = False
        self._clear()

    def _clear(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def _listens(node: Node) -> bool:
    return node.kind == "agent" and node.status == "running"


@contextlib.asynccontextmanager
async def live(handle: Handle[Any]) -> AsyncIterator[View]:
    """Shows the run while the block lasts. Trouble with the view never affects the run."""
    drawable = sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    view = _TreeView() if drawable else View()

    async def read() -> None:
        await asyncio.sleep(view.delay)
        async with contextlib.aclosing(handle.events()) as events:
            async for event in events:
                view.take_in(event)

    async def draw() -> None:
        while not (await asyncio.wait([reading], timeout=_FRAME))[0]:
            if view.tree.root:
                view.refresh()

    reading = asyncio.create_task(read())
    watching = watch_rate_limits(handle.connection, handle.id, view.waits)
    tasks = reading, asyncio.create_task(draw()), asyncio.create_task(watching)
    try:
        yield view
        if view.on_screen:
            await asyncio.wait([reading], timeout=_LAST_FRAME_WAIT)
    finally:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(OSError):  # the terminal may be gone
            view.close()
        for error in ends:
            if isinstance(error, Exception):
                logging.getLogger("stretto").warning("progress could not be shown: %s", error)
