"""What a model API must say for itself: how to write a request, and how to read the answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from stretto.core.data.plain import Json, Schema, digest
from stretto.core.wire.turns import Caching, Message, ToolSpec

Ending = Literal["complete", "truncated", "refused", "context_length", "broken", "unknown"]
"""A `broken` answer is tried again. An `unknown` one is not."""


@dataclass(frozen=True)
class ModelRequest:
    """One request, in no API's form.

    Text files are already part of each message's `text`. Its `files` are images and PDFs, with
    `base64` set. Its `reasoning` is there only if this model made it.
    """

    model: str
    """The name without its provider."""
    host: str
    instructions: str
    messages: list[Message]
    tools: list[ToolSpec]
    schema: Schema | None
    """The output's schema in the subset that strict modes take, if it can be put that way."""
    temperature: float | None
    max_tokens: int | None
    without: Set[str] = frozenset()
    """The `optional` features that this server has refused."""
    one_model: bool = True
    """Whether this model made all the earlier answers."""
    cache: Caching = "once"
    on_begin: Callable[[], None] = lambda: None
    """Called once the model has read the request, and so has put it in its cache."""


@dataclass
class ToolDraft:
    """A tool call as it arrives. `arguments` are pieces of JSON text."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ServerFault(Exception):
    """An error object that came inside a successful response."""

    def __init__(self, body: Json) -> None:
        self.body = body


class ModelApi(ABC):
    """One request and its answer in an API's wire format. Each call gets a new instance.

    The readers pass text to `say`, add to `tools`, set the token counts that the server gives,
    and set `ending` once the answer is whole. A stream that stops before that is tried again.
    """

    optional: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Features that a request can do without, and the words by which a 400 names each."""

    def __init__(self, request: ModelRequest, say: Callable[[str], None]) -> None:
        self.request = request
        self.say = say
        self.tools: list[ToolDraft] = []
        self.ending: Ending | None = None
        self.reason = ""
        """What made the answer `broken` or `unknown`, in the server's own word."""
        self.refusal = ""
        self.final_text: str | None = None
        """The answer's text, where that is not all that was passed to `say`."""
        self.closed = False
        """Set at the stream's last event."""
        self.input_tokens: int | None = None
        """With the cached ones."""
        self.output_tokens: int | None = None
        self.cache_read_tokens = 0
        self.cache_write_tokens = 0
        self.long_write_tokens = 0
        """Those of the written ones that have the longer, dearer lifetime."""
        self.terms: dict[str, str] = {}
        """How the request was served, where that changes its price."""
        self.stated_usd: float | None = None

    @staticmethod
    @abstractmethod
    def path(base: str) -> str:
        """The request's path, given that of the provider's `base_url` without a final slash."""

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def body(self) -> dict[str, Json]:
        """The request's JSON. Fields that are None are left out."""

    @abstractmethod
    def read_event(self, event: dict[str, Json]) -> None:
        """Take in the data of one server-sent event."""

    @abstractmethod
    def read_whole(self, body: dict[str, Json]) -> None:
        """Take in an answer that came as one JSON object."""

    def with_options(self, options: dict[str, Json]) -> dict[str, Json]:
        """The request's JSON, with an agent's `options` in it."""
        return merged(self.body(), options)

    def end(self, ending: Ending, reason: str = "") -> None:
        """Sets `ending`, unless the answer is already known to be no success."""
        if self.ending in (None, "complete"):
            self.ending, self.reason = ending, reason

    def read_terms(self, fields: Json) -> None:
        """Take in the tier that the answer names, which may not be the one asked for."""
        for name in ("service_tier", "speed"):
            if isinstance(fields, dict) and isinstance(value := fields.get(name), str):
                self.terms["processing" if value == "batch" else name] = value

    def read_charges(self, usage: Json, details: Json) -> None:
        """Take in what OpenAI's two formats say alike of the cache, and a gateway of the cost."""
        self.cache_read_tokens = (
            count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens") or 0
        )
        self.cache_write_tokens = count(details, "cache_write_tokens") or 0
        lifetimes = self.cache_write_tokens and details.get("cache_write_tokens_details")
        self.long_write_tokens = count(lifetimes, "ttl_12h_tokens") or 0
        self.read_cost(usage)

    def read_cost(self, usage: Json) -> None:
        if (stated := _amount(usage, "cost")) is not None:
            # With a key of the user's own, OpenRouter's `cost` is only its fee.
            upstream = usage.get("is_byok") and usage.get("cost_details")
            self.stated_usd = stated + (_amount(upstream, "upstream_inference_cost") or 0)

    def read_done(self) -> None:
        """Take in the event `[DONE]`."""
        self.closed = True

    def reasoning(self) -> Json:
        """Whatever this model must be given back with its message in a later request."""
        return None


class Bridged(ModelApi):
    """A request to a model of pydantic-ai, and its answer. `Bridge` writes and reads them."""

    optional = {
        "schema": ("schema", "response_format", "mime type", "output_config", "grammar"),
        "cache": ("cache", "caching"),
    }
    parts: Json = None
    """The answer in the library's form, if it has thinking or signatures."""

    @staticmethod
    def path(base: str) -> str:
        return base

    def body(self) -> dict[str, Json]:
        """The library's model settings. `without` tells this request from the one before."""
        request = self.request
        settings = {"temperature": request.temperature, "max_tokens": request.max_tokens}
        return settings | {"without": sorted(request.without)}

    def read_event(self, event: dict[str, Json]) -> None:
        raise NotImplementedError

    read_whole = read_event  # type: ignore[assignment]

    def reasoning(self) -> Json:
        return self.parts


def merged(body: dict[str, Json], fields: dict[str, Json]) -> dict[str, Json]:
    """Where both have an object of one name, it gets the fields of both."""
    both = [n for n in fields if isinstance(fields[n], dict) and isinstance(body.get(n), dict)]
    return body | fields | {name: body[name] | fields[name] for name in both}


def short_id(tool_id: str | None, longest: int) -> str | None:
    """Another provider's model may have made it."""
    return digest(tool_id) if len(tool_id or "") > longest else tool_id


def count(usage: Json, name: str) -> int | None:
    """A token count from a usage object, if it is there and makes sense."""
    return None if (tokens := _amount(usage, name)) is None else int(tokens)


def _amount(usage: Json, name: str) -> float | None:
    amount = usage.get(name) if isinstance(usage, dict) else None
    return amount if isinstance(amount, int | float) and 0 <= amount < 2**40 else None
