"""Fits a table's columns to what a step takes."""

import re
from typing import Any

from pydantic import PydanticUserError

from stretto.batch.cells import Column, plain_type
from stretto.core.code.hints import adapter, fields_of
from stretto.core.code.plain_data import digits_schema
from stretto.core.data.digits import under, with_digits
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.files import File
from stretto.core.data.limits import parse_json
from stretto.core.data.plain import Json
from stretto.core.data.values import Input


def bare(name: str) -> str:
    """What is left of a column's name when case and the marks between words don't count."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Columns:
    """A column takes the name of the input type's field that it matches, or else lower case."""

    def __init__(self, input_type: Any = Any, beside: dict[str, Any] | None = None) -> None:
        """`beside` has the types of columns that aren't input."""
        try:
            schema = {} if input_type in (Input, File) else adapter(input_type).json_schema()
        except PydanticUserError:
            schema = {}
        self.input_type = input_type
        rows = [digits_schema(input_type)]
        rows += [under(name, digits_schema(kind)) for name, kind in (beside or {}).items()]
        self._digits = rows + [{"items": row, "$defs": row.get("$defs", {})} for row in rows]
        self.decimal_point = True
        """False for a file from where 1.234 may be a thousand: one with semicolons."""
        self._fields: dict[str, Json] = schema.get("properties", {})
        self._required = schema.get("required", [])
        self._closed = schema.get("additionalProperties") is False
        self._names = {bare(name): name for name in reversed(self._fields)}
        self.typed: dict[str, Column] = {}
        self.needed: list[tuple[str, ...]] = []
        """The keys of each field that a row must have."""
        own = _read_by_validators(input_type)
        self._takes_null = schema.get("type", "null") == "null" or "*" in own
        coerces = getattr(input_type, "model_config", {}).get("coerce_numbers_to_str")
        for name, (hint, keys) in ((self._fields and fields_of(input_type)) or {}).items():
            if key := next((key for key in keys if key in self._fields), None):
                self._names.setdefault(bare(name), key)
                if key in self._required and "*" not in own:
                    self.needed.append((key, *keys))
                loose = coerces and plain_type(hint) is str
                if not (loose or own & {name, "*"}) and (column := Column.of(hint)):
                    self.typed[key] = column

    def name(self, heading: str) -> str:
        return self._names.get(bare(heading)) or " ".join(heading.lower().split())

    def fit(self, cells: dict[str, Json]) -> dict[str, Json]:
        """An empty cell leaves a field its default, or None where that is allowed."""
        row: dict[str, Json] = {}
        for name, cell in cells.items():
            field = self._fields.get(name)
            if field is None:
                if not self._closed:
                    row[name] = cell
            elif cell not in ("", None):
                row[name] = cell
            elif name in self._required:
                row[name] = None if {"type": "null"} in field.get("anyOf", ()) else cell
        return row

    def parse(self, text: str, place: str) -> Json:
        """JSON text with a row or a list of them. A `Decimal` keeps digits that a float loses."""
        return with_digits(parse_json(text, place), text, *self._digits)

    def read(self, row: Json, place: str) -> Json:
        """The row with its numbers and dates written plainly. Raises `UsageError`."""
        if row is None and not self._takes_null:
            raise UsageError(
                f"{place} is null, which the step doesn't take. Fill it in, or drop it."
            )
        if not isinstance(row, dict):
            return row
        for keys in self.needed:
            if row.keys().isdisjoint(keys):
                raise UsageError(
                    f'{place} has no "{keys[0]}", which the step needs.{suggest(keys[0], row)}'
                )
        for name, column in self.typed.items():
            if name in row:
                try:
                    row[name] = column.read(row[name], decimal_point=self.decimal_point)
                except ValueError as error:
                    raise UsageError(f'{place}, column "{name}": {error}.') from None
        return row


def _read_by_validators(kind: Any) -> set[str]:
    """The fields whose raw cells the class's own validators get. `*` stands for all."""
    marked = getattr(kind, "__pydantic_decorators__", None)
    found = [*marked.field_validators.values(), *marked.model_validators.values()] if marked else []
    early = [each.info for each in found if each.info.mode != "after"]
    return {field for info in early for field in getattr(info, "fields", "*")}
