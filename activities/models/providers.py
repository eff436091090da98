"""From a model's name to the API, URL and key that serve it."""

import functools
import os
import re
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from urllib.parse import SplitResult, urlsplit

from stretto.activities.models.anthropic import Messages
from stretto.activities.models.api import Bridged, ModelApi
from stretto.activities.models.chat import ChatCompletions
from stretto.activities.models.responses import Responses
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.secrets import credentials_in
from stretto.core.data.settings import Provider, Settings

_APIS: dict[str, type[ModelApi]] = {
    "openai": ChatCompletions,
    "openai-responses": Responses,
    "anthropic": Messages,
}

_MAKERS = {"openai": "openai", "openai-responses": "openai", "anthropic": "anthropic"}
"""The providers that need no entry. Each speaks the API of its own name."""
_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_OPENAI_HOST = re.compile(r"(\w+\.)?api\.openai\.com")
BRIDGE = "pydantic-ai"
_BRIDGED_URLS = {"google": "GOOGLE_GEMINI_BASE_URL", "bedrock": "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"}
"""The variables that move a provider of that library, where they aren't <PROVIDER>_BASE_URL."""
_NO_ENTRY = Provider()
_LOOPBACK = re.compile(r"https?://(localhost|127\.[\d.]+|\[::1\])([:/]|$)")


def register_api(name: str, api: type[ModelApi]) -> None:
    """Lets a provider in this process say `api = name`."""
    _APIS[name] = api


@dataclass(frozen=True)
class Endpoint:
    """A provider, with the environment as it is now."""

    name: str
    api: type[ModelApi]
    limits: Provider
    host: str
    base: str
    """The base URL without its query, which may hold a key."""
    key_place: str | None
    """Where the key comes from, for messages."""
    key: str | None = field(repr=False)
    query: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    credentials: tuple[str, ...] = field(repr=False)
    other_api: type[ModelApi] | None = None
    """OpenAI's other wire format, for a request that `api` can't carry."""

    @functools.cached_property
    def address(self) -> str:
        """The request's URL without its query."""
        scheme, place, path, *_ = urlsplit(self.base)
        return f"{scheme}://{place}{self.api.path(path)}"

    @property
    def url(self) -> str:
        return f"{self.address}?{self.query}" if self.query else self.address

    def by_other_api(self) -> Endpoint:
        return replace(self, api=self.other_api or self.api, other_api=None)


def provider_for(model: str, settings: Settings, run_key: str | None = None) -> Endpoint:
    """Where requests for `provider:model` go. It sends nothing.

    Raises `StepError`: of kind `auth` for a missing key, and `config` for anything else.
    """
    prefix, _, model_name = model.partition(":")
    if not prefix or not model_name:
        raise _wrong(f'model "{model}" must be provider:model, such as "openai:gpt-6-luna".')
    name, entry, url = entry_of(model, settings)
    api = _bridged(model, name, settings) if prefix == BRIDGE else _api(model, name, settings)
    # A maker's key goes to no other provider's URL.
    foreign = api is Bridged or (entry.base_url and name not in _MAKERS)
    maker = None if foreign else _MAKERS.get(_api_name(name, entry))
    base = _parsed(url)
    if not base and api is Bridged and not entry.base_url:
        base = SplitResult(BRIDGE, name.partition(":")[2], "", "", "")  # the library knows the URL
    if not base:
        from_maker = maker and not entry.base_url
        place = f"{maker}_BASE_URL".upper() if from_maker else f"base_url of provider {name}"
        raise _wrong(
            f"{place} must be a URL such as http://localhost:11434/v1, with no login in it."
        )
    key, key_place = _key(name, entry, maker, run_key)
    extra = {h.lower(): value.get_secret_value().strip() for h, value in entry.headers.items()}
    headers = api.headers(key) | extra
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise _wrong(
            f"the key or a header of provider {name} has a line break or a character that is "
            "not ASCII. Copy it again."
        )
    given = [*extra.items(), ("query", f"?{base.query}")]
    secret = [found for pair in given for found in credentials_in(*pair)]
    other_api: type[ModelApi] | None = Responses if api is ChatCompletions else None
    if other_api and _OPENAI_HOST.fullmatch(base.hostname or ""):
        api, other_api = other_api, api
    return Endpoint(
        name=name,
        api=api,
        limits=entry,
        host=base.hostname or "",
        base=_plain(base),
        key_place=key_place or ("the worker's environment" if api is Bridged else None),
        key=key,
        query=base.query,
        headers=headers,
        credentials=(key, *secret) if key else tuple(secret),
        other_api=other_api,
    )


def _api(model: str, name: str, settings: Settings) -> type[ModelApi]:
    if name not in settings.providers and name not in _MAKERS:
        raise _wrong(
            f'model "{model}" names an unknown provider.'
            f"{suggest(name, {*_MAKERS, *settings.providers, 'acp', BRIDGE})} "
            f"To add one, put [providers.{name}] in stretto.toml."
        )
    api_name = _api_name(name, settings.providers.get(name, _NO_ENTRY))
    if api_name not in _APIS:
        raise _wrong(f'provider {name} has the unknown api "{api_name}".{suggest(api_name, _APIS)}')
    return _APIS[api_name]


def _bridged(model: str, name: str, settings: Settings) -> type[ModelApi]:
    if not find_spec("pydantic_ai"):
        raise _wrong(
            f'{model} needs the extra "stretto[pydantic-ai]". In Stretto\'s folder, run: '
            'pip install ".[pydantic-ai]"'
        )
    if model.count(":") < 2:
        raise _wrong(f'model "{model}" must be {BRIDGE}:provider:model, as that library names it.')
    if BRIDGE in settings.providers:
        raise _wrong(f'[providers.{BRIDGE}] must name one provider, as in [providers."{name}"].')
    if name == f"{BRIDGE}:claude-agent":  # it would start a program that no setting governs
        raise _wrong(f"{model} is a coding agent. Use acp:claude.")
    return Bridged


def entry_of(model: str, settings: Settings) -> tuple[str, Provider, str]:
    """The name and entry of the model's provider, and its base URL as it is written, if any."""
    name, _, rest = model.partition(":")
    if name == BRIDGE:
        maker = rest.partition(":")[0]
        entry = settings.providers.get(name := f"{BRIDGE}:{maker}", _NO_ENTRY)
        variable = _BRIDGED_URLS.get(maker) or f"{maker.partition('-')[0].upper()}_BASE_URL"
        return name, entry, entry.base_url or os.environ.get(variable, "")
    entry = settings.providers.get(name, _NO_ENTRY)
    known = name in settings.providers or name in _MAKERS
    maker = _MAKERS.get(_api_name(name, entry), "") if known else ""
    return name, entry, entry.base_url or (maker and _maker_url(maker))


def base_url_of(model: str, settings: Settings) -> str | None:
    """Without its query, and the same for any wire format. None if the provider is not usable."""
    base = _parsed(entry_of(model, settings)[2])
    return _plain(base) if base else None


def _plain(base: SplitResult) -> str:
    return f"{base.scheme}://{base.netloc}{base.path.rstrip('/')}"


def maker_of(name: str, settings: Settings) -> tuple[str, str | None] | None:
    """The name and URL under which a price list may know this provider."""
    entry = settings.providers.get(name, _NO_ENTRY)
    if name in _MAKERS:
        return _MAKERS[name], entry.base_url or _maker_url(_MAKERS[name])
    if name not in settings.providers or _LOOPBACK.match(entry.base_url or ""):
        return None
    return (name, entry.base_url) if entry.base_url else (_MAKERS.get(entry.api, name), None)


def _api_name(name: str, entry: Provider) -> str:
    return name if name in _MAKERS and "api" not in entry.model_fields_set else entry.api


def _maker_url(maker: str) -> str:
    return os.environ.get(f"{maker.upper()}_BASE_URL", "").strip() or _URLS[maker]


@functools.lru_cache(maxsize=64)
def _parsed(url: str) -> SplitResult | None:
    try:
        base = urlsplit(url.strip())
        usable = base.scheme in ("http", "https") and base.hostname and base.port != 0
    except ValueError:
        return None
    return base if usable and "@" not in base.netloc else None


def _key(
    name: str, entry: Provider, maker: str | None, run_key: str | None
) -> tuple[str | None, str | None]:
    if callable(entry.api_key):
        return run_key, f"the api_key function of provider {name}"
    if entry.api_key_function:
        raise _wrong(
            f"provider {name} has its key from steps.py. Use connect(project=) to load it."
        )
    if entry.api_key:
        return entry.api_key.get_secret_value().strip(), f"api_key of [providers.{name}]"
    variable = entry.api_key_env or (maker and f"{maker.upper()}_API_KEY")
    if variable and (key := os.environ.get(variable, "").strip()):
        return key, variable
    if variable and (entry.api_key_env or not entry.base_url):
        raise StepError(
            f"{name} needs a key, and {variable} is not set. Set it where the worker runs.", "auth"
        )
    return None, None


def _wrong(message: str) -> StepError:
    return StepError(message, "config")
