"""The one classification of what a model server's error means, and what to do about it."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from stretto.activities.model_text import whole_characters
from stretto.activities.models.api import Ending
from stretto.activities.models.providers import Endpoint
from stretto.activities.secrets import Secrets
from stretto.core.data import Json
from stretto.core.errors import StepError, TransientError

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
    name, status, words = endpoint.name, failure.status, failure.words
    code = "mid-stream" if failure.in_stream else status
    # Scrubbed before it is cut, or half a key could stay.
    quote = " ".join(secrets.scrub_error(whole_characters(failure.message)).split())[:500]
    said = f" It said: {quote}" if quote else ""
    wait = retry_after(failure.headers)
    if status == 402 or _QUOTA.search(words):
        advice = "Add credit or raise the account's limit."
        return StepError(f"{name} says the quota is used up ({code}). {advice}{said}", "quota")
    if status == 429:
        text = f"{name} is limiting the rate ({code}).{said}"
        return TransientError(text, "rate_limit", retry_after=wait)
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(words)):
        if endpoint.key_place is None:
            advice = f"Set api_key_env in [providers.{name}]."
            return StepError(f"{name} wants a valid key ({code}). {advice}{said}", "auth")
        text = f"{name} refused the key in {endpoint.key_place} ({code}). Fix the key."
        return StepError(text + said, "auth")
    if status == 413 or (status <= 500 and failure.too_long):
        advice = "Shorten the input, or use a model with a larger context."
        text = f"the conversation is too long for {model} ({code}). {advice}{said}"
        return StepError(text, "context_length")
    if (status < 500 or failure.in_stream) and _FILTERED.search(words):
        text = f"{name} blocked the request ({code}). Reword the prompt.{said}"
        return StepError(text, "refused")
    if status in (408, 409, 498, 499) or (status >= 500 and status != 501):
        trouble = "is overloaded" if status in (503, 529) else "failed"
        return TransientError(f"{name} {trouble} ({code}).{said}", "overloaded", retry_after=wait)
    if status < 400:
        text = f"{endpoint.address} redirects ({code}), and keys don't follow redirects."
        return StepError(f"{text} Set the base URL of {name} to the final address.", "config")
    advice = "Check the agent's model, options and tools."
    if status in (404, 405):
        advice = f"Check the model's name, and the URL {endpoint.address}."
    return StepError(
        f"{name} refused the request for {model} ({code}). {advice}{said}", "bad_request"
    )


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
