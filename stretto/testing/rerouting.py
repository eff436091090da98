"""Sends every model call of a worker to the scripted server, and notes which agent made it."""

from typing import Any

from temporalio import activity, client, worker

from stretto.activities.models.prices import has_price, spend_of
from stretto.activities.models.providers import BRIDGE
from stretto.core.data.settings import Price, Settings
from stretto.core.wire.batches import BatchWork
from stretto.core.wire.calls import CallNote, PriceCheck
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.turns import Turn
from stretto.testing.models import Models
from stretto.testing.script import Script

_CODING_AGENTS = "scripted-acp"
"""The provider that stands in for `acp`, so that no agent's program is started."""
_BRIDGED = "scripted-pydantic-ai"
_SAMPLE = 1000


class Rerouting(client.Interceptor, worker.Interceptor):
    def __init__(self, real: Settings, models: Models, script: Script) -> None:
        self._real = real
        self._script = script
        built_in = models.settings.providers
        providers = {**built_in, _CODING_AGENTS: models.provider(), _BRIDGED: models.provider()}
        for name, entry in real.providers.items():
            api = entry.api if "api" in entry.model_fields_set else name
            limits = entry.model_dump(include={"max_concurrency", "stall_timeout"})
            providers[name] = built_in.get(api, built_in["openai"]).model_copy(update=limits)
        changes = {"providers": providers, "prices": dict(real.prices), "retry_delay": 0}
        self.settings = real.model_copy(update=changes)
        self._own = real.providers.keys() - built_in.keys()

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Inbound(next, self)

    async def turn(self, turn: Turn, note: CallNote) -> Turn:
        self._script.steps[note.idempotency_key] = note.path
        self._script.steps[note.for_summary.idempotency_key] = f"{note.path}/summary"
        if turn.setup is None:
            return turn
        setup = turn.setup.model_copy(update={"model": await self.stand_in(turn.setup.model)})
        return turn.model_copy(update={"setup": setup})

    async def stand_in(self, model: str | None) -> str | None:
        """The model to call in its place, which costs what it would."""
        model = model or self._real.model
        provider, _, name = (model or "").partition(":")
        prices = self.settings.prices
        if provider not in ("openai", "openai-responses", "anthropic"):
            self._script.compatible.add(name)
        if model and provider == "acp":
            scripted = f"{_CODING_AGENTS}:{name}"
            prices[scripted] = prices.get(model, Price(input=0, output=0))
            return scripted
        # The price list knows such a provider by its real URL.
        if (
            model
            and (provider in self._own or provider == BRIDGE)
            and model not in prices
            and await has_price(model, self._real)
        ):
            read, written = (
                spend_of(model, self._real, *tokens).usd * 1e6 / _SAMPLE
                for tokens in ((_SAMPLE, 0), (0, _SAMPLE))
            )
            prices[model] = Price(input=read, output=written)
        if model and provider == BRIDGE:
            if model in prices:
                prices[f"{_BRIDGED}:{name}"] = prices[model]
            return f"{_BRIDGED}:{name}"
        return model


class _Inbound(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, rerouting: Rerouting) -> None:
        super().__init__(next)
        self._rerouting = rerouting

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        match activity.info().activity_type, input.args:
            case "stretto.model", [request, note]:
                turn = await self._rerouting.turn(unpack(Turn, request), unpack(CallNote, note))
                input.args = [pack(turn), note]
            case "stretto.batch", [request, note]:
                work = unpack(BatchWork, request)
                calls = [(await self._rerouting.turn(*call), call[1]) for call in work.calls]
                input.args = [pack(work.model_copy(update={"calls": calls})), note]
            case "stretto.prices", [request, _]:
                for model in unpack(PriceCheck, request).models:
                    await self._rerouting.stand_in(model)
        return await super().execute_activity(input)
