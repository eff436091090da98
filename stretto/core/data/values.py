"""What goes into a step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from stretto.core.data.errors import DefinitionError
from stretto.core.data.files import File, FoundFiles
from stretto.core.data.origins import Origin, class_name, joined, part_of, parts_of, passed
from stretto.core.data.plain import Data, Json, as_text, digest, distinct_names, whole_text
from stretto.core.data.results import Result
from stretto.core.data.round_trip import written


@dataclass(frozen=True, init=False)
class Input:
    """A prompt with data and files beside it. Any step takes one in place of its plain input.

    A function whose parameter has this type sees all that it was handed, `upstream` included:
    the structured output of the stage before it.
    """

    text: str
    data: Any
    files: dict[str, File]
    upstream: Json

    def __init__(
        self,
        text: str = "",
        *,
        data: Any = None,
        files: Mapping[str, File] | Iterable[File] = (),
        upstream: Json = None,
    ) -> None:
        pairs = files.items() if isinstance(files, Mapping) else ((f.path, f) for f in files)
        placed: dict[str, File] = {}
        for file in (file.at(path) for path, file in pairs):
            if placed.setdefault(file.path, file).blob != file.blob:
                raise DefinitionError(
                    f'two different files have the path "{file.path}". Give each its own: '
                    'files={"EU/report.md": a, "US/report.md": b}.'
                )
        vars(self).update(text=text, data=data, files=placed, upstream=upstream)


class Value(Data):
    """An input as it travels: JSON, any prose that goes with it, and files.

    `form` says what `data` is: an earlier stage's structured output (`upstream`), a tool call's
    `arguments`, or `results`, whose ids and timings `identity` keeps out of the key.
    A map also takes a `batch` of rows in blobs, and its child workflows each a `shard`.
    """

    data: Json = None
    text: str | None = None
    files: list[File] = []
    form: Literal["plain", "upstream", "arguments", "results", "batch", "shard"] = "plain"
    identity: str | None = None
    origin: Origin = None

    @staticmethod
    def of(given: Any, found: FoundFiles | None = None) -> Value:
        """Whatever a caller or a prompt function gave. Files inside the data come along."""
        found = found or FoundFiles(storing=False)
        text = None
        match given:
            case Value():
                return given
            case Result():
                data, origin = written(given.output)
                origin = passed(origin or given.origin, (given.origin or {}).get("by", ()))
                return Value.after(given.model_copy(update={"output": data, "origin": origin}))
            case Input():
                found.files += given.files.values()
                data = given.upstream if given.data is None else given.data
                given, text = (given.text, None) if data is None else (data, given.text or None)
        data, origin = written(given, found)
        return Value(data=data, text=whole_text(text), files=_distinct(found.files), origin=origin)

    @staticmethod
    def of_row(data: Json, origin: Origin) -> Value:
        """What `of` would have made of one row of a list, had it stood alone."""
        files, text = _distinct(_files_in(data, origin)), None
        if _was(origin, Result):
            return Value.after(Result(**data, origin=part_of(origin, "output")))
        if _was(origin, Input):
            inner = next((key for key in ("data", "upstream") if data[key] is not None), "text")
            text = None if inner == "text" else data["text"] or None
            data, origin = data[inner], part_of(origin, inner)
        return Value(data=data, text=text, files=files, origin=origin)

    @staticmethod
    def after(result: Result[Any]) -> Value:
        """What a step hands to the next one. Its output is JSON."""
        data, text = result.output, str(result.text) if type(result.text) is _Prose else None
        form: Literal["plain", "upstream"] = "plain" if isinstance(data, str) else "upstream"
        return Value(data=data, text=text, files=result.files, form=form, origin=result.origin)

    @staticmethod
    def joining(results: Mapping[str, Result[Any]], *, by_name: bool = False) -> Value:
        """The outputs of several steps, each one's files in a folder of its name."""
        outputs = {name: result.output for name, result in results.items()}
        folders, origins = folder_names(results), [result.origin for result in results.values()]
        return Value(
            data=outputs if by_name else list(outputs.values()),
            origin=joined(zip(results, origins, strict=True) if by_name else enumerate(origins), 0),
            files=[
                file.at(f"{folders[name]}/{file.path}")
                for name, result in results.items()
                for file in result.files
            ],
        )

    @cached_property
    def key(self) -> str:
        """The same for the same content, whenever and however it was made."""
        return self.identity or digest(self.data, self.text, [(f.path, f.blob) for f in self.files])

    @property
    def prompt(self) -> str:
        """As a model reads it."""
        attached = self.form == "plain" and self.files and _was(self.origin, File)
        if self.form == "results" or self.data is None or attached:
            return self.text or ""
        data = as_text({"upstream": self.data} if self.form == "upstream" else self.data)
        return f"{self.text}\n\n{data}" if self.text else data

    def as_input(self) -> Input:
        prose = isinstance(self.data, str) and not self.text
        return Input(
            self.text or as_text(self.data),
            data=None if prose else self.data,
            files=self.files,
            upstream=self.data if self.form == "upstream" else None,
        )


class _Prose(str):
    """A result's text where it is more than its output written out."""


def returned(output: Json, text: str | None, files: list[File], origin: Origin) -> Result[Any]:
    """The result of a function or a flow. `text`, that of an `Input`, goes on to the next stage."""
    result = Result.of(output, files, origin)
    if text:
        result.text = _Prose(text)
    return result


def essence(result: Result[Any]) -> Json:
    """The part of a result that a resumed run reproduces exactly."""
    return [result.output, result.text, [(f.path, f.blob) for f in result.files]]


def to_json(value: Any) -> Json:
    return written(value)[0]


def _files_in(data: Json, origin: Origin) -> list[File]:
    if _was(origin, File):
        return [File.model_validate(data)]
    inner = parts_of(data) if origin else ()
    return [file for key, part in inner for file in _files_in(part, part_of(origin, key))]


def _was(origin: Origin, kind: type) -> bool:
    return origin is not None and origin.get("is") == class_name(kind)


def _distinct(files: list[File]) -> list[File]:
    """Each file once. Different files that share a path go into numbered folders."""
    placed: dict[str, File] = {}
    for number, file in enumerate({(f.path, f.blob): f for f in files}.values(), 1):
        file = file.at(f"{number}/{file.path}") if file.path in placed else file
        placed[file.path] = file
    return list(placed.values())


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """A folder of its own for each."""
    return distinct_names(names, _folder_name)


def _folder_name(name: str) -> str:
    name = "".join(each if each.isprintable() and each not in ":/\\" else "-" for each in name)
    return "-" if name == "." else name.replace("..", "-")
