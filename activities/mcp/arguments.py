"""A model's arguments, checked against the schema that the server gave for its tool."""

from contextlib import suppress

from stretto.activities.models.structured import schema_problems
from stretto.activities.runtime.model_text import parse_json
from stretto.core.data.plain import Json, Schema


def fitted(arguments: dict[str, Json], schema: Schema) -> tuple[dict[str, Json], list[str]]:
    """The arguments as the server is to get them, and what is wrong with them. This blocks.

    A model may see the schema in a looser form, and write null for the fields that it leaves out.
    """
    with suppress(Exception):  # of a schema that can't be applied, the server is the judge
        if schema_problems(arguments, schema):
            needed = schema.get("required", ())
            given = {name: v for name, v in arguments.items() if v is not None or name in needed}
            for name, text in given.items():  # JSON as text, where the field can't be text
                own = {
                    **schema.get("properties", {}).get(name, {}),
                    "$defs": schema.get("$defs", {}),
                }
                if isinstance(text, str) and schema_problems(text, own):
                    with suppress(ValueError):
                        given[name] = parse_json(text)
            return given, schema_problems(given, schema)
    return arguments, []
