"""A run's input, context and budget, from the command line's arguments."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from stretto.cli.options import BudgetUsd, Context, Model
from stretto.core.code.plain_data import digits_schema
from stretto.core.data.digits import with_digits
from stretto.core.data.errors import UsageError
from stretto.core.data.files import File
from stretto.core.data.limits import MAX_INPUT_BYTES, checked_budget, checked_span, parse_json
from stretto.core.data.plain import Json
from stretto.core.data.usage import Budget
from stretto.core.data.values import Input


@Parameter(name="*")
@dataclass(kw_only=True)
class Terms:
    """The options that a run and its resumes both take.

    Args:
        budget_tokens: Stop at this many tokens, earlier tries included.
        within: When the result is due, as in 6h. Uses batch APIs, at half price.
        redo: Let this step act again, where it has changed since it did.
        keep: Keep what this step did, though it has changed since.
    """

    model: Model = None
    budget: BudgetUsd = None
    budget_tokens: Annotated[int | None, Parameter(metavar="N")] = None
    within: Annotated[str | None, Parameter(metavar="TIME")] = None
    context: Context = None
    redo: Annotated[list[str] | None, Parameter(metavar="STEP")] = None
    keep: Annotated[list[str] | None, Parameter(metavar="STEP")] = None


def read_terms(given: Terms | None) -> dict[str, Any]:
    """As the client's `ResumeOptions`."""
    terms = vars(given or Terms())
    budget = read_budget(terms["budget"], terms.pop("budget_tokens"))
    terms["within"] = checked_span(terms["within"])
    return terms | {"context": read_context(terms["context"] or ()), "budget": budget}


def read_input(
    text: str | None, source: Path | None, attached: Sequence[Path] = (), kind: Any = Any
) -> Any:
    if text is not None and source is not None:
        raise UsageError("give the input as an argument or with --input-file, not both.")
    given = _typed(text) if source is None else read_file(source, kind)
    if not attached:
        return given
    files = [_attachment(path) for path in attached]
    return Input(given, files=files) if isinstance(given, str) else Input(data=given, files=files)


def read_file(source: Path, kind: Any = Any) -> Json:
    """UTF-8 text with plain newlines, or the value of a `.json` file. `-` is standard input."""
    piped = str(source) == "-"
    name = "standard input" if piped else str(source)
    try:
        with nullcontext(sys.stdin.buffer) if piped else source.open("rb") as stream:
            content = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {name}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_INPUT_BYTES:
        raise UsageError(
            f"{name} is over the {MAX_INPUT_BYTES // 2**20} MB that an input may have. "
            "Attach it with --file, or run its rows one by one with --each."
        )
    text = _decoded(content, name).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise UsageError(f"{name} is empty. Put the input in it.")
    if source.suffix.lower() != ".json":
        return text
    return with_digits(parse_json(text, name), text, digits_schema(kind))


def read_context(pairs: Sequence[str]) -> dict[str, Json]:
    """Each is `KEY=TEXT`, or a JSON object for values of other types."""
    values: dict[str, Json] = {}
    for pair in map(_typed, pairs):
        key, equals, value = pair.partition("=")
        if pair.lstrip().startswith("{"):
            values.update(parse_json(pair, "--context"))
        elif key and equals:
            values[key] = value
        else:
            raise UsageError(f'--context "{pair}" must be KEY=VALUE, or a JSON object.')
    return values


def read_budget(usd: float | None, tokens: int | None) -> Budget | None:
    return (
        None if usd is None and tokens is None else checked_budget({"usd": usd, "tokens": tokens})
    )


def _typed(text: Any) -> Any:
    return text and _decoded(text.encode(errors="surrogateescape"), "an argument")


def _decoded(content: bytes, name: str) -> str:
    try:
        if (place := content.find(b"\0")) < 0:  # UTF-16 can pass for UTF-8, but for these
            return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        place = error.start
    line = content.count(b"\n", 0, place) + 1
    raise UsageError(
        f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8, or if it is an image "
        "or a PDF, attach it with --file."
    )


def _attachment(path: Path) -> File:
    """A relative path is kept, so that `EU/report.md` and `US/report.md` stay apart."""
    if not path.is_file():
        raise UsageError(f"--file {path} is not a file. Check the path.")
    outside = path.is_absolute() or ".." in path.parts
    try:
        return File.from_path(path, path.name if outside else path.as_posix())
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None
