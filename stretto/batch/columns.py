"""Fits a table's columns to what a step takes."""

import re
from typing import Any

from pydantic import PydanticUserError

from stretto.core.code.typed import adapter
from stretto.core.data.plain import Json
from stretto.core.data.values import Input


def bare(name: str) -> str:
    """What is left of a column's name when case and the marks between words don't count."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Columns:
    """A column takes the name of the input type's field that it matches, or else lower case."""

    def __init__(self, input_type: Any = Any) -> None:
        try:
            schema = {} if input_type is Input else adapter(input_type).json_schema()
        except PydanticUserError:
            schema = {}
        self._fields: dict[str, Json] = schema.get("properties", {})
        self._required = schema.get("required", [])
        self._closed = schema.get("additionalProperties") is False

    def name(self, heading: str) -> str:
        matches = (field for field in self._fields if bare(field) == bare(heading))
        return next(matches, " ".join(heading.lower().split()))

    def fit(self, cells: dict[str, str]) -> dict[str, Json]:
        """An empty cell leaves a field its default, or None where that is allowed."""
        row: dict[str, Json] = {}
        for name, cell in cells.items():
            field = self._fields.get(name)
            if field is None:
                if not self._closed:
                    row[name] = cell
            elif cell:
                row[name] = cell
            elif name in self._required:
                row[name] = None if {"type": "null"} in field.get("anyOf", ()) else cell
        return row
