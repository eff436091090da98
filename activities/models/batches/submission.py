"""One batch, from its record to its answers. Each step may be cut short, and taken again."""

import asyncio
import logging
import time

from stretto.activities.models.batches.apis import APIS, Batch, BatchApi
from stretto.activities.models.batches.store import BatchStore, Part, Record
from stretto.activities.models.failures import Failure
from stretto.activities.models.providers import provider_for
from stretto.activities.models.run_keys import key_for_run
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.leases import Lease
from stretto.core.data.errors import StepError
from stretto.core.data.plain import digest
from stretto.core.data.usage import NOTHING

_TRIES, _WRITES_AT_ONCE = 16, 64
_NO_SUCH_API = (404, 405, 501)
_DENIALS = 4
"""One 401 or 404 may be a gateway's slip, and to give up a batch is to pay for it twice."""

log = logging.getLogger("stretto")


class Submission:
    def __init__(self, name: str, call: Call, patience: float = 55) -> None:
        """A submission that isn't in the provider's list after `patience` seconds never came."""
        self._name, self._call, self._patience = name, call, patience
        self._store, self._label = BatchStore(call), name.rpartition("/")[2]
        self._key = ""
        self.locked_out = False
        """The provider refuses the key, as a direct call will then say."""

    async def end(self, seconds: float) -> bool:
        """Cancels it and looks on for that long. Whether all its answers are in the store."""
        record, began = await self.advance(True), time.time()
        while record and record.state != "closed" and record.denials < _DENIALS:
            if (waited := time.time() - began) > seconds:
                break
            await asyncio.sleep(max(0.25, waited / 20))
            record = await self.advance(True)
        return not record or record.state != "open"

    async def advance(self, cancel: bool, owner: str = "") -> Record | None:
        """As far as it can go now. Only one worker at a time does, or two might submit it."""
        lease = Lease(self._call.services.blobs, self._store.key(self._name), lambda: NOTHING)
        while (await lease.holder()).alive or not await lease.claim():
            await asyncio.sleep(0.2)
        lease.keep()
        try:
            if (record := await self._store.get(Record, self._name)) and record.state != "closed":
                if owner and record.due != owner:  # an edit has moved `within`
                    record.due = owner
                    await self._save(record)
                try:
                    await self._advance(record, cancel)
                except (Failure, StepError, ValueError, LookupError, TypeError) as error:
                    await self._failed(record, error)
                else:
                    if record.denials:
                        record.denials = 0
                        await self._save(record)
            return record
        finally:
            lease.end(release=True)

    async def _advance(self, record: Record, cancel: bool) -> None:
        services = self._call.services
        key = await key_for_run(record.model, self._call)
        endpoint = provider_for(record.model, services.settings, key)
        for credential in endpoint.credentials:
            services.secrets.add(credential)
        self._key = digest(self._name, endpoint.credentials)[:8]
        api, batch = APIS[record.api][1](endpoint, services), None
        if record.id:
            batch = await api.get(record.id)
        elif record.sent_at:
            batch = await self._find(api, record)
        if not (batch or record.sent_at or cancel) and record.state == "open":
            try:
                batch = await self._submit(api, record)
            except Failure as failure:
                if failure.status in _NO_SUCH_API:
                    services.without_batches.add(endpoint.base)
                raise
        if batch and batch.state == "open":
            if cancel and not record.cancelled:
                record.again = True
                await self._save(record)
                await api.cancel(batch.id)  # refused if it has just ended, as the next look shows
                record.cancelled = True
                await self._save(record)
                await api.delete(self._label, record, None)  # its run may not see it end
        elif batch or not record.sent_at:
            if batch and record.state == "open":
                await self._collect(api, record, batch)
            record.state = "collected"
            await self._save(record)
            await api.delete(self._label, record, batch)
            record.state = "closed"
            await self._save(record)

    async def _submit(self, api: BatchApi, record: Record) -> Batch:
        wanted, lines = set(record.ids), dict[str, str]()
        for name in record.parts:
            if part := await self._store.get(Part, name):
                lines |= {id: line for id, line in part.lines.items() if id in wanted}
        record.ids, record.tries = list(lines), record.tries + 1
        record.after = await api.latest()
        if not record.file or record.key != self._key:
            record.key, record.file = self._key, None
            await self._save(record)
            record.file = await api.upload(self._label, [*lines.values()])
        record.sent_at = time.time()
        await self._save(record)
        try:
            batch = await api.create(record, [*lines.values()])
        except (Failure, StepError) as error:
            status = error.status if isinstance(error, Failure) else None
            refused = status in range(400, 500) and status not in (408, 409, 499)
            # Otherwise the provider may be making it even now, however long the request took.
            record.sent_at = 0 if refused else time.time()
            raise
        record.id = batch.id
        await self._save(record)
        return batch

    async def _find(self, api: BatchApi, record: Record) -> Batch | None:
        """Clears `sent_at` once it is certain that the provider doesn't have it."""
        possible = time.time() < record.sent_at + self._patience
        async for batch in api.since(record.after):
            if ours := await api.is_ours(batch, record):
                record.id = batch.id
                await self._save(record)
                return batch
            possible = possible or ours is None
        if not possible and record.key == self._key:
            record.sent_at = 0
        return None

    async def _collect(self, api: BatchApi, record: Record, batch: Batch) -> None:
        for fault in ((batch.fields.get("errors") or {}).get("data") or [])[:1]:
            self._warn(record, fault.get("message"))
        wanted = {id async for id, stored in self._store.answers(record.ids) if stored is None}
        writes = []
        async for named, answer in api.answers(batch):
            id, _, limit = named.partition("_")
            if id in wanted:
                answer.api, answer.max_tokens = record.api, int(limit or 0)
                writes.append(asyncio.create_task(self._store.put_answer(id, answer)))
            if len(writes) >= _WRITES_AT_ONCE:
                await asyncio.gather(*writes)
                writes.clear()
        await asyncio.gather(*writes)
        await self._store.sync()
        record.again = record.again or batch.state == "expired"

    async def _failed(self, record: Record, error: Exception) -> None:
        """Once a batch may exist, only the deadline, or the provider's word, ends the wait."""
        status = error.status if isinstance(error, Failure) else None
        passing = error.error("") if isinstance(error, Failure) else error
        final = not getattr(passing, "transient", False) or record.tries >= _TRIES
        own = record.key in ("", self._key)
        record.denials = record.denials + 1 if status in (401, 404) else 0
        denied = own and record.denials >= _DENIALS
        if record.denials == _DENIALS and not own:
            log.warning("the batch %s waits for a worker with the key that submitted it", record.id)
        if record.state == "collected":
            record.tries += 1
            record.state = "closed" if (final and own) or record.tries > _TRIES else "collected"
        elif (final and not record.sent_at) or (record.id and denied and status == 404):
            self._warn(record, getattr(error, "message", error))
            record.again = record.id is not None
            record.state, record.sent_at, record.id = "collected", 0, None
        self.locked_out = denied and status == 401
        await self._save(record)

    def _warn(self, record: Record, cause: object) -> None:
        said = " ".join(self._call.services.secrets.scrub_error(str(cause)).split())[:300]
        log.warning(
            "%s is asked directly, at full price: its batch failed with %r", record.model, said
        )

    async def _save(self, record: Record) -> None:
        await self._store.put(self._name, record)
