"""The one classification of what a model server's error means, and what to do about it."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from stretto.activities.models.api import Ending
from stretto.activities.models.providers import Endpoint
from stretto.activities.runtime.model_text import whole_characters
from stretto.core.data.errors import ErrorKind, StepError, TransientError
from stretto.core.data.plain import Json
from stretto.core.data.secrets import Secrets

_QUOTA = re.compile(
    r"insufficient.(quota|credits|balance)|billing.(error|hard|not.active)|credit balance"
    r"|specified (workspace )?api usage limits|budget.(has been )?exceeded"
)
_CONTEXT = re.compile(
    r"context.(length|window|size|limit)|(prompt|input) is too long|maximum prompt length"
    r"|exceeds the maximum number of tokens|request_too_large"
)
_BAD_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(invalid|incorrect).api.key")
_FILTERED = re.compile(r"content.(filter|policy|management)|invalid_prompt|policy_violation")
_STATUS_BY_NAME = {
    "overloaded": 529,
    "rate_limit": 429,
    "authentication": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_": 400,
}
"""For an error inside a stream, which has no status of its own."""


class Failure(Exception):
    """An error as the server gave it. `status` is None for one inside a successful response."""

    def __init__(self, body: Json, status: int | None, headers: Mapping[str, str]) -> None:
        if isinstance(body, list) and body:  # Gemini
            body = body[0]
        if isinstance(body, dict) and isinstance(body.get("error"), dict):
            body = body["error"]
        fields = body if isinstance(body, dict) else {"message": body}
        said = fields.get("message") or fields.get("error") or fields.get("detail") or body or ""
        self.message = said if isinstance(said, str) else json.dumps(said)
        names = " ".join(str(fields.get(name) or "") for name in ("type", "code", "param")).lower()
        self.words = f"{names} {self.message.lower()}"
        self.headers = headers
        self.in_stream = status is None
        self.too_long = bool(_CONTEXT.search(self.words))
        self.status = status or _implied_status(fields.get("code"), names)

    @property
    def kind(self) -> ErrorKind:
        status, words = self.status, self.words
        if status == 402 or _QUOTA.search(words):
            return "quota"
        if status == 429:
            return "rate_limit"
        if status in (401, 403) or (status == 400 and _BAD_KEY.search(words)):
            return "auth"
        if status == 413 or (status <= 500 and self.too_long):
            return "context_length"
        if (status < 500 or self.in_stream) and _FILTERED.search(words):
            return "refused"
        if status in (408, 409, 498, 499) or (status >= 500 and status != 501):
            return "overloaded"
        return "config" if status < 400 else "bad_request"

    def error(self, message: str) -> StepError:
        """An error of this kind, which is transient if trying again may help."""
        match kind := self.kind:
            case "rate_limit" | "overloaded":
                return TransientError(message, kind, retry_after=retry_after(self.headers))
        return StepError(message, kind)

    def names(self, features: Mapping[str, tuple[str, ...]]) -> set[str]:
        """Those of the features for which the server turned the request down."""
        if self.in_stream or self.status not in (400, 422):
            return set()
        return {name for name, words in features.items() if any(w in self.words for w in words)}


def _implied_status(code: Json, names: str) -> int:
    if re.fullmatch(r"[45]\d\d", str(code)):
        return int(code)
    return next((status for name, status in _STATUS_BY_NAME.items() if name in names), 500)


def classify(failure: Failure, endpoint: Endpoint, model: str, secrets: Secrets) -> StepError:
    # Scrubbed before it is cut, or half a key could stay.
    quote = " ".join(secrets.scrub_error(whole_characters(failure.message)).split())[:500]
    said = f" It said: {quote}" if quote and failure.kind != "config" else ""
    return failure.error(_cause_and_move(failure, endpoint, model) + said)


def _cause_and_move(failure: Failure, endpoint: Endpoint, model: str) -> str:
    name, status = endpoint.name, failure.status
    code = "mid-stream" if failure.in_stream else status
    match failure.kind:
        case "quota":
            advice = "Add credit or raise the account's limit."
            return f"{name} says the quota is used up ({code}). {advice}"
        case "rate_limit":
            return f"{name} is limiting the rate ({code})."
        case "auth" if endpoint.key_place is None:
            return f"{name} wants a valid key ({code}). Set api_key_env in [providers.{name}]."
        case "auth":
            return f"{name} refused the key in {endpoint.key_place} ({code}). Fix the key."
        case "context_length":
            advice = "Shorten the input, or use a model with a larger context."
            return f"the conversation is too long for {model} ({code}). {advice}"
        case "refused":
            return f"{name} blocked the request ({code}). Reword the prompt."
        case "overloaded":
            return f"{name} {'is overloaded' if status in (503, 529) else 'failed'} ({code})."
        case "config":
            advice = f"Set the base URL of {name} to the final address."
            return (
                f"{endpoint.address} redirects ({code}), and keys don't follow redirects. {advice}"
            )
    advice = "Check the agent's model, options and tools."
    if status in (404, 405):
        advice = f"Check the model's name, and the URL {endpoint.address}."
    return f"{name} refused the request for {model} ({code}). {advice}"


def unfinished(ending: Ending | None, model: str, refusal: str) -> StepError:
    """For an answer that was paid for, but is no success."""
    if ending is None:
        return TransientError(f"the answer of {model} stopped before it was whole.", "connection")
    if ending == "truncated":
        text = f"the answer of {model} was cut off by the token limit. Raise `max_tokens`."
        return StepError(text, "truncated")
    if ending == "context_length":
        text = f"{model} ran out of context while it answered. Shorten the input."
        return StepError(text, "context_length")
    said = f" It said: {refusal[:500]}" if refusal else ""
    text = f"{model} refused to answer, or its answer was filtered. Reword the prompt.{said}"
    return StepError(text, "refused")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for, given as a number or a date. Junk is None."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with contextlib.suppress(ValueError):
            if 0 <= (seconds := float(headers.get(header, "")) * unit) < math.inf:
                return seconds
    with contextlib.suppress(ValueError, OverflowError):
        when = parsedate_to_datetime(headers.get("retry-after", ""))
        seconds = when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time()
        return seconds if seconds > 0 else None
    return None
