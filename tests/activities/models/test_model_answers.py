"""Finding and checking the JSON in an answer: too many forms to give each a workflow."""

import json
import random

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter, field_validator

from stretto.activities.models import structured
from stretto.activities.models.strict_schema import strict_schema
from stretto.core.code import registry
from stretto.core.data.errors import StepError
from stretto.testing import Models

SCORE = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}
ANY_OBJECT = {"type": "object"}


def check_answer(*checking):
    output, problems = structured.check_answer(*checking)
    return output.data, problems


@pytest.mark.parametrize(
    "text",
    [
        '{"score": 7}',
        '\ufeff{"score": 7}',
        '```json\n{"score": 7}\n```',
        'Sure:\r\n```JSON\r\n{"score": 7}\r\n```\r\nAnything else?',
        '```json {"score": 7} ```',
        '```json\n{"score": 7}',
        'As [1] and {this} say, it is {"score": 7}. See [2] too.',
        'A draft: {"score": 1}. Final: {"score": 7}',
        '<think>Perhaps {"score": 1</think>{"score": 7}',
        'I ran:\n```python\nprint(7)\n```\nSo: {"score": 7}',
    ],
)
def test_json_is_found_however_it_is_wrapped(text):
    assert check_answer(text, SCORE) == ({"score": 7}, [])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I can't say.",
        "Use {} for an empty one, I think.",
        "I have nothing, not even {}",
        '{"outer": {"inner": 1}, "cut": "o',
        'Here: {"outer": {"inner": 1}, oops}',
        'Either {"a": 1} or {"a": 2}, as you like',
        '{"type": "object"}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a":' * 100 + "1" + "}" * 100,
    ],
)
def test_a_broken_or_unclear_answer_never_passes_even_a_lax_schema(text):
    output, problems = check_answer(text, ANY_OBJECT)
    assert output is None and problems


@pytest.mark.parametrize(
    ("text", "schema", "output"),
    [
        ("false", {"type": "boolean"}, False),
        ('{"value": false}', {"type": "boolean"}, False),
        ("Let me see.\nAnswer: 0", {"type": "integer"}, 0),
        ("```\n[]\n```", {"type": "array"}, []),
        ("billing", {"enum": ["billing", "other"]}, "billing"),
        ("1", {"enum": ["1", "2"]}, "1"),
    ],
)
def test_answers_need_not_be_objects(text, schema, output):
    assert check_answer(text, schema) == (output, [])


def test_problems_name_their_paths_and_stay_short():
    schema = {"type": "object", "properties": {"all": {"type": "array", "items": SCORE}}}
    _, problems = check_answer(json.dumps({"all": [{"score": "x" * 9999}] * 99}), schema)
    assert problems[1].startswith("all.1.score: ") and problems[1].endswith("'integer'")
    assert len(problems) == 20 and max(map(len, problems)) < 400


def test_the_python_type_checks_where_the_worker_has_it():
    class Even(BaseModel):
        number: int = Field(alias="Number")

        @field_validator("number")
        @classmethod
        def even(cls, number):
            assert number % 2 == 0, "odd"
            return number

    schema = Even.model_json_schema()
    registered = registry.register("type:even", "1", Even)
    assert check_answer('{"Number": 2}', schema, registered.name) == ({"Number": 2}, [])
    assert "odd" in check_answer('{"Number": 3}', schema, registered.name)[1][0]
    assert check_answer('{"Number": 3}', schema, "type:elsewhere@1") == ({"Number": 3}, [])


def test_a_remote_reference_is_refused():
    with Models() as server, pytest.raises(StepError, match=r"\$defs"):
        check_answer("1", {"$ref": f"{server.url}/schema.json"})


@pytest.mark.parametrize("piece", ["{", "[", '{"', "[1]", "```\n", '["\\', " ", "{ ", "9"])
def test_a_huge_hostile_answer_is_rejected(piece):
    assert check_answer("x" + piece * 100_000, SCORE)[1]


def test_any_object_survives_prose_around_it():
    chance = random.Random(7)

    def value(depth):
        text = "".join(chance.choices('{}[]"\\`\n:, é😀', k=chance.randrange(8)))
        if depth == 0:
            return chance.choice([text, 0, None, True, -1.5])
        inner = [value(depth - 1) for _ in range(chance.randrange(3))]
        return chance.choice([inner, {text: inner}])

    for _ in range(300):
        wanted = {"score": 1, "more": value(3)}
        written = json.dumps(wanted, indent=chance.choice([None, 2]))
        text = chance.choice(["Here: @", "@\nDone.", "See:\n```json\n@\n```\nOK?"])
        assert check_answer(text.replace("@", written), SCORE) == (wanted, [])


def test_a_strict_schema_closes_every_object_and_keeps_its_definitions():
    class Note(BaseModel):
        line: int = Field(ge=1)
        text: str | None = None

    strict = strict_schema(TypeAdapter(list[Note]).json_schema())
    jsonschema.validate({"value": [{"line": 1, "text": None}]}, strict)
    note = strict["$defs"]["Note"]
    assert note["required"] == ["line", "text"] and note["additionalProperties"] is False
    assert note["properties"]["line"] == {"type": "integer"}


@pytest.mark.parametrize("kind", [dict[str, int], tuple[int, str], list[object]])
def test_no_strict_schema_is_made_where_it_would_forbid_good_answers(kind):
    assert strict_schema(TypeAdapter(kind).json_schema()) is None
