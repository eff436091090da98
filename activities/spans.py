"""OpenTelemetry spans by the GenAI conventions. They hold names and figures, never content.

Imported only by a worker that traces.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deliveries import Handler
from stretto.activities.turns.transcripts import Transcripts
from stretto.core.data.errors import cancelled
from stretto.core.data.failures import describe
from stretto.core.wire.calls import FunctionCall, McpCall, SkillRead
from stretto.core.wire.plans import Plan
from stretto.core.wire.turns import Turn

_PROVIDERS = {"openai-responses": "openai"}
_OPERATION = "gen_ai.operation.name"

About = tuple[str, dict[str, Any]]
"""A span's name and attributes."""


@contextmanager
def step_span(run: str, path: str, plan: Plan) -> Iterator[None]:
    """In workflow code. A function under another step has the span of its call instead."""
    if plan.kind == "function" and path != plan.name:
        yield
        return
    what = "agent" if plan.kind == "agent" else "workflow"
    about = {_OPERATION: f"invoke_{what}", f"gen_ai.{what}.name": plan.name}
    with _span(f"invoke_{what} {plan.name}", about | {"stretto.kind": plan.kind}, run, path):
        yield


def traced(handler: Handler) -> Handler:
    """One span for each try that is really made: none for a redelivery or a reused answer."""

    async def handle(request: Any, call: Call) -> Any:
        if (about := await _about(request, call)) is None:
            return await handler(request, call)
        remote = isinstance(request, Turn | McpCall)
        kind = SpanKind.CLIENT if remote else SpanKind.INTERNAL
        with _span(*about, call.note.run, call.note.path, kind) as span:
            span.set_attribute("stretto.attempt", call.note.attempt)
            try:
                return await handler(request, call)
            finally:
                if (spend := call.meter()).tokens or spend.usd:
                    figures = {
                        "gen_ai.usage.input_tokens": spend.usage.input_tokens,
                        "gen_ai.usage.output_tokens": spend.usage.output_tokens,
                        "stretto.cost_usd": spend.usage.cost_usd,
                        "stretto.estimated": spend.usage.estimated or None,
                    }
                    span.set_attributes(_known(figures))

    return handle


async def _about(request: Any, call: Call) -> About | None:
    name = call.note.path.rpartition("/")[2]
    match request:
        case Turn():
            return await _chat(request, call)
        case McpCall():
            return _tool(request.tool, "extension")
        case SkillRead():
            return _tool(name, "datastore")
        case FunctionCall():
            is_tool = request.value.form == "arguments"
            return _tool(name, "function") if is_tool else (f"function {name}", {})
    return None


async def _chat(turn: Turn, call: Call) -> About:
    setup = turn.setup or (await call.services.get(Transcripts).load(turn))[0]
    provider, _, model = (setup.model or call.services.settings.model or "").partition(":")
    about = {
        _OPERATION: "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
        "gen_ai.request.temperature": setup.temperature,
        "gen_ai.request.max_tokens": turn.max_tokens,
        "gen_ai.output.type": None if setup.output is None else "json",
    }
    return f"chat {model}", _known(about)


def _tool(name: str, type: str) -> About:
    about = {_OPERATION: "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.type": type}
    return f"execute_tool {name}", about


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


@contextmanager
def _span(
    name: str, about: dict[str, Any], run: str, path: str, kind: SpanKind = SpanKind.INTERNAL
) -> Iterator[Span]:
    with trace.get_tracer("stretto").start_as_current_span(
        name,
        kind=kind,
        attributes=about | {"stretto.run.id": run, "stretto.path": path},
        record_exception=False,  # its message may quote a prompt
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except BaseException as error:
            fault = describe(error if isinstance(error, Exception) else cancelled(), path).kind
            if fault == "cancelled":  # as the losers of every race are
                span.set_attribute("stretto.cancelled", True)
            else:
                span.set_attribute("error.type", fault)
                span.set_status(StatusCode.ERROR)
            raise
