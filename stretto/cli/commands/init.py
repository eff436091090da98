"""`stretto init`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from stretto.bundled import STARTER
from stretto.cli.output import emit, note
from stretto.core.data.errors import UsageError

_DEFAULT_MODEL = "openai:gpt-6-luna"


def init(
    folder: Path = Path(),
    /,
    *,
    model: Annotated[str, Parameter(metavar="PROVIDER:MODEL")] = _DEFAULT_MODEL,
    base_url: Annotated[str | None, Parameter(metavar="URL")] = None,
) -> None:
    """Write a starter project. Files that are there already stay as they are.

    Args:
        folder: Where to write it.
        model: The model that its agents use.
        base_url: The provider's URL, for a server of your own that speaks OpenAI's API.
    """
    contents = {
        path.relative_to(STARTER): path.read_text(encoding="utf-8")
        for path in sorted(STARTER.rglob("*"))
        if path.suffix in (".md", ".toml", ".py")
    }
    settings = Path("stretto.toml")
    contents[settings] = _configured(contents[settings], model, base_url)
    written, kept = [], []
    for name, text in contents.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("x", encoding="utf-8") as file:
                file.write(text)
            written.append(str(target))
        except FileExistsError:
            kept.append(str(target))
    if written:
        emit("\n".join(written))
    if kept:
        note(f"Already there, and left alone: {', '.join(kept)}")
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    note(f'Next: {enter}stretto run brief "why tides happen"')


def _configured(settings: str, model: str, base_url: str | None) -> str:
    provider, _, name = model.partition(":")
    if not provider or not name or not f"{model}{base_url}".isprintable():
        raise UsageError(f'--model "{model}" must be provider:model, such as {_DEFAULT_MODEL}.')
    settings = settings.replace(_quoted(_DEFAULT_MODEL), _quoted(model), 1)
    if base_url:
        settings += f"\n[providers.{_quoted(provider)}]\nbase_url = {_quoted(base_url)}\n"
    return settings


def _quoted(text: str) -> str:
    """A JSON string is a TOML string too."""
    return json.dumps(text, ensure_ascii=False)
