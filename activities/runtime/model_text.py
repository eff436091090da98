"""Makes what a model wrote safe to store: valid Unicode, and JSON of bounded depth."""

import json

from stretto.core.data.plain import Json

MAX_DEPTH = 64


def whole_characters(text: str) -> str:
    """Joins the halves of a character that a stream split, and replaces a half that is alone."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def parse_json(text: str) -> Json:
    """Raises `ValueError` for what is not JSON, or could not travel through history."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text, strict=False)  # models put raw line breaks in strings
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = (v.values() if isinstance(v, dict) else v for v in level if _holds(v))
        if not (level := [inner for holder in holders for inner in holder]):
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            mended = whole_characters(written)
            return value if mended == written else json.loads(mended)
    raise too_deep


def _holds(value: Json) -> bool:
    return isinstance(value, dict | list)
