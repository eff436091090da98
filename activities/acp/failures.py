"""What an agent's error means. Most pass on their model server's error as prose."""

import re

from acp import RequestError

from stretto.activities.acp.catalog import Choice
from stretto.activities.models.failures import Failure
from stretto.activities.runtime.model_text import whole_characters
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import as_text
from stretto.core.data.secrets import Secrets

AUTH_REQUIRED = -32000

_STATUS_BY_CODE = {AUTH_REQUIRED: 401, -32003: 402, -32004: 529}
_STATUS = re.compile(r"(?:status|error|code|http)\W{0,3}([45]\d\d)\b", re.I)
_STATUS_BY_WORDS = {
    r"usage.limit|exceeded your current quota|out of credits": 402,
    r"rate.?limit|too many requests|resource.exhausted": 429,
    r"unauthori[sz]ed|authenticat|autherror|forbidden|api.?key|/login|logged in": 401,
    r"contextoverflow": 413,
    r"overloaded|high demand|at capacity|unavailable|server.error|had an error|bad gateway": 529,
}
_CONNECTION = re.compile(
    r"econn|enotfound|etimedout|timed out|fetch failed|socket|disconnected"
    r"|(unable to|cannot) connect|connection.(error|refused|reset|closed|failed)"
    r"|error sending request|exited unexpectedly",
    re.I,
)


def detail_of(error: RequestError) -> str:
    return whole_characters(f"{error} {as_text(error.data)}" if error.data else str(error))


def explain(error: RequestError, choice: Choice, secrets: Secrets) -> StepError:
    detail = secrets.scrub_error(detail_of(error))
    said = "It said: " + " ".join(detail.split())[:700]
    if "maximum number of turns" in detail:
        return StepError(f"{choice.name} reached `maxTurns`. Raise it. {said}", "max_turns")
    status = _status(error.code, detail[:10_000])
    if status is None and _CONNECTION.search(detail):
        return TransientError(f"{choice.name} lost its connection. {said}", "connection")
    failure = Failure(detail, status or 400, {})
    advice = {
        "auth": f"has no valid login. Log in with the agent itself, or name its key's variable in "
        f"`pass_env` under {choice.section}.",
        "quota": "has used up its quota. Add credit or raise the account's limit.",
        "context_length": "ran out of context. Give it a smaller job.",
    }.get(failure.kind, "failed.")
    message = f"{choice.name} {advice} {said}"
    unknown = status is None and failure.kind == "bad_request"
    return StepError(message) if unknown else failure.error(message)


def _status(code: int, detail: str) -> int | None:
    if code in range(400, 600):
        return code
    if code in _STATUS_BY_CODE:
        return _STATUS_BY_CODE[code]
    if quoted := _STATUS.search(detail):
        return int(quoted[1])
    found = (status for words, status in _STATUS_BY_WORDS.items() if re.search(words, detail, re.I))
    return next(found, None)
