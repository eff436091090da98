"""What a coding agent is told. The protocol has one kind of message, so all goes into that."""

import base64
import json

from stretto.activities.models.attachments import IMAGES
from stretto.activities.models.structured import schema_instructions
from stretto.core.data.files import File
from stretto.core.data.plain import Json
from stretto.core.wire.turns import Message, Setup

_MAX_IMAGE_BYTES = 5 * 2**20


def opening(setup: Setup, messages: list[Message], files: list[str]) -> str:
    """A session starts empty, so a follow-up has to tell of the earlier turns."""
    parts = []
    if setup.instructions:
        parts.append(f"<instructions>\n{setup.instructions}\n</instructions>")
    if earlier := [{"role": m.role, "text": m.text} for m in messages[:-1] if m.text]:
        parts.append(f"Our conversation so far:\n{json.dumps(earlier, ensure_ascii=False)}")
    if not parts and messages[-1].text.lstrip().startswith(("/", "!")):
        parts.append("The request:")  # or the agent would run it as a command, such as /logout
    parts.append(messages[-1].text)
    if files:
        parts.append(f"These files in the working directory come with it:\n{_listed(files)}")
    if setup.outputs:
        parts.append(f"Write these files, in the working directory:\n{_listed(setup.outputs)}")
    if setup.output is not None:
        parts.append(schema_instructions(setup.output))
    return "\n\n".join(parts)


def images(files: list[File]) -> list[dict[str, Json]]:
    """This blocks. Larger images are only in the workspace."""
    return [
        {
            "type": "image",
            "mimeType": file.media_type,
            "data": base64.b64encode(file.read_bytes()).decode(),
        }
        for file in files
        if file.media_type in IMAGES and file.size <= _MAX_IMAGE_BYTES
    ]


def reminder(missing: list[str]) -> str:
    return (
        "You have not written these files. Write each as a plain file in the working directory, "
        f"even if its content stays the same. Then give your answer again.\n{_listed(missing)}"
    )


def repair(problems: list[str]) -> str:
    return (
        f"Your answer does not fit the schema:\n{_listed(problems)}\n"
        "Answer again, with nothing but the corrected JSON."
    )


def _listed(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
