"""Removes the receipts and blobs that no workflow or Schedule needs, in any user of the store."""

import time
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError

from stretto.activities.storage.blobs import receipts_folder
from stretto.client.connection import Connection
from stretto.client.history.family import Workflow, workflows
from stretto.client.history.heads import HEADS
from stretto.client.history.histories import LiveHistories, known
from stretto.client.history.reach import Reach
from stretto.core.data.errors import DefinitionError, RunNotFound, ServerError
from stretto.core.wire.payloads import SEALED, missing_key
from stretto.workers.storage import NAMESPACES, namespace_key

_ENDS = ("completed", "failed", "canceled", "terminated", "timed_out", "continued_as_new")
_READABLE = (b"json/", b"binary/null", b"binary/plain", b"binary/protobuf", SEALED)


class Sweep:
    """Nothing is locked. Storing a blob again renews its date, and what is new stays."""

    def __init__(
        self,
        connection: Connection,
        gone: set[tuple[str, str]],
        grace: timedelta,
        *,
        dry_run: bool,
    ) -> None:
        self.removed = self.spared = 0
        self.unreadable: list[str] = []
        self._temporal, self._blobs = connection.temporal, connection.blobs
        self._gone, self._dry_run = gone, dry_run
        self._settled = time.time() - grace.total_seconds()
        self._needed = Reach(self._blobs, self._temporal.data_converter)
        self._live_receipts: set[str] = set()

    async def run(self, ended: set[str], among: Reach | None) -> None:
        """`ended` are the deleted runs' receipt folders. Without `among`, any blob may go."""
        blobs, store = self._blobs, self._blobs.store
        try:
            await self._survey()
            for key in await blobs.patiently(store.list, HEADS):
                self._needed.add(await blobs.noted(key))
        except DefinitionError as error:
            self.unreadable.append(f"a workflow or conversation that can't be read: {error}")
        if self.unreadable:
            return
        for key, written in (await blobs.patiently(store.list, "receipts")).items():
            folder = "/".join(key.split("/")[:2])
            stray = among is None and written < self._settled
            going = folder not in self._live_receipts and (folder in ended or stray)
            if (reach := among if going else self._needed) is not None:
                with suppress(*[DefinitionError] * going):  # a stray may have a retired key
                    reach.add(await blobs.noted(key))
            if going and not self._dry_run:
                await blobs.patiently(store.remove, key)
        listed, ours = await blobs.patiently(store.list, "blobs"), blobs.sealing.folders
        stored = {
            key: at for key, at in listed.items() if key[len("blobs/") : key.rfind("/") - 2] in ours
        }
        keys = set(stored) if among is None else await self._keys(among) & set(stored)
        keys -= await self._keys(self._needed)
        # A new blob, such as the journal of a resume that is about to start, may name old ones.
        for key, written in stored.items():
            if written > self._settled and "draft" not in key:
                self._needed.add(await blobs.noted(key))
        lately = await self._keys(self._needed)
        for key in keys:
            going = key not in lately and stored[key] <= self._settled
            if going and not self._dry_run:
                going = await blobs.patiently(store.remove, key, unused_since=self._settled)
            self.removed, self.spared = self.removed + going, self.spared + (not going)

    async def _keys(self, reach: Reach) -> set[str]:
        return {key for blob in await reach.followed() for key in self._blobs.keys_of(blob)}

    async def _survey(self) -> None:
        blobs, temporal = self._blobs, self._temporal
        names = {temporal.namespace}
        for key in await blobs.patiently(blobs.store.list, NAMESPACES):
            name = (await blobs.patiently(blobs.store.read, key) or b"").decode(errors="replace")
            with suppress(ServerError):
                if await namespace_key(temporal, name) == key:
                    names.add(name)
                    continue
            self.unreadable.append(
                f'the namespace "{name}" of another cluster, or out of reach '
                f"(if it is gone for good, remove {key} from the store)"
            )
        for name in sorted(names) if not self.unreadable else ():
            config = temporal.config()
            config["namespace"] = name
            try:
                await self._survey_namespace(Client(**config))
            except RPCError as error:
                self.unreadable.append(f'the namespace "{name}": {error.message}')

    async def _survey_namespace(self, temporal: Client) -> None:
        source = LiveHistories(temporal)
        async for listed in await temporal.list_schedules():
            with suppress(RunNotFound), known(listed.id):
                schedule = await temporal.get_schedule_handle(listed.id).describe()
                await self._needed.add_messages([schedule.raw_description.schedule])
        runs = [(run.id, run.run_id) async for run in temporal.list_workflows()]
        async for workflow in workflows(source, [run for run in runs if run not in self._gone]):
            if not self._blobs.sealing.codec and _needs_codec(workflow):
                self.unreadable.append(f'"{workflow.id}", whose payloads need a codec')
                return
            if not self._blobs.sealing.keys and SEALED in workflow.encoded:
                raise missing_key()
            await self._needed.add_workflow(workflow)
            self._spare_open_work(workflow)
            if lineage := await workflow.lineage(source.converter):
                self._live_receipts.add(receipts_folder(lineage))

    def _spare_open_work(self, workflow: Workflow) -> None:
        """A call in flight may have stored blobs, however long ago, that only its end will name."""
        began = {}
        for event in workflow.events:
            about = getattr(event, field := event.WhichOneof("attributes") or "", None)
            if field == "activity_task_scheduled_event_attributes":
                began[event.event_id] = event.event_time.seconds
            elif field.startswith("activity_task_") and "requested" not in field:
                began.pop(getattr(about, "scheduled_event_id", 0), None)
            elif field.removeprefix("workflow_execution_").startswith(_ENDS):
                return
        self._settled = min([self._settled, *began.values()])


def _needs_codec(workflow: Workflow) -> bool:
    given = workflow.events[0].workflow_execution_started_event_attributes.input.payloads
    return any(not payload.metadata.get("encoding", b"").startswith(_READABLE) for payload in given)
