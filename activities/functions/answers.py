"""Checks a person's answer to a question, or the input that they put into an approval."""

from contextlib import suppress

from stretto.activities.models.structured import validate
from stretto.activities.runtime.model_text import parse_json
from stretto.core.code import registry
from stretto.core.data.errors import StepError
from stretto.core.data.values import Value
from stretto.core.wire.calls import AnswerCheck

_WORDS = {"y": "true", "yes": "true", "n": "false", "no": "false"}


def checked(check: AnswerCheck) -> Value:
    """The value as its step will get it. Typed text may stand for a number, a yes or JSON."""
    value, faults = validate(check.value, check.accepts, check.output_type)
    if faults and isinstance(text := check.value, str):
        with suppress(ValueError):
            meant = parse_json(_WORDS.get(text.strip().lower(), text))
            value, faults = validate(meant, check.accepts, check.output_type)
    if faults:
        raise StepError("; ".join(faults), "invalid_input")
    signature = None
    with suppress(StepError):  # the function is on another worker, which checks its input anyway
        signature = check.code and registry.find(check.code)
    if signature:
        signature.arguments(Value(data=value.data, form="arguments" if check.accepts else "plain"))
    return value
