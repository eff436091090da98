"""Sends a conversation its next turn, and takes over the turns whose process is gone."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from stretto.activities.storage.blobs import Blobs
from stretto.activities.turns.transcripts import everything
from stretto.client.archive.deleting import GRACE, Deleted, delete_conversation
from stretto.client.handle import Handle
from stretto.client.history.heads import Seen, Turns
from stretto.client.history.turns import extended
from stretto.client.launcher import Starter
from stretto.client.liveness import has_worker, latest_state
from stretto.client.projects import Owner
from stretto.client.resuming import Changes, Latest, Resume
from stretto.core.data.errors import StrettoError, UsageError
from stretto.core.data.limits import check_size
from stretto.core.data.plain import whole_text
from stretto.core.steps.step import Step
from stretto.core.wire import runs
from stretto.core.wire.turns import Message
from stretto.workers.private_queue import is_private

History = Sequence[Mapping[str, str] | Message]
_LOOK_EVERY, _ASKS_WITHIN = 2, 15


class Conversation:
    """Made by `client.conversation(name)`. It outlives its runs."""

    def __init__(
        self, name: str, client: Starter, watch: Callable[[Awaitable[None]], None]
    ) -> None:
        self.name, self._client, self._watch = name, client, watch
        self._connection, self._sending = client.connection, asyncio.Lock()
        self._turns = Turns(client.connection.temporal, client.connection.blobs, name)
        self._watching = False

    async def messages(self) -> list[Message]:
        """Those of the turns that have ended. Each has `text` and a `role`."""
        head, _ = await self._turns.advance()
        return await everything(self._connection.blobs, head.transcript)

    async def resume(self, step: Step[Any, Any] | None = None) -> list[Handle[Any]]:
        """The turns that are open, in their order. Any whose process is gone goes on here."""
        async with self._sending:
            return [handle for handle, _ in (await self._take_up(step))[0]]

    async def delete(self, *, grace: timedelta = GRACE) -> Deleted:
        """Remove its transcript and its runs, as `Client.delete` does. No turn may be open."""
        return await delete_conversation(self._connection, self.name, grace)

    async def _send(
        self, request: runs.RunRequest, step: Step[Any, Any] | None, seed: str | None
    ) -> Handle[Any]:
        client, taken = self._client, list[Handle[Any]]()
        async with self._sending:
            while True:
                found, number, so_far = await self._take_up(step)
                taken += [handle for handle, resumed in found if resumed]
                if seed and number > 1:
                    raise UsageError(
                        f'conversation "{self.name}" has begun, and `history` only starts one. '
                        "Leave it out, or choose a new name."
                    )
                so_far = runs.Conversation(prior=seed) if seed else so_far
                turn = request.model_copy(update={"conversation": so_far})
                with suppress(WorkflowAlreadyStartedError):  # one client starts each number
                    id = f"{self.name}/{number}"
                    handle = await client.launcher.launch(id, turn, step, client.task_queue)
                    break
        handle.taken_over = taken
        return handle

    async def _take_up(
        self, step: Step[Any, Any] | None, *, standing: bool = True
    ) -> tuple[list[tuple[Handle[Any], bool]], int, runs.Conversation]:
        """The open turns and whether each was taken over, and the next one's number and start."""
        client, turns, found, seen = self._client, self._turns, [], Seen()
        head, first_open = await turns.advance(seen=seen)
        ownership, served, last = client.launcher.ownership, dict[str, bool](), None
        async for last in turns.since(head.turn, seen):
            await ownership.check_id(last, client.task_queue, conversation=self.name)
            asked = last.raw_description.workflow_extended_info.cancel_requested
            run = await latest_state(self._connection, last.id) if asked else last
            if not await turns.is_open(run):
                continue
            if (queue := run.task_queue) not in served and not run.close_time:
                ours = is_private(queue) or (standing and not client.task_queue)
                served[queue] = not ours or await has_worker(self._connection, run)
            name = await run.memo_value(runs.STEP, None)
            own = step if step and name == step.name else None
            # Unasked, it leaves a step that it lacks to a process that has it.
            able = standing or own or name in client.plugin.host.catalog.steps
            if not run.close_time and (served[queue] or not able):
                found.append((Handle(self._connection, run.id, run.run_id, own), False))
                if is_private(queue) and run.id not in client.plugin.host.own_runs:
                    self.keep_taking_up(step)
            else:
                found.append((await self._take_over(run, own), True))
        if head.run_id and not last:
            owner = Owner.model_validate(head.owner) if head.owner else None
            ownership.check(owner, head.task_queue, client.task_queue, "conversation", self.name)
        number = max(first_open, int(last.id.rpartition("/")[2]) + 1 if last else 0)
        waits = number > first_open or any(resumed for _, resumed in found)
        return found, number, runs.Conversation(prior=head.transcript, waits=waits)

    async def _take_over(
        self, run: WorkflowExecutionDescription, step: Step[Any, Any] | None
    ) -> Handle[Any]:
        """Returns once it has asked again what it had asked, so that the answer finds it open."""
        asked = await Handle(self._connection, run.id, run.run_id).approvals()
        latest = await Latest.of(self._connection, run)
        resume = await Resume.of(self._client, latest, run.id, step, Changes({}))
        handle = await resume.start()
        with suppress(TimeoutError):
            async with asyncio.timeout(_ASKS_WITHIN):
                while asked and not resume.task_queue and await handle.status() == "running":
                    await asyncio.sleep(0.05)
        return handle

    def keep_taking_up(self, step: Step[Any, Any] | None = None) -> None:
        """While another process has an open turn, be ready to resume it if that process ends."""

        async def look() -> None:
            await asyncio.sleep(_LOOK_EVERY)
            self._watching = False
            try:
                async with self._sending:
                    await self._take_up(step, standing=False)
            except RPCError:
                self.keep_taking_up(step)
            except StrettoError as error:
                logging.getLogger("stretto").warning("conversation %s: %s", self.name, error)

        if not self._watching:
            self._watching = True
            self._watch(look())


class Conversations:
    """One client's. Each is kept while it is in use, so that its turns are sent in order."""

    def __init__(self, client: Starter) -> None:
        self._client, self._watches = client, set[asyncio.Future[None]]()
        self._open: WeakValueDictionary[str, Conversation] = WeakValueDictionary()

    def __getitem__(self, name: str) -> Conversation:
        return self._open.setdefault(name, Conversation(name, self._client, self._watch))

    def _watch(self, work: Awaitable[None]) -> None:
        self._watches.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._watches.discard)

    async def aclose(self) -> None:
        for task in self._watches:
            task.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)


async def seeded(blobs: Blobs, history: History | None) -> str | None:
    """The transcript of `history`. Of another conversation's messages, it takes the words."""
    messages = []
    for number, given in enumerate(history if isinstance(history, list | tuple) else [history], 1):
        match given:
            case Message(role=role, text=text) if role == "tool" or not text.strip():
                pass
            case Message(role=role, text=text) | {
                "role": "user" | "assistant" as role,
                "text": text,
            } if isinstance(text, str) and text.strip():
                messages.append(Message(role=role, text=whole_text(text)))
            case _:
                raise UsageError(
                    f"message {number} of `history` can't be read. Give a list such as "
                    '[{"role": "user", "text": "Hi"}, {"role": "assistant", "text": "Hello"}].'
                )
    check_size("`history`", [message.text for message in messages])
    return await extended(blobs, None, messages) if messages else None
