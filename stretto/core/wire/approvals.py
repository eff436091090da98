"""The signals that answer an approval."""

from pydantic import ValidationError

from stretto.core.data.plain import Json
from stretto.core.wire.calls import Answer

APPROVE = "approve"
DENY = "deny"
ASK = "stretto.ask"
"""The update through which a coding agent's activity asks."""


def read_answer(signal: str, given: Json) -> Answer | None:
    """A signal's argument is the request's id, or `{"id", "always", "reason"}`."""
    fields = given if isinstance(given, dict) else {"id": given}
    try:
        return Answer.model_validate({**fields, "approved": signal == APPROVE})
    except ValidationError:
        return None
