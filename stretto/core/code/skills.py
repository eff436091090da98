"""Skill folders: a `SKILL.md` with a name and a description, and the files it refers to."""

import functools
import hashlib
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from stretto.core.code import registry
from stretto.core.data.errors import DefinitionError
from stretto.core.data.front_matter import Unclosed, split_front_matter
from stretto.core.data.plain import Data, digest

MANUAL = "SKILL.md"
MAX_FILES = 1000
MAX_TEXT_BYTES = 2**20

_MAX_HEADER = 16_384
_NOT_CONTENT = ("__pycache__", "node_modules")
_EXAMPLE = "Start it like this:\n---\nname: my-skill\ndescription: When to use it.\n---"


class SkillRef(Data):
    """A skill in a plan. Only a worker's registry can turn `code` into a folder."""

    name: str
    description: str
    code: str


class Manual(Data):
    """What a `SKILL.md` says."""

    name: str
    description: str
    body: str


def load_skill(folder: str | os.PathLike[str]) -> tuple[SkillRef, registry.Code]:
    """Checks and registers a skill. It stays registered while the `Code` is kept."""
    path = Path(folder).expanduser().resolve()
    if path.name.lower() == MANUAL.lower():
        path = path.parent
    try:
        manual = read_manual(path)
        content = [(name, _hash(path / name)) for name in list_files(path)]
    except OSError as error:
        raise DefinitionError(
            f"can't read the skill at {error.filename}: {error.strerror}. "
            f"A skill is a folder with a {MANUAL} in it."
        ) from None
    fingerprint = digest(manual.model_dump(), content)[:12]
    registered = registry.register(f"skill:{manual.name}", fingerprint, _one_object(path))
    ref = SkillRef(name=manual.name, description=manual.description, code=registered.name)
    return ref, registered


def read_manual(folder: Path) -> Manual:
    """The name defaults to the folder's. Fields other than name and description are ignored."""
    file = folder / next((name for name in sorted(os.listdir(folder)) if _is_manual(name)), MANUAL)
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise DefinitionError(
            f"{file} has over {MAX_TEXT_BYTES:,} bytes. Move its details into other files."
        )
    try:
        fields, body = _split(file.read_text("utf-8-sig"), file)
    except UnicodeDecodeError:
        raise DefinitionError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    name, description = fields.get("name") or folder.name, fields.get("description")
    if not isinstance(description, str) or not description.strip():
        raise DefinitionError(
            f"{file} has no description, which tells a model when to load it. {_EXAMPLE}"
        )
    if not isinstance(name, str) or not name.isprintable():
        raise DefinitionError(f"{file}: name must be one line of text. {_EXAMPLE}")
    return Manual(name=name, description=description.strip(), body=body)


def list_files(folder: Path) -> list[str]:
    """What a model may read beside the manual: nothing hidden, and nothing outside the folder."""
    names = list(islice(_walk(folder), MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise DefinitionError(
            f"the skill at {folder} has over {MAX_FILES:,} files. Give it a folder of its own."
        )
    return sorted(names)


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_content, folders)
        for path in (Path(parent, name) for name in files if _is_content(name)):
            name = path.relative_to(folder).as_posix()
            if _is_manual(name) or not path.is_file():
                continue
            target = path.resolve()
            if target.is_relative_to(folder) and all(
                map(_is_content, target.relative_to(folder).parts)
            ):
                yield name


def _is_manual(name: str) -> bool:
    return name.lower() == MANUAL.lower()


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_CONTENT and name.isprintable()


def _split(text: str, file: Path) -> tuple[dict[str, object], str]:
    import yaml

    try:
        header, body = split_front_matter(text)
    except Unclosed:
        raise DefinitionError(f"{file}: its header has no closing ---. {_EXAMPLE}") from None
    if header is None:
        return {}, body
    if len(header) > _MAX_HEADER:
        raise DefinitionError(f"{file}: its header has over {_MAX_HEADER:,} characters. Cut it.")
    try:
        fields = yaml.load(header, yaml.BaseLoader)  # text only: `name: 2024` is no number
    except RecursionError:
        raise DefinitionError(f"{file}: its header is nested too deeply. {_EXAMPLE}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise DefinitionError(
            f"{file}{f', line {mark.line + 1}' if mark else ''}: the header is not YAML "
            f"({getattr(error, 'problem', error)}). Put quotes around a value that has a colon."
        ) from None
    return fields if isinstance(fields, dict) else {}, body


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@functools.cache
def _one_object(folder: Path) -> Path:
    """The registry tells things apart by identity, and agents may share a skill."""
    return folder
