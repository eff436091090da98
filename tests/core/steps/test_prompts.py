import random

import pytest

from stretto import DefinitionError, Result, StepError
from stretto.core.data.values import Value
from stretto.core.steps.prompts import check_template, render

PIECES = ["{previous}", "{initial}", "{{step}}", "{", "}", "{0}", "\\1", "%s", "é", "\n", " ", "a"]


def fill(template, initial="start", *outputs):
    results = [Result.of(output) for output in outputs or ["before"]]
    check_template(template, "here")
    return render(template, Value.of(initial), results[-1], results, {})


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{initial.topic} {step}", "tea 2"),
        ("{previous} {upstream}", '{"tags":["x","y"]} {"tags":["x","y"]}'),
        ("{previous.tags[-1]} {results[0]} {results[0].text}", "y one one"),
        ("{results}", '["one",{"tags":["x","y"]}]'),
        ('{{previous}} {"a": {"b": 1}} {} {0}', '{previous} {"a": {"b": 1}} {} {0}'),
    ],
)
def test_a_template_reads_fields_and_leaves_other_braces(template, expected):
    assert fill(template, {"topic": "tea"}, "one", {"tags": ["x", "y"]}) == expected


def test_inserted_text_is_never_read_as_a_template():
    chance = random.Random(1)
    for _ in range(500):
        initial, previous = ("".join(chance.choices(PIECES, k=8)) for _ in range(2))
        meanings = {"{initial}": initial, "{previous}": previous, "{{step}}": "{step}"}
        parts = chance.choices([*meanings, '{"k": 1}', "\\1", "text"], k=6)
        expected = "".join(meanings.get(part, part) for part in parts)
        assert fill("".join(parts), initial, previous) == expected


def test_a_template_that_is_accepted_always_renders():
    chance, accepted = random.Random(2), 0
    for _ in range(2000):
        template = "".join(chance.choices(PIECES, k=chance.randrange(8)))
        try:
            text = fill(template, "<I>", "<P>")
        except DefinitionError as error:
            assert "to keep it as text" in str(error)
            continue
        accepted += 1
        assert text.count("é") == template.count("é")
        assert "{previous}" in template or "<P>" not in text
    assert accepted > 1500


def test_a_template_reaches_data_and_not_python_attributes():
    with pytest.raises(StepError, match='no "__class__"'):
        fill("{previous.__class__}")
    with pytest.raises(StepError, match='Did you mean "score"'):
        fill("{previous.scor}", "", {"score": 1})
