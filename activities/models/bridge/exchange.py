"""One request through pydantic-ai's model layer, with none of its retries."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.settings import ModelSettings

from stretto.activities.models.answer import Answer
from stretto.activities.models.api import Bridged
from stretto.activities.models.bridge import messages
from stretto.activities.models.connections import broken
from stretto.activities.models.failures import Failure
from stretto.activities.models.providers import Endpoint
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.plain import Json

_OPTIONS = ModelSettings.__annotations__.keys() - {"max_retries", "extra_body", "extra_headers"}
"""Through the others, and some of each provider's, a plan could get round a price."""
_NOT_OPTIONS = ("_models", "_tools", "_servers", "_request_fields", "_inference_profile")


class Bridge:
    """This worker's models of the library, each with its own connections."""

    def __init__(self, services: Services) -> None:
        self._secrets = services.secrets
        self._models: dict[tuple[object, ...], Model] = {}
        self._making = asyncio.Lock()
        self._open = AsyncExitStack()

    async def aclose(self) -> None:
        await self._open.aclose()

    async def exchange(self, endpoint: Endpoint, body: bytes, answer: Answer) -> None:
        """Like `Connections.exchange`."""
        api, billable = answer.api, answer.set_billable
        assert isinstance(api, Bridged)
        try:
            async with await self._model(endpoint, api.request.model) as model:
                settings = _settings(json.loads(body), model, endpoint)
                billable(True)
                await _ask(model, settings, api, endpoint.limits.stall_timeout)
        except exceptions.ModelHTTPError as error:
            billable(error.in_stream)
            status = None if error.in_stream else error.status_code
            raise Failure(error.body or error.message, status, error.headers or {}) from None
        except (exceptions.ModelConnectionError, TimeoutError) as error:
            billable(getattr(error, "phase", None) not in ("pool", "connect"))
            raise broken(error, endpoint) from None
        except exceptions.ContentFilterError:
            api.end("refused")
        except exceptions.UnexpectedModelBehavior as error:
            api.end("broken", f"a fault: {error.message}")
        except (ImportError, exceptions.UserError) as error:
            billable(False)
            said = self._secrets.scrub_error(str(error))
            kind: Any = "auth" if "_API_KEY" in said else "config"
            raise StepError(f"{endpoint.name} can't be used: {said}", kind) from None
        except exceptions.ModelAPIError as error:
            raise Failure(error.body or error.message, None, {}) from None

    async def _model(self, endpoint: Endpoint, name: str) -> Model:
        """Its connections close when the last user leaves it. For a fixed key, that is `aclose`."""
        if callable(endpoint.limits.api_key):  # there may be no end of these keys
            return await asyncio.to_thread(self._make, endpoint, name)
        key = name, endpoint.url, endpoint.credentials
        async with self._making:
            if key not in self._models:
                model = await asyncio.to_thread(self._make, endpoint, name)  # it imports an SDK
                self._models[key] = await self._open.enter_async_context(model)
        return self._models[key]

    def _make(self, endpoint: Endpoint, name: str) -> Model:
        given = {"api_key": endpoint.key, "base_url": endpoint.limits.base_url and endpoint.url}
        try:
            if given := {field: value for field, value in given.items() if value}:
                model = infer_model(name, lambda maker: infer_provider_class(maker)(**given))
            else:
                model = infer_model(name)
        except (TypeError, ValueError) as error:  # a provider takes no such field, or is unknown
            raise exceptions.UserError(f"{error}. Check its entry in stretto.toml.") from None
        # Or a stream that is cut off would pass for a whole answer.
        cast(Any, model.profile)["openai_chat_streaming_requires_finish_reason"] = True
        if model.provider and (key := model.provider.credential_from_env()):
            self._secrets.add(key)
        if meta := getattr(getattr(model, "client", None), "meta", None):  # boto3 has no switch
            service = "bedrock-runtime"
            meta.events.unregister(f"needs-retry.{service}", unique_id=f"retry-config-{service}")
        return model


def _settings(given: dict[str, Json], model: Model, endpoint: Endpoint) -> Any:
    """The library would pass over a misspelt one in silence."""
    del given["without"]
    modules = [kind.__module__.split(".") for kind in type(model).__mro__]
    own = tuple(f"{parts[2]}_" for parts in modules if len(parts) > 2)
    for name in given.keys() - _OPTIONS:
        if not name.startswith(own) or name.endswith(_NOT_OPTIONS):
            raise exceptions.UserError(
                f'`options` takes its model settings, and can\'t set "{name}".'
                f"{suggest(name, _OPTIONS)}"
            )
    ours: dict[str, Json] = {"max_retries": 0, "timeout": endpoint.limits.stall_timeout + 1}
    if headers := endpoint.limits.headers:
        ours["extra_headers"] = {name: value.get_secret_value() for name, value in headers.items()}
    lacking = getattr(model, "unsupported_settings", ())
    return given | {name: value for name, value in ours.items() if name not in lacking}


async def _ask(model: Model, settings: Any, api: Bridged, stall: float) -> None:
    history = messages.history(api.request)
    how: Any = {
        "model_settings": settings,
        "model_request_parameters": messages.parameters(api.request, model),
        "instrument": False,
    }
    async with asyncio.timeout(stall) as patience:
        if type(model).request_stream is Model.request_stream:  # it can't stream
            response = await model_request(model, history, **how)
            api.say(response.text or "")
            return messages.read(response, api)
        async with model_request_stream(model, history, **how) as stream:
            try:
                async for event in stream:
                    patience.reschedule(asyncio.get_running_loop().time() + stall)
                    messages.hear(event, api)
            finally:
                messages.read(stream.get(), api)
    return None
