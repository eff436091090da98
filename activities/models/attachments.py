"""Files as a model sees them: text inline, images and PDFs attached, anything else by name."""

import base64
import json

from stretto.core.data.errors import StepError
from stretto.core.data.files import File
from stretto.core.wire.turns import Message

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_ATTACHED = {*IMAGES, "application/pdf"}


def with_contents(message: Message) -> Message:
    """The message with every file named or quoted in its text. This blocks."""
    if not message.files:
        return message
    parts = [message.text] if message.text else []
    attached = []
    for file in message.files:
        tag = f"file path={json.dumps(file.path, ensure_ascii=False)}"
        if file.media_type in _ATTACHED:
            encoded = base64.b64encode(file.read_bytes()).decode()
            attached.append(file.model_copy(update={"base64": encoded}))
            parts.append(f"<{tag}>(attached)</file>")
        elif (text := _text(file)) is not None:
            parts.append(f"<{tag}>\n{text}\n</file>")
        else:
            parts.append(f"<{tag}>({file.size:,} bytes of {file.media_type}, not shown)</file>")
    return message.model_copy(update={"text": "\n\n".join(parts), "files": attached})


def is_pdf(file: File) -> bool:
    return file.media_type == "application/pdf"


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.base64}"


def _text(file: File) -> str | None:
    """By content, since source code and configuration rarely have a text media type."""
    try:
        text = file.read_text()
    except UnicodeDecodeError:
        if file.media_type.startswith("text/") or file.media_type == "application/json":
            raise StepError(
                f"{file.path} is not UTF-8 text, so a model can't read it. Save it as UTF-8.",
                "invalid_input",
            ) from None
        return None
    return None if "\0" in text else text
