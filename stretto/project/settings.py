"""`stretto.toml`."""

import os
import re
import tomllib
import typing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stretto.core.data.errors import suggest
from stretto.core.data.settings import Settings
from stretto.project.fields import names_in
from stretto.project.mcp_json import read_servers
from stretto.project.sources import place_of, read_text

SETTINGS_FILE = "stretto.toml"


def load_settings(folder: str | os.PathLike[str] = ".") -> Settings:
    """The settings of the project in `folder`: the defaults, if it has no `stretto.toml`."""
    root = Path(folder).expanduser().resolve()
    path = root / SETTINGS_FILE
    place, text = place_of(path), read_text(path) if path.exists() else ""
    try:
        given = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise place.error(f"this is not valid TOML: {error}. {_advice(str(error), text)}") from None
    except RecursionError:
        raise place.error("its values are nested too deeply.") from None
    if "folder" in given:
        raise place.error("`folder` can't be set: it is the folder that this file is in.")
    if isinstance(own := given.get("mcp", {}), dict):
        given["mcp"] = _with_mcp_json(own, root)
    try:
        return Settings.model_validate({**given, "folder": root})
    except ValidationError as error:
        # A misspelt field also shows as a missing one, which says less.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise place.error(_explain(fault)) from None


def _with_mcp_json(own: dict[str, Any], root: Path) -> dict[str, Any]:
    """A table with a command or url replaces the server of its name. Any other adds to it."""
    servers: dict[str, Any] = {**(shared := read_servers(root)), **own}
    for name in own.keys() & shared.keys():
        if isinstance(table := own[name], dict) and not table.keys() & {"command", "url"}:
            fields = shared[name].model_dump(exclude={"fault"})
            both = {
                n: fields[n] | table[n] for n in ("env", "headers") if type(table.get(n)) is dict
            }
            servers[name] = shared[name] if shared[name].fault else fields | table | both
    return servers


def _advice(problem: str, text: str) -> str:
    number = re.search(r"at line (\d+)", problem)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if "\xa0" in line:
        return "That line has a no-break space. Type a plain one."
    if line.startswith("```"):
        return "Remove the markdown fence around it."
    if "overwrite" in problem or "twice" in problem:
        return "A key or table is given twice. Remove one."
    return (
        'Text goes in straight quotes, and so does a model in a heading: [prices."local:qwen3"]. '
        "A path with backslashes goes in single quotes."
    )


def _explain(fault: Any) -> str:
    """Without the value, which may be a key."""
    path = [str(part) for part in fault["loc"]]
    if fault["type"] != "extra_forbidden":
        return f"{'.'.join(path)}: {fault['msg'].removeprefix('Value error, ')}."
    *table, field = path
    at_top = names_in(Settings, "folder")
    if not table:
        return f'it has the unknown field "{field}".{suggest(field, at_top)}'
    section = typing.get_args(Settings.model_fields[table[0]].annotation)[1]
    hint = suggest(field, names_in(section))
    if field in at_top:
        hint = " Move it to the top of the file, above every [heading]."
    return f'[{".".join(table)}] has the unknown field "{field}".{hint}'
