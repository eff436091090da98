"""One request to a model API: queued, sent, metered and judged."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import pydantic_core

from stretto.activities.models.answer import Answer
from stretto.activities.models.api import Bridged, ModelApi, ModelRequest
from stretto.activities.models.attachments import with_contents
from stretto.activities.models.batches.requests import through_batch
from stretto.activities.models.caching import (
    Prefixes,
    cacheable_prefix,
    is_sent_again,
    marked,
    once_cached,
)
from stretto.activities.models.chat import ChatCompletions
from stretto.activities.models.failures import Failure, classify
from stretto.activities.models.prices import loading_price
from stretto.activities.models.providers import Endpoint, provider_for
from stretto.activities.models.responses import Responses
from stretto.activities.models.run_keys import key_for_run
from stretto.activities.models.strict_schema import strict_schema
from stretto.activities.models.structured import schema_instructions
from stretto.activities.models.tool_schemas import acceptable
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.queues import Queues
from stretto.activities.runtime.services import Services
from stretto.activities.runtime.throttles import Throttles
from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json
from stretto.core.wire.turns import CLAUDE_CODE, Caching, Message, Setup

if TYPE_CHECKING:
    from stretto.activities.models.bridge.exchange import Bridge
    from stretto.activities.models.connections import Connections

_NOT_OPTIONS = {"model", "models", "messages", "input", "stream", "tools", "mcp_servers", "n"}
"""Through these a plan could get round a price, or give the provider a URL to call."""

log = logging.getLogger("stretto")


class Servers:
    """This worker's connections, and what it has learnt about the servers behind them."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._carriers: dict[bool, Connections | Bridge] = {}
        """What sends a request, by whether it goes through pydantic-ai."""
        self._importing = asyncio.Lock()
        self._refused: set[tuple[str, str]] = set()
        """Each optional feature to leave out, with the case in which it was refused."""
        self._told: set[str] = set()

    async def prepare(self, endpoint: Endpoint) -> None:
        for credential in endpoint.credentials:
            self._services.secrets.add(credential)
        async with self._importing:  # so that the first calls keep their order
            if (bridged := endpoint.api is Bridged) not in self._carriers:
                carrier: Any = await asyncio.to_thread(_carrier_class, bridged)
                self._carriers[bridged] = self._services.get(carrier)

    def learnt(
        self, model: str, endpoint: Endpoint, request: ModelRequest, options: dict[str, Json]
    ) -> tuple[Endpoint, dict[str, str], set[str]]:
        """Where the request goes, its `_cases`, and the features that it is known to go without."""
        if endpoint.other_api is ChatCompletions and not Responses.can_say(request, options):
            endpoint = dataclasses.replace(endpoint, api=ChatCompletions, other_api=Responses)
        cases = _cases(model, endpoint, request, options)
        return endpoint, cases, {name for name in cases if (name, cases[name]) in self._refused}

    async def send(
        self,
        model: str,
        endpoint: Endpoint,
        request: ModelRequest,
        options: dict[str, Json],
        call: Call,
    ) -> Answer:
        """Sends it, and again without any optional feature that the server refuses by name."""
        endpoint, cases, without = self.learnt(model, endpoint, request, options)
        sent, refusal, for_good = None, None, True
        while True:
            route, answer, body = _draft(model, endpoint, request, options, without, call)
            if refusal and body == sent:
                raise refusal
            try:
                await self._carriers[route.api is Bridged].exchange(route, body, answer)
                break
            except Failure as failure:
                sent, refusal = body, classify(failure, route, model, self._services.secrets)
                if not (named := failure.names(route.api.optional) - without):
                    raise refusal from None
                without |= named
                for_good = for_good and not failure.too_long
        if for_good:
            if "temperature" in without and model not in self._told:
                self._told.add(model)
                log.warning("%s takes no temperature, so it is asked without one.", model)
            self._refused |= {(name, cases[name]) for name in without & cases.keys()}
        return answer


def _draft(
    model: str,
    endpoint: Endpoint,
    request: ModelRequest,
    options: dict[str, Json],
    without: Set[str],
    call: Call,
) -> tuple[Endpoint, Answer, bytes]:
    route = endpoint.by_other_api() if "this_api" in without else endpoint
    answer = Answer(model, route.api, _without(request, without), call)
    kept = {k: v for k, v in options.items() if k != "temperature" or k not in without}
    return route, answer, _body(answer.api, kept)


def _cases(
    model: str, endpoint: Endpoint, request: ModelRequest, options: dict[str, Json]
) -> dict[str, str]:
    """For each optional feature, what a request must share with this one to be refused too."""
    case = f"{endpoint.base} {model} {options}"
    apis = [api for api in (endpoint.api, endpoint.other_api) if api]
    return {name: case for api in apis for name in api.optional} | {
        "temperature": case,
        "schema": f"{case} {request.schema}",
        "this_api": f"{case} {endpoint.api} {bool(request.tools)}",
    }


def _carrier_class(bridged: bool) -> type[Connections | Bridge]:
    """Slow, so it runs in a thread."""
    if bridged:
        from stretto.activities.models.bridge.exchange import Bridge

        return Bridge
    from stretto.activities.models.connections import Connections

    return Connections


async def ask(
    model: str,
    setup: Setup,
    messages: list[Message],
    max_tokens: int | None,
    call: Call,
    cache: Caching = "once",
) -> Message:
    """The model's next message, if it is a whole one. `call.meter` holds its cost either way."""
    services = call.services
    endpoint = provider_for(model, services.settings, await key_for_run(model, call))
    if taken := sorted(_NOT_OPTIONS & setup.options.keys()):
        raise StepError(f'`options` can\'t set "{taken[0]}". Remove it.', "config")
    # The agent's own tools and turns already keep to the limits from a Claude Code file.
    options = {name: value for name, value in setup.options.items() if name != CLAUDE_CODE}
    servers = services.get(Servers)
    await servers.prepare(endpoint)
    limits = endpoint.limits.max_concurrency, endpoint.limits.requests_per_second
    room = functools.partial(services.get(Queues).place, f"provider {endpoint.name}", *limits)

    async def written() -> ModelRequest:
        whole = messages
        if any(message.files for message in messages):  # only now, or a queue would hold them all
            whole = await asyncio.to_thread(lambda: [with_contents(m) for m in messages])
        request = _request(model, endpoint, setup, whole, max_tokens)
        return dataclasses.replace(request, cache=cache)

    async def send() -> Answer:
        request = dataclasses.replace(await written(), on_begin=on_begin)
        async with loading_price(model, services.settings), call.timed():
            return await servers.send(model, endpoint, request, options, call)

    account = endpoint.base, model.partition(":")[2], endpoint.credentials
    fixed = cache != "off" and cacheable_prefix(model, setup)
    prefix = services.get(Prefixes).of((account, fixed)) if fixed else None
    if prefix and cache == "once" and len(messages) == 1 and is_sent_again(prefix, call.note):
        cache = "shared"
    if call.note.batch:
        request = await written()
        first, _, without = servers.learnt(model, endpoint, request, options)
        if said := await through_batch(
            model, *_draft(model, first, request, options, without, call)
        ):
            return said
    async with once_cached(None if cache == "once" else prefix, call.note) as on_begin:
        answer = await services.get(Throttles).of(model, account).send(call, room, send)
    return answer.message()


def _request(
    model: str, endpoint: Endpoint, setup: Setup, messages: list[Message], max_tokens: int | None
) -> ModelRequest:
    instructions, schema = setup.instructions, None
    if setup.output is not None:
        instructions = f"{instructions}\n\n{schema_instructions(setup.output)}".lstrip()
        schema = strict_schema(setup.output)
    return ModelRequest(
        model=model.partition(":")[2],
        host=endpoint.host,
        instructions=instructions,
        messages=_with_usable_reasoning(messages, model),
        tools=[acceptable(tool) for tool in setup.tools],
        schema=schema,
        temperature=setup.temperature,
        max_tokens=max_tokens,
        one_model=all(m.model == model for m in messages if m.tool_requests),
    )


def _with_usable_reasoning(messages: list[Message], model: str) -> list[Message]:
    """A model reads only its own, and none that it has since refused."""
    start = max((n for n, m in enumerate(messages) if m.afresh and m.model == model), default=0)
    return [
        _unreasoned(message) if number < start or message.model != model else message
        for number, message in enumerate(messages)
    ]


def _unreasoned(message: Message) -> Message:
    return message.model_copy(update={"reasoning": None}) if message.reasoning else message


def _without(request: ModelRequest, features: Set[str]) -> ModelRequest:
    if not features:
        return request
    changes: dict[str, Json] = dict.fromkeys(features & {"schema", "temperature"})
    if "reasoning" in features:
        changes["messages"] = [_unreasoned(message) for message in request.messages]
    return dataclasses.replace(request, without=frozenset(features), **changes)


def _body(api: ModelApi, options: dict[str, Json]) -> bytes:
    body = marked(api, api.with_options(options))
    return pydantic_core.to_json({name: value for name, value in body.items() if value is not None})
