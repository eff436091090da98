"""A call's two visits to a batch: to hand in its request, and later to take its answer."""

import asyncio
import dataclasses
import functools
import json
import time

from stretto.activities.models.answer import Answer
from stretto.activities.models.api import ModelRequest, ServerFault
from stretto.activities.models.batches.apis import APIS
from stretto.activities.models.batches.store import Answered, BatchStore, answer_name, homes_of
from stretto.activities.models.batches.submission import Submission
from stretto.activities.models.failures import Failure, classify
from stretto.activities.models.listings import BATCH
from stretto.activities.models.prices import has_price
from stretto.activities.models.providers import Endpoint
from stretto.activities.runtime.call import Call
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import digest
from stretto.core.wire.batches import CANCELLING
from stretto.core.wire.turns import Message


@dataclasses.dataclass(eq=False)
class Gathered(Exception):
    """Ends a turn that was begun only for its request. It has no `line` if it can't be batched."""

    model: str = ""
    api: str = ""
    id: str = ""
    line: str = ""


async def through_batch(model: str, route: Endpoint, draft: Answer, body: bytes) -> Message | None:
    """None where the request must be sent directly."""
    call, request = draft.call, draft.api.request
    asked = [call.note.key, *call.note.needs.depends.values(), model, route.base]
    id = f"{digest(asked)}-{call.idempotency_key}"
    if call.note.batch == "gather":
        api = next((name for name, (kind, _) in APIS.items() if kind is route.api), None)
        if api is None or route.base in call.services.without_batches:
            raise Gathered
        fields = {k: v for k, v in json.loads(body).items() if not k.startswith("stream")}
        line = APIS[api][1].line(f"{id}_{request.max_tokens or 0}", api, fields)
        raise Gathered(model, api, id, line)
    store = BatchStore(call)
    if call.note.batch == "recall" and not await store.answer(id):
        await _recall(id, store, call)
    if (stored := await store.answer(id)) is None:
        return None
    await has_price(model, call.services.settings)
    try:
        answer = read(model, stored, request, call)
        message = answer.message()
    except (Failure, StepError) as failure:
        await store.remove(answer_name(id))  # so that the next try is asked anew
        if isinstance(failure, StepError):
            if failure.kind == "truncated" and stored.max_tokens != (request.max_tokens or 0):
                raise TransientError("an earlier max_tokens cut it off.", retry_after=0) from None
            raise
        error = classify(failure, route, model, call.services.secrets)
        # A direct request has meanwhile found which feature this server refuses.
        failure.in_stream = False
        if call.note.retries and failure.names(APIS[stored.api][0].optional) & request.without:
            raise TransientError(str(error), retry_after=0) from None
        if isinstance(error, TransientError):
            raise error from None
        return None  # where it can do without that feature, or fails at no cost
    call.answered = True
    await store.put_answer(id, stored.model_copy(update={"taken": True}))
    return message


@functools.lru_cache(maxsize=8)
def _shared(*_: object) -> tuple[asyncio.Lock, dict[str, str], float]:
    """So that the calls of a wide map read the records once, and look at a batch in turn."""
    return asyncio.Lock(), {}, time.time() + CANCELLING


async def _recall(id: str, store: BatchStore, call: Call) -> None:
    """Ends the batch that an earlier run has put this request in, which may answer it yet."""
    lock, homes, until = _shared(call.services, *await store.names("records"))
    async with lock:
        if not homes:  # the blank entry says that they were read, though none may be open
            homes.update({"": ""} | homes_of(await store.open_records()))
        if id not in homes:
            return
        if not await Submission(homes[id], call).end(until - time.time()):
            raise TransientError(
                "its request is in an earlier run's batch, which hasn't ended, or needs another "
                "key. Resume later, or with --from to pay for a new answer."
            )
        homes.clear()


def read(model: str, stored: Answered, request: ModelRequest, call: Call) -> Answer:
    """Sets the call's meter. Raises `Failure` for an error."""
    if stored.status != 200:
        raise Failure(stored.body, stored.status, {})
    answer = Answer(model, APIS[stored.api][0], request, call)
    answer.api.terms |= BATCH
    try:
        answer.api.read_whole(stored.body)
    except ServerFault as fault:
        raise Failure(fault.body, None, {}) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failure(f"something that is not in its API's form ({error!r})", None, {}) from None
    answer.set_billable(not stored.counted_by)
    return answer
