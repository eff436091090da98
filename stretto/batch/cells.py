"""Numbers and dates as people write them. What a cell leaves open, its column decides."""

import contextlib
import re
from datetime import date, datetime
from decimal import Decimal
from itertools import takewhile
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, ValidationError

from stretto.core.code.hints import VALIDATORS, is_union, reach, unwrapped
from stretto.core.code.plain_data import validated
from stretto.core.data.errors import StepError, problems
from stretto.core.data.plain import Json, as_text

_NUMBERS = {
    decimal: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}(?P<gap>[{group} '\u2019\xa0\u202f])(\d{{2,3}}(?P=gap))*\d{{3}}|\d*)"
        rf"(\{decimal}\d*)?([eE][-+]?\d{{1,3}})?"
    )
    for decimal, group in (".,", ",.")
}
_DAYS = {
    "day first": ["%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"],
    "month first": ["%m/%d/%Y", "%m-%d-%Y"],
    "": ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y"]
    + [form.replace("M", month) for form in ("%d M %Y", "M %d %Y") for month in ("%b", "%B")],
}
_TIME = re.compile(r"[ T,]+(\d{1,2})(:\d\d(?::\d\d(?:\.\d+)?)?) ?([AP]M)?$", re.IGNORECASE)
BY_VALUE = (int, float, Decimal, date, datetime)


class Exact(str):
    """A cell that its file stored as a number or a date, so that it has only one reading."""


class Column:
    """The cells of one typed field: `see` them all, then `read` each."""

    def __init__(self, hint: Any) -> None:
        self._hint, self.kind = hint, plain_type(hint)
        self._ways: set[str] = set()

    @staticmethod
    def of(hint: Any) -> Column | None:
        """None where a validator may have its own way of reading a cell."""
        bare, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
        if hint is Any or reach(bare).code:
            return None
        if any(isinstance(n, VALIDATORS) and not isinstance(n, AfterValidator) for n in notes):
            return None
        limits = list(takewhile(lambda note: not isinstance(note, VALIDATORS), notes))
        return Column(Annotated[bare, *limits] if limits else bare)

    def see(self, cell: Json) -> None:
        if len(readings := self._readings(cell)) == 1:
            self._ways.update(readings.keys() - {""})

    def read(self, cell: Json, *, decimal_point: bool) -> Json:
        """Raises `ValueError`. With `decimal_point`, 1.234 is a fraction by default."""
        if self._hint is str and isinstance(cell, str):
            return cell
        readings = self._readings(cell)
        if len(set(readings.values())) > 1:
            by_default = decimal_point and "." in cell and "." in readings and self.kind is not int
            ways = self._ways or ({"."} if by_default else set())
            if len(ways) != 1:
                either = " or ".join(readings.values())
                raise ValueError(f'"{cell}" could be {either}. Write it as one of these')
            readings = {way: readings[way] for way in ways}
        try:
            validated(read := next(iter(readings.values()), cell), self._hint)
        except (ValidationError, StepError) as error:
            why = problems(error)[0] if isinstance(error, ValidationError) else str(error)
            shown = as_text(cell)[:80]
            raise ValueError(f'"{shown}" can\'t be read. {why.removeprefix("value: ")}') from None
        if self.kind in (date, datetime) and re.fullmatch(r"\d{1,8}(\.\d+)?", str(read)):
            raise ValueError(f'"{cell}" is a number, not a date. Write it as 2026-01-31')
        if self.kind is float and str(read).lower().lstrip("+-") == "nan":
            raise ValueError(f'"{cell}" is no number. Write one, or leave the cell empty')
        return read

    def _readings(self, cell: Json) -> dict[str, str]:
        if type(cell) is not str or len(cell) > 60:
            return {}
        if self.kind in (date, datetime):
            return _dates(cell)
        return _numbers(cell, self.kind is int) if self.kind in (int, float, Decimal) else {}


def plain_type(hint: Any) -> Any:
    hint = unwrapped(hint)
    inner = [each for each in get_args(hint) if each is not type(None)]
    alone = get_origin(hint) is Annotated or (is_union(hint) and len(inner) == 1)
    return plain_type(inner[0]) if alone else hint


def _numbers(cell: str, whole: bool) -> dict[str, str]:
    """By the decimal mark that each reading takes. A plain number stays as it is written."""
    readings, cell = {}, cell.replace("\u2212", "-")
    for decimal, pattern in _NUMBERS.items():
        if (found := pattern.fullmatch(cell)) and any(
            map(str.isdigit, found[1] + (found[4] or ""))
        ):
            plain = cell.replace(found["gap"] or "", "").replace(decimal, ".")
            if not whole or Decimal(plain) == Decimal(plain).to_integral_value():
                readings[decimal] = plain
    return readings


def _dates(cell: str) -> dict[str, str]:
    if re.match(r"\d{4}-\d\d-\d\d(?!.*M$)", cell):
        return {}
    readings, time = {}, ""
    if found := _TIME.search(cell):
        hour = int(found[1]) % 12 + 12 * (found[3][0] in "Pp") if found[3] else int(found[1])
        cell, time = cell[: found.start()], f"T{hour:02}{found[2]}"
    cell = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,|\.(?= )", "", cell)
    for way, forms in _DAYS.items():
        for form in forms + ["%Y%m%d"] * (len(cell) == 8 and not way):
            with contextlib.suppress(ValueError):
                readings[way] = f"{datetime.strptime(cell, form):%F}{time}"
    return readings
