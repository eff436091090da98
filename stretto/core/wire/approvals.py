"""The signals by which a person speaks to a run. Whatever can't be read as one is ignored."""

from pydantic import ValidationError

from stretto.core.data.limits import too_deep
from stretto.core.data.plain import Json
from stretto.core.wire.calls import Answer, Approval, UserMessage

APPROVE, DENY, ANSWER, MESSAGE = "approve", "deny", "answer", "message"
ASK = "stretto.ask"
"""The update through which a coding agent's activity asks."""
ANSWER_FIELDS = {
    APPROVE: {"id", "always", "reason", "input"},
    DENY: {"id", "always", "reason"},
    ANSWER: {"id", "value"},
}


def read_answer(signal: str, given: Json) -> Answer | None:
    """The argument has the signal's fields, or is only the request's id."""
    fields = dict(given) if isinstance(given, dict) else {"id": given}
    complete = signal != ANSWER or "value" in fields
    if not complete or fields.keys() - ANSWER_FIELDS[signal] or too_deep(fields):
        return None
    fields |= {"kind": "question"} if signal == ANSWER else {"value": fields.pop("input", None)}
    try:
        return Answer.model_validate({**fields, "approved": signal != DENY})
    except ValidationError:
        return None


def read_message(given: Json) -> UserMessage | None:
    try:
        message = UserMessage.model_validate(given if isinstance(given, dict) else {"text": given})
    except ValidationError:
        return None
    return message if message.text.strip() else None


def mismatch(request: Approval, answer: Answer) -> str | None:
    """Why this is the wrong kind of answer, whatever its value."""
    if answer.approved and answer.kind != request.kind:
        wanted = "a question: answer" if request.kind == "question" else "an approval: approve"
        return f"it is {wanted} or deny it"
    return "its input can't be edited" if answer.has_value and not request.expects else None
