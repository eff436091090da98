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
    r"|spend(ing)?.(limit|cap)|usage_limit_exceeded|key limit exceeded"
)
_CONTEXT = re.compile(
    r"context.(length|window|size|limit)|(prompt|input) is too long|maximum prompt length"
    r"|exceeds the maximum number of tokens|request_too_large"
)
_NEVER_FITS = "request too large for"
"""OpenAI's 429 for one request that has more tokens than a minute allows."""
_BAD_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(invalid|incorrect).api.key")
_FILTERED = re.compile(
    r"content.(filter|policy|management)|invalid_prompt|policy_violation|(bio|cyber)_policy"
)
_FLAGGED = re.compile(r"requires moderation|input was flagged")
_SLIP = re.compile(r"tool_use_failed|json_validate_failed|output_parse_failed")
"""Groq checks what the model wrote, and answers 400 if that is wrong."""
_STALE_REASONING = re.compile(
    r"signature.{1,6}thinking|thinking.{1,40}cannot be modified|invalid_encrypted_content"
    r"|encrypted content.{1,200}could not be|(corrupted|invalid) thought.signature"
)
_OUT_OF_RANGE = re.compile(r"range|maximum|minimum|less than|greater than|between|both|<=|>=")
_WAIT = re.compile(r"(?:try again|retry) (?:in|after) (?:(\d+)m(?!s))?([\d.]+) ?(ms|s)")
_STATUS_BY_NAME = {
    "overloaded": 529,
    "rate_limit": 429,
    "authentication": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_": 400,
    "image": 400,
    "data_residency": 400,
}
"""For an error inside a stream, which has no status of its own."""


class Failure(Exception):
    """An error as the server gave it. `status` is None for one inside a successful response."""

    def __init__(self, body: Json, status: int | None, headers: Mapping[str, str]) -> None:
        fields = _fields(body)
        self.message, names, self._details = _told(fields)
        if isinstance(about := fields.get("metadata"), dict) and about.get("raw"):
            message, more_names, self._details = _told(_fields(about["raw"]))  # OpenRouter's cause
            self.message, names = f"{self.message}: {message}", f"{names} {more_names}"
        self.words = f"{names} {self.message.lower()}"
        self.headers = headers
        self.in_stream = status is None
        self.too_long = bool(_CONTEXT.search(self.words))
        self.status = status or _implied_status(fields.get("code"), names)
        page = isinstance(body, str) and body.lstrip().startswith("<")
        self.by_proxy = status == 407 or (status == 403 and page)

    @property
    def kind(self) -> ErrorKind:
        status, words = self.status, self.words
        if self.by_proxy:
            return "config"
        if status == 403 and (_FLAGGED.search(words) or _FILTERED.search(words)):
            return "refused"
        if _SLIP.search(words):
            return "transient"
        if status == 402 or _QUOTA.search(words):
            return "quota"
        if status == 429:
            return "context_length" if _NEVER_FITS in words else "rate_limit"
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
            case "rate_limit" | "overloaded" | "transient":
                return TransientError(message, kind, retry_after=self._wait())
        return StepError(message, kind)

    def _wait(self) -> float | None:
        if self.headers.get("x-should-retry") == "false":
            return math.inf
        if (seconds := retry_after(self.headers)) is not None:
            return seconds
        with contextlib.suppress(ValueError):
            for detail in self._details:
                if delay := detail.get("retryDelay"):  # Google's RetryInfo
                    return retry_after({"retry-after": str(delay).removesuffix("s")})
            if said := _WAIT.search(self.words):
                return 60 * int(said[1] or 0) + float(said[2]) / (1000 if said[3] == "ms" else 1)
        return None

    def names(self, features: Mapping[str, tuple[str, ...]]) -> set[str]:
        """Those of the features for which the server turned the request down."""
        if self.in_stream or self.status not in (400, 404, 422) or self.kind == "transient":
            return set()
        if _STALE_REASONING.search(self.words):
            return {"reasoning"}
        named = {name for name, words in features.items() if any(w in self.words for w in words)}
        if not named and "temperature" in self.words and not _OUT_OF_RANGE.search(self.words):
            named.add("temperature")
        return named & {"this_api"} if self.status == 404 or "this_api" in named else named


def _fields(body: Json) -> dict[str, Json]:
    if isinstance(body, str):
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _told(fields: dict[str, Json]) -> tuple[str, str, list[dict[str, Json]]]:
    """An error's message, its names and its details. Other fields may quote the user's text."""
    given = fields.get("details")
    details = [d for d in (given if isinstance(given, list) else [given]) if isinstance(d, dict)]
    names = [fields.get(name) for name in ("type", "code", "param")]
    names += [detail.get("error_code") for detail in details]
    rest = {name: value for name, value in fields.items() if value and name != "metadata"}
    said = fields.get("message") or fields.get("error") or fields.get("detail") or rest or ""
    message = said if isinstance(said, str) else json.dumps(said)
    return message, " ".join(str(name or "") for name in names).lower(), details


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
        case "auth" if status == 403:
            return f"{name} doesn't let the key in {endpoint.key_place} do this ({code})."
        case "auth":
            return f"{name} refused the key in {endpoint.key_place} ({code}). Fix the key."
        case "context_length":
            advice = "Shorten the input, or use a model with a larger context."
            return f"the conversation is too long for {model} ({code}). {advice}"
        case "refused":
            return f"{name} blocked the request ({code}). Reword the prompt."
        case "overloaded":
            return f"{name} {'is overloaded' if status in (503, 529) else 'failed'} ({code})."
        case "transient":
            return f"{name} turned down what {model} wrote ({code}). Try a stronger model."
        case "config" if failure.by_proxy:
            return proxy_refusal(endpoint, status)
        case "config":
            advice = f"Set the base URL of {name} to the final address."
            return (
                f"{endpoint.address} redirects ({code}), and keys don't follow redirects. {advice}"
            )
    advice = "Check the agent's model, options and tools."
    if status in (404, 405):
        advice = f"Check the model's name, and the URL {endpoint.address}."
    return f"{name} refused the request for {model} ({code}). {advice}"


def proxy_refusal(endpoint: Endpoint, status: int) -> str:
    return (
        f"a proxy or gateway refused the request to {endpoint.address} ({status}). Check its "
        "login and what it allows, or HTTPS_PROXY and NO_PROXY where the worker runs."
    )


def unfinished(ending: Ending | None, model: str, reason: str, refusal: str) -> StepError:
    """For an answer that was paid for, but is no success."""
    if ending is None:
        return TransientError(f"the answer of {model} stopped before it was whole.", "connection")
    if ending == "broken":
        return TransientError(f"the answer of {model} is void: it came with {reason[:200]}.")
    if ending == "unknown":
        text = f"the answer of {model} came with {reason[:200]}, which may not mean success."
        return StepError(f"{text} Use another model, or upgrade Stretto.", "invalid_output")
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
