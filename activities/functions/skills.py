"""Reads a skill for the model that asked for it."""

import asyncio
from pathlib import Path

from stretto.activities.runtime.call import Call
from stretto.core.code import registry
from stretto.core.code.skills import MANUAL, MAX_TEXT_BYTES, list_files, read_manual
from stretto.core.data.errors import DefinitionError, StepError, suggest
from stretto.core.data.files import File, relative_path
from stretto.core.wire.calls import Returned, SkillRead


async def read_skill(request: SkillRead, call: Call) -> Returned:
    """The skill's instructions and the names of its files, or else the one file asked for."""
    folder: Path = registry.find(request.code)
    try:
        content = await asyncio.to_thread(_read, folder, request.file or MANUAL)
    except OSError as error:
        raise StepError(f"can't read {request.file or MANUAL}: {error.strerror}.") from None
    except DefinitionError as error:  # the model reads this, and needn't know the host's paths
        raise StepError(str(error).replace(str(folder), folder.name), "invalid_input") from None
    if isinstance(content, str):
        return Returned(output=content)
    file = await call.store(content)
    return Returned(output=f"{file.path} is attached.", files=[file])


def _read(folder: Path, asked: str) -> str | File:
    name, names = relative_path(asked), list_files(folder)
    if name.lower() == MANUAL.lower():
        listing = "".join(f"\n- {name}" for name in names)
        return read_manual(folder).body + (listing and f"\n\nFiles of this skill:{listing}")
    if name not in names:
        raise DefinitionError(f'this skill has no file "{name}".{suggest(name, names)}')
    file = File.from_path(folder / name, name)
    try:
        text = file.read_text()
    except UnicodeDecodeError:
        return file
    if file.media_type == "application/pdf":  # some have only ASCII in them
        return file
    if file.size > MAX_TEXT_BYTES:
        raise DefinitionError(
            f"{name} has {file.size:,} bytes; a skill's text may have {MAX_TEXT_BYTES:,}. Split it."
        )
    return text
