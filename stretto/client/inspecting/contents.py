"""What a run's calls were sent and what they answered, without secrets."""

import json
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import partial

from stretto.activities.storage.blobs import Blobs
from stretto.activities.turns.transcripts import Transcripts
from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.history.journal import whole
from stretto.client.history.records import decoded
from stretto.client.inspecting.calls import Found, Listing
from stretto.core.data.errors import RunNotFound
from stretto.core.data.plain import Json
from stretto.core.data.secrets import Secrets, credentials_in, without_credentials
from stretto.core.wire.payloads import content
from stretto.core.wire.turns import Message, Turn

REQUESTS = "requests"
"""In a fork's journal: the first of a chain of blobs with the requests that its original made."""
_LINK_BYTES = 4 * 2**20
_OF_A_MESSAGE = {"role", "text", "files", "tool_requests", "tool_id", "is_error"}


async def listing_of(connection: Connection, id: str, run_id: str | None = None) -> Listing:
    source = LiveHistories(connection.temporal)
    first = await source.first_history(await source.describe(id, run_id))
    listing = await Listing.of(source, connection.blobs, id, first.run_id)
    for earlier in reversed(getattr(listing.start.request.plan, "before", ())):
        with suppress(RunNotFound):  # of an evaluation's passes, the first made what they share
            other = await Listing.of(source, connection.blobs, id, earlier)
            listing.found = other.found | listing.found | other.found
    if listing.start.request.stretto == 1 and listing.start.request.journal:
        # Format 1 didn't note what it reused. A step that made no call has reused its earlier ones.
        idle = listing.spans.keys() - {each.span for each in listing.found.values()}
        before = {each.call.id: each async for each in _made(connection, id) if each.span in idle}
        for each in before.values():
            each.call = each.call.model_copy(update={"reused": True, "tries": 0})
        listing.found = before | listing.found
    return listing


async def fill_in(
    connection: Connection, run: str, listing: Listing, some: Iterable[Found]
) -> None:
    """Gives these calls their `request` and `response`."""
    assert connection.services
    converter, secrets = connection.temporal.data_converter, secrets_of(connection)
    transcripts, shown = Transcripts(connection.services), dict[int, tuple[Message, Json]]()

    safe = partial(hidden, secrets)

    async def request_of(kind: str, stored: bytes | str) -> Json:
        if kind != "model":
            asked = json.loads(stored)
            asked = {"code": asked["code"], **asked["value"]} if kind == "function" else asked
            return safe(_public(asked))
        setup, messages = await transcripts.load(turn := Turn.model_validate_json(stored))
        for message in messages:  # later turns repeat the earlier ones' messages
            if id(message) not in shown:
                fields = message.model_dump(mode="json", include=_OF_A_MESSAGE)
                shown[id(message)] = message, safe(fields)
        asked = setup.model_dump(exclude={"model"}) | {"max_tokens": turn.max_tokens}
        return {**safe(asked), "messages": [shown[id(message)][1] for message in messages]}

    reused = {}
    for each in some:
        each.call.response = safe(_public(each.outcome.value))
        if each.request:
            stored = content(await decoded(converter, each.request))
            each.call.request = await request_of(each.call.kind, stored)
        elif each.call.reused:
            reused[each.version] = each.call
    if not reused:
        return
    async for version, text in _requests(connection, run, listing.start.request.journal):
        if call := reused.pop(version, None):
            call.request = await request_of(call.kind, text)
        if not reused:
            return


async def kept_requests(connection: Connection, id: str) -> str | None:
    """Stores the requests made under this id, for a fork that is to outlive it."""
    blobs, start = connection.blobs, await start_of(LiveHistories(connection.temporal), id, None)
    blob, link, size = await _first_link(blobs, start.request.journal), dict[str, str](), 0

    async def stored() -> str:
        return await blobs.put(json.dumps({"prior": blob, REQUESTS: link}).encode())

    async for version, text in _requests(connection, id, None):
        link[version], size = text, size + len(text)
        if size > _LINK_BYTES:
            blob, link, size = await stored(), {}, 0
    return await stored() if link else blob


def secrets_of(connection: Connection) -> Secrets:
    """The credentials that this process knows of, which an input or a result may have quoted."""
    secrets = Secrets()
    known = [each for pair in os.environ.items() for each in credentials_in(*pair, by_look=False)]
    for secret in known + (connection.services.secrets.distinctive if connection.services else []):
        secrets.add(secret)
    return secrets


def hidden(secrets: Secrets, data: Json) -> Json:
    return json.loads(secrets.scrub_json(json.dumps(_by_name("", data))))


async def _made(connection: Connection, id: str) -> AsyncIterator[Found]:
    """The calls that the runs under this id have finished, the latest run's first."""
    source, read = LiveHistories(connection.temporal), set()
    for run_id in reversed(await source.runs_up_to(await source.describe(id))):
        with suppress(RunNotFound):
            first = (await source.first_history(await source.describe_history(id, run_id))).run_id
            if first in read:
                continue
            read.add(first)
            listing = await Listing.of(source, connection.blobs, id, first)
            for each in listing.found.values():
                if each.call.status == "completed" and not each.call.reused:
                    yield each


async def _requests(
    connection: Connection, id: str, journal: str | None
) -> AsyncIterator[tuple[str, str]]:
    """By their calls' versions: those made under this id, and those that the journal names."""
    async for each in _made(connection, id):
        if each.request:
            raw = await decoded(connection.temporal.data_converter, each.request)
            yield each.version, content(raw).decode()
    blob = await _first_link(connection.blobs, journal)
    while blob:
        link = json.loads(await connection.blobs.get(blob))
        blob = link["prior"]
        for pair in link[REQUESTS].items():
            yield pair


async def _first_link(blobs: Blobs, journal: str | None) -> str | None:
    return journal and (await whole(blobs, await blobs.get(journal))).decisions.get(REQUESTS)


def _public(fields: Json) -> Json:
    inner = ("transcript", "origin", "identity", "form")
    return fields and {name: each for name, each in fields.items() if name not in inner}


def _by_name(name: str, data: Json) -> Json:
    """Without what its field's name marks as a credential."""
    if isinstance(data, dict):
        return {key: _by_name(key, each) for key, each in data.items()}
    if isinstance(data, list):
        return [_by_name(name, each) for each in data]
    return without_credentials(name, data) if isinstance(data, str) else data
