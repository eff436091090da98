"""What a step returns is what the next one gets. Validators run once, on plain data."""

import dataclasses
import math
import typing
from datetime import date
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from stretto import (
    Agent,
    Context,
    File,
    Input,
    Result,
    Stage,
    UsageError,
    cascade,
    compose,
    failover,
    flow,
    graph,
    loop,
    pipeline,
    race,
    saved,
    step,
)
from stretto.activities.mcp.arguments import fitted
from stretto.testing import Use

ran = []


def hundredfold(number):
    ran.append(number)
    return number * 100


Cents = Annotated[int, AfterValidator(hundredfold)]


class ByField(BaseModel):
    cents: int = Field(le=10)

    @field_validator("cents")
    @classmethod
    def scale(cls, cents):
        return hundredfold(cents)


class Before(BaseModel):
    cents: int

    @model_validator(mode="before")
    @classmethod
    def scale(cls, data):
        return {"cents": hundredfold(data["cents"])}


class After(BaseModel):
    cents: int

    @model_validator(mode="after")
    def scale(self):
        self.cents = hundredfold(self.cents)
        return self


class Price(BaseModel):
    cents: Cents


@dataclasses.dataclass
class PostInit:
    cents: int

    def __post_init__(self):
        self.cents = hundredfold(self.cents)


KINDS = [ByField, Before, After, Price, PostInit]


def answering(kind):
    return Agent("a", model="openai:a", output=kind)


def handing_on(kind):
    def same(value):
        return value

    same.__annotations__ = {"value": kind, "return": kind}
    return step(same)


@pytest.fixture(autouse=True)
def three(models):
    ran.clear()
    models.on("a", {"cents": 3})


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_is_validated_once_however_far_it_goes(client, kind):
    same = handing_on(kind)
    result = await client.run(compose("c", answering(kind), same, same), "x")
    assert (type(result.output), result.output.cents, ran) == (kind, 300, [3])


@pytest.mark.parametrize("kind", KINDS)
async def test_plain_data_is_validated_once_and_an_instance_never(client, kind):
    same, made = handing_on(kind), kind(cents=3)
    assert (await client.run(same, made)).output == made
    assert ran == [3]
    assert (await client.run(same, {"cents": 3})).output == made
    assert (await client.run(pipeline("p").step(lambda _: {"cents": 3}).step(same))).output == made
    assert ran == [3, 3, 3]


async def test_a_dict_returned_for_a_declared_class_becomes_it_once(client):
    @step
    def quote(text: str) -> After:
        return {"cents": 3}

    result = await client.run(compose("c", quote, handing_on(After)), "x")
    assert (result.output.cents, result.text, ran) == (300, '{"cents":300}', [3])


async def test_a_validated_value_keeps_its_standing_in_every_shape(client):
    agent, same = answering(After), handing_on(After)

    @step
    def untyped(price):
        return {"first": price, "count": 1}

    @step
    def several(first: After, count: Cents) -> int:
        return first.cents + count

    @step
    def of_result(result: Result[After]) -> int:
        return result.output.cents

    @flow
    async def through(text: str) -> After:
        first = await agent.run(text)
        assert (await of_result.run({"output": first.output})).output == 300
        return (await same.run(await same.run(first.output))).output

    start = pipeline("p").step(agent)
    for shape, cents in [
        (through, 300),
        (start.parallel([same, same], accumulate=lambda each: each[1]).step(same), 300),
        (start.branch(lambda price: price.cents, {300: same}), 300),
        (start.step(same, prompt=lambda previous: previous.output), 300),
        (start.step(same, handoff="none"), 300),
        (start.step(loop(same, until=lambda price: price.cents == 300)), 300),
        (cascade("c", [Stage(agent, accept=lambda result: result.output.cents == 300)]), 300),
        (graph("g").node("a", agent).node("b", same).edge("a", "b"), 300),
    ]:
        ran.clear()
        assert ((await client.run(shape, "x")).output.cents, ran) == (cents, [3]), shape
    assert (await client.run(start.step(untyped).step(several), "x")).output == 400


@pytest.mark.parametrize("concurrency", [2, 60])
async def test_rows_are_validated_once_here_and_in_child_workflows(client, concurrency):
    same = handing_on(After)
    rows = [After(cents=n) if n % 2 else {"cents": n} for n in range(concurrency)]
    both = compose("c", same.map(concurrency=concurrency), same.map(on_error="collect"))
    ended = (await client.run(both.using(name="both"), Input("Go.", data=rows))).output
    assert [row.output.cents for row in ended] == [n * 100 for n in range(concurrency)]
    assert sorted(ran) == list(range(concurrency))


async def test_a_bare_annotated_value_is_validated_once(client, models):
    same = handing_on(Cents)

    @step
    def parse(text: str) -> Cents:
        return int(text)

    @flow
    async def total(text: str) -> Cents:
        first = (await parse.run(text)).output
        return first + (await same.run(first)).output + (await same.run(1)).output

    models.on("b", {"value": [3]})
    listing = Agent("b", model="openai:b", output=list[Cents])
    assert (await client.run(compose("c", parse, same, same), "3")).output == 300
    assert (await client.run(compose("c", listing, same.map()), "3")).output == [300]
    assert (await client.run(total, "3")).output == 700
    assert ran == [3, 3, 3, 1]


async def test_a_models_arguments_are_validated_once(client, models):
    @step
    def pay(price: After, tip: Cents = 0) -> int:
        return price.cents + tip

    models.on("b", Use("pay", {"price": {"cents": 3}, "tip": 1}), "Paid.")
    (call,) = (await client.run(Agent("b", model="openai:b", tools=[pay]), "x")).tool_calls
    assert (call.result, ran) == ("400", [3, 1])


async def test_a_resumed_answer_is_not_validated_again(client, models, failure, id):
    down = [True]

    @step
    def last(price: After) -> After:
        if down.pop():
            down.append(False)
            raise ValueError("down")
        return price

    shape = compose("c", answering(After), last)
    await failure(client.run(shape, "x", id=id))
    assert (await client.resume(id, shape)).output.cents == 300
    assert (len(models.requests), ran) == (1, [3])


async def test_another_class_validates_what_is_new_to_it(client):
    made = PostInit(cents=3)
    assert (await client.run(handing_on(After), made)).output.cents == 30_000


class Joined(BaseModel):
    tags: list[str]
    cents: Cents

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, text):
        return text.split(",")

    @field_serializer("tags")
    def join(self, tags):
        return ",".join(tags)


@dataclasses.dataclass
class Derived:
    side: int

    def __post_init__(self):
        self.area = self.side**2


@dataclasses.dataclass
class Unsafe(PostInit):
    def __post_init__(self):
        super().__post_init__()
        self.label = str(self.cents)


async def test_what_only_a_validator_can_make_is_made_again_or_refused(client, failure):
    sent = Joined(tags="a,b", cents=3)
    assert (await client.run(handing_on(Joined), sent)).output == sent
    assert (await client.run(handing_on(Derived), Derived(3))).output.area == 9
    failed = await failure(client.run(handing_on(Unsafe), Unsafe(3)))
    assert "attributes that are not fields" in failed.error.message


class Approve(BaseModel):
    id: int


class Reject(BaseModel):
    id: int


class Decision(BaseModel):
    action: Approve | Reject
    due: date | str = ""
    later: dict[str, list[Approve | Reject]] = {}


async def test_a_union_keeps_its_member_or_refuses_to_guess(client, models, failure):
    same = handing_on(Decision)
    for due in (date(2026, 1, 3), "2026-01-03"):
        sent = Decision(action=Reject(id=1), due=due, later={"a": [Reject(id=2), Approve(id=2)]})
        assert (await client.run(compose("c", same, same), sent)).output == sent
    models.on("b", {"action": {"id": 1}})
    for run in (
        client.run(same, {"action": {"id": 1}}),
        client.run(Agent("b", model="openai:b", output=Decision), "x"),
    ):
        assert "could be a Approve or a Reject" in (await failure(run)).error.message


class Animal(BaseModel):
    name: str


class Dog(Animal):
    breed: str


async def test_a_subclass_arrives_whole_or_is_refused(client, failure):
    rex = Dog(name="Rex", breed="pug")
    assert (await client.run(handing_on(Animal), rex)).output == rex

    class Home(BaseModel):
        pet: Animal

    failed = await failure(client.run(step(lambda _: Home(pet=rex)), "x"))
    assert (failed.error.kind, 'lose "breed"' in failed.error.message) == ("invalid_output", True)


async def test_a_float_that_is_not_finite_stays_one_and_text_stays_text(client):
    class Stats(BaseModel):
        all: dict

    make = step(lambda _: [{"mean": math.nan, "text": "NaN"}, Stats(all={"top": -math.inf})])
    shown = "[{'mean': nan, 'text': 'NaN'}, {'all': {'top': -inf}}]"
    assert (await client.run(compose("c", make, step(lambda got: repr(got))))).output == shown
    assert repr((await client.run(make)).output) == shown
    each = compose("c", make, step(lambda got: got).map())
    assert repr((await client.run(each)).output) == shown


async def test_numpys_numbers_travel_as_plain_ones(client, failure):
    import numpy as np

    made = [np.int64(3), np.bool_(True), {"a": np.float32(0.5)}, np.array([[1, np.nan]])]
    shape = compose("c", step(lambda _: made), step(lambda got: repr(got)))
    assert (await client.run(shape)).output == "[3, True, {'a': 0.5}, [[1.0, nan]]]"
    failed = await failure(client.run(step(lambda _: [np.datetime64(1, "ns")])))
    assert "numpy.datetime64" in failed.error.message


async def test_half_a_character_is_replaced_wherever_it_stands(client, failure):
    echo = step(lambda got: got)
    assert (await client.run(echo, "a \ud83d b")).output == "a \ufffd b"
    assert (await client.run(handing_on(str), Input("\ud83d", data=1))).output == "\ufffd\n\n1"
    made = step(lambda _: {"caf\udce9": ["\udce9", Animal.model_construct(name="\udce9")]})
    assert (await client.run(made)).output == {"caf\ufffd": ["\ufffd", {"name": "\ufffd"}]}

    def fail(_):
        raise ValueError("no caf\udce9")

    assert "no caf\ufffd" in (await failure(client.run(step(fail)))).error.message


class Line(typing.TypedDict):
    cents: Cents
    note: typing.NotRequired[str]


@dataclasses.dataclass
class Bill:
    lines: list[Line]


async def test_the_standard_typed_dict_works_wherever_a_type_goes(client, models):
    same = handing_on(Line)
    judged = cascade("c", [Stage(answering(Line), accept=lambda result: result.output["cents"])])
    assert (await client.run(compose("c", judged, same, same), "x")).output == {"cents": 300}
    (row,) = (await client.run(same.map(on_error="collect"), [{"cents": 3}])).output
    assert row.output == {"cents": 300}
    bill = await client.run(handing_on(Bill), {"lines": [{"cents": 3}]})
    assert bill.output == Bill([{"cents": 300}])
    models.on("b", Use("same", {"value": {"cents": 3}}), ".")
    (call,) = (await client.run(Agent("b", model="openai:b", tools=[same]), "x")).tool_calls
    assert call.result == '{"cents":300}'


async def test_a_field_as_a_default_works_as_in_a_model(client, models, failure):
    @step
    def search(
        q: str = Field(min_length=2),
        limit: int = Field(default=5, ge=1, description="How many"),
        tags: Annotated[list[str], Field(default_factory=list)] = Field(max_length=2),  # noqa: B008
    ) -> str:
        return f"{q} {limit} {tags}"

    assert (await client.run(search, "ab")).output == "ab 5 []"
    assert "at least 2" in (await failure(client.run(search, "7"))).error.message
    models.on("b", Use("search", {"q": "ab"}), Use("search", {"q": "ab", "limit": 0}), ".")
    fine, refused = (await client.run(Agent("b", model="openai:b", tools=[search]), "x")).tool_calls
    assert (fine.result, refused.is_error) == ("ab 5 []", True)
    schema = search.as_tool().plan.parameters
    limit = {"default": 5, "description": "How many", "minimum": 1, "type": "integer"}
    assert (schema["properties"]["limit"], schema["required"]) == (limit, ["q"])


async def test_json_text_is_read_where_a_parameter_cannot_be_text(client, models):
    @step
    def tag(tags: list[str], note: str, pets: list[Animal] | None = None) -> str:
        return repr([tags, note, pets])

    given = {"tags": '["a","b"]', "note": '["a"]', "pets": ['{"name": "Rex"}']}
    models.on("b", Use("tag", given), ".")
    (call,) = (await client.run(Agent("b", model="openai:b", tools=[tag]), "x")).tool_calls
    assert call.result == repr([["a", "b"], '["a"]', [Animal(name="Rex")]])


class Person(BaseModel):
    first_name: str = Field(alias="given")


class Team(BaseModel):
    people: list[Person]


async def test_a_field_goes_by_its_name_and_by_its_alias(client):
    ada, echo = Person(given="Ada"), step(lambda got: got)
    both = "{previous.people[0].first_name} {upstream.people[-1].given}"
    shape = pipeline("p").step(lambda _: Team(people=[ada])).step(echo, prompt=both)
    assert (await client.run(shape)).output == "Ada Ada"
    chosen = pipeline("p").branch("first_name", {"Ada": step(lambda _: "found")})
    assert (await client.run(chosen, ada)).output == "found"
    (row,) = (await client.run(echo.map(key="first_name", on_error="collect"), [ada])).output
    assert row.key == "Ada"


async def test_a_row_reaches_its_step_as_it_would_outside_a_map(client, models):
    models.on("b", lambda request: request.prompt)
    agent = Agent("b", model="openai:b")
    one, two = File.from_text("r.txt", "one"), File.from_text("r.txt", "two")
    rows = [Input("Sum up", files=[one]), two, Input("Of", data={"a": two}), Input("Plain")]
    alone = [(await client.run(agent, row)).output for row in rows]
    assert alone[1] == '<file path="r.txt">\ntwo\n</file>'
    assert (await client.run(agent.map(), rows)).output == alone


async def test_different_keys_get_different_folders(client):
    make = step(lambda row: File.from_text("r.txt", row["k"]))
    keys = ["2024/01", "2024-01", "2024:01", "a/b", ".", "x\ny"]
    files = (await client.run(make.map(key="k"), [{"k": key} for key in keys])).files
    assert len({file.path for file in files}) == len(keys)
    assert [files[1].path, files[3].path] == ["2024-01/r.txt", "a-b/r.txt"]


class Contact(BaseModel):
    name: str = ""


class Tree(BaseModel):
    name: str = ""
    children: list["Tree"] = []  # noqa: UP037 (as most people write it)


class Boxed(BaseModel):
    value: int = 0


@pytest.mark.parametrize(
    ("kind", "answers", "output"),
    [
        (Contact | None, [{"value": {"name": "Ada"}}], Contact(name="Ada")),
        (Contact | None, [{"value": {"name": 1}}, {"name": "Ada"}], Contact(name="Ada")),
        (Contact | None, [{"value": None}], None),
        (Tree, [{"value": {"name": "Ada"}}], Tree(name="Ada")),
        (Boxed | None, [{"value": {"value": 3}}], Boxed(value=3)),
        (Boxed | None, [{"value": 3}], Boxed(value=3)),
        (dict | None, [{"value": {"a": 1}}], {"value": {"a": 1}}),
    ],
)
async def test_the_wrapper_that_was_asked_for_is_taken_off_first(
    client, models, kind, answers, output
):
    models.on("b", *answers)
    assert (await client.run(Agent("b", model="openai:b", output=kind), "x")).output == output


@pytest.mark.parametrize("contest", [race, failover, cascade])
async def test_a_models_blank_text_wins_no_contest(client, models, failure, contest):
    models.on("blank", " \n").on("good", "Paris").on("empty", {"value": []})
    blank, good = (Agent(name, model=f"openai:{name}") for name in ("blank", "good"))
    options = {"stagger": 60} if contest is race else {}
    for first in (blank, compose("c", blank)):
        result = await client.run(contest("c", [first, good], **options), "x")
        assert (result.output, result.attempts[0].outcome) == ("Paris", "rejected")
    assert (await failure(client.run(contest("c", [blank]), "x"))).error.kind == "exhausted"
    empty = Agent("empty", model="openai:empty", output=list[str])
    for first, output in [(empty, []), (step(lambda _: ""), "")]:
        assert (await client.run(contest("c", [first, good], **options), "x")).output == output


def test_an_mcp_tool_gets_json_text_as_json_where_it_takes_no_text():
    schema = {"properties": {"tags": {"type": "array"}, "note": {"type": "string"}}}
    assert fitted({"tags": '["a"]', "note": "[]"}, schema) == ({"tags": ["a"], "note": "[]"}, [])


async def test_other_workflows_and_workers_validate_once(client, models, standing_worker, id):
    same = handing_on(After)
    twice = compose("twice", same, same)
    models.on("b", Use("twice", {"input": '{"cents": 3}'}), ".")
    boss = Agent("b", model="openai:b", tools=[twice.as_tool(approval=False)])
    assert "300}" in (await client.run(boss, "x")).tool_calls[0].result
    async with standing_worker([twice]) as queue:
        far = compose("c", answering(After), saved("twice", task_queue=queue, output=After))
        assert (await client.run(far, "x")).output.cents == 300
        given = {"cents": 3, "note": "\ud83d"}
        plain = await client.temporal.execute_workflow("twice", given, id=id, task_queue=queue)
        assert plain["output"] == {"cents": 300}
    assert ran == [3, 3, 3]


async def test_an_edit_that_changes_only_the_class_is_noticed(client, id):
    @step
    def named(action: Approve | Reject) -> str:
        return type(action).__name__

    for kind in (Approve, Reject):
        shape = compose("c", step(lambda _, kind=kind: kind(id=1), read_only=True), named)
        assert (await client.run(shape, "x", id=id)).output == kind.__name__


async def test_half_a_character_in_a_definition_or_a_context_is_replaced(client, models):
    @step
    def user(text: str, ctx: Context) -> str:
        return ctx.values["user"]

    models.on("b", lambda request: f"{request.instructions} {request.prompt}")
    agent = Agent("b", model="openai:b", instructions="\udce9")
    shape = pipeline("p").step(user).step(agent, prompt="{previous}\udce9")
    assert (await client.run(shape, "x", context={"user": "\ud83d"})).text == "\ufffd \ufffd\ufffd"
    assert File.from_text("a.txt", "\udce9").read_text() == "\ufffd"


@pytest.mark.parametrize("kind", KINDS)
async def test_the_plain_input_of_a_pipeline_or_graph_is_validated_once(client, kind):
    same = handing_on(kind)
    inner = compose("c", same, same)
    for shape in (inner, compose("d", inner, same), graph("g", kind).node("a", same)):
        ran.clear()
        assert ((await client.run(shape, {"cents": 3})).output.cents, ran) == (300, [3])


async def test_bad_input_is_refused_before_a_model_is_asked(client, models, failure):
    with pytest.raises(UsageError, match="not a valid ByField"):
        await client.run(pipeline("p", ByField).step(answering(After)), {"cents": 11})
    shape = compose("c", handing_on(ByField), answering(After))
    assert (await failure(client.run(shape, {"cents": 11}))).error.kind == "invalid_input"
    assert not models.requests


class Basket(BaseModel):
    first: After
    more: list[After | None] = []
    total: int = 0

    @model_validator(mode="after")
    def add_up(self):
        self.total = sum(each.cents for each in [self.first, *self.more])
        return self


async def test_an_instance_in_a_dict_is_spared_by_the_class_around_it(client):
    given = {"first": After(cents=1), "more": [After(cents=2)]}
    assert ((await client.run(handing_on(Basket), given)).output.total, ran) == (300, [1, 2])
    given["more"] = [{"cents": 4}]
    assert ((await client.run(handing_on(Basket), given)).output.total, ran) == (500, [1, 2, 4])


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


async def test_the_fields_that_were_left_out_stay_unset(client, models):
    @step
    def changes(patches: list[Patch]) -> list[dict]:
        return [patch.model_dump(exclude_unset=True) for patch in patches]

    shape = compose("c", handing_on(list[Patch]), changes)
    given = [{"name": None}, {"email": "a@example.com"}, {}]
    assert (await client.run(shape, [Patch(**each) for each in given])).output == given
    assert (await client.run(shape, given)).output == given
    models.on("a", {"name": "Ann"})
    assert (await client.run(answering(Patch), "x")).output.model_fields_set == {"name"}


Scaled = Annotated[float, AfterValidator(lambda n: n * 2 + 2)]


@pytest.mark.parametrize(
    ("second", "expected"),
    [(lambda n: n * 2 + 4, 24), (lambda n: n * 2 - 2, 18), (lambda n: n * 2 + 2.5, 22.5)],
)
async def test_one_lambda_does_not_pass_for_another(client, second, expected):
    for kind, output in [(Scaled, 10), (Annotated[float, AfterValidator(second)], expected)]:
        other = step(handing_on(kind).__wrapped__, name="other")
        assert (await client.run(compose("c", handing_on(Scaled), other), 4)).output == output
