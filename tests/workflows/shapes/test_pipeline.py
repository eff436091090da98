import json

import pytest
from pydantic import BaseModel

from stretto import Agent, File, Input, UsageError, compose, pipeline, step
from stretto.testing import Fail, Gate, Say, Stall, Use


class Post(BaseModel):
    title: str
    body: str


class Review(BaseModel):
    score: int
    feedback: str


class Ticket(BaseModel):
    category: str


def agent(name, **options):
    return Agent(name, model=f"openai:{name}", **options)


async def test_parallel_reviews_are_accumulated_with_their_types(client, models):
    both_asked = Gate()
    models.on("tone", Say({"score": 2, "feedback": "dry"}, until=both_asked))
    models.on("tech", Say({"score": 4, "feedback": "sound"}, until=both_asked))
    review = pipeline("review", input=Post).parallel(
        [agent("tone", output=Review), agent("tech", output=Review)],
        accumulate=lambda reviews: sum(r.score for r in reviews) / len(reviews),
    )
    handle = await client.start(review, Post(title="T", body="B"))
    await models.wait_for(lambda: len(models.requests) == 2)
    both_asked.open()
    result = await handle.result()

    assert result.output == 3
    assert [json.loads(call.prompt) for call in models.requests] == [
        {"title": "T", "body": "B"}
    ] * 2
    assert [(s.type, s.name, s.resumed) for s in result.stages] == [("parallel", None, False)]
    assert result.stages[0].duration_ms > 0
    assert (result.usage.input_tokens, result.usage.output_tokens) == (20, 10)
    assert result.usage.cost_usd is None


async def test_an_accumulating_agent_gets_the_outputs_as_an_array(client, models):
    models.on("a", "one").on("b", "two").on("join", "both")
    joined = pipeline("p").parallel([agent("a"), agent("b")], accumulate=agent("join"))
    assert (await client.run(joined, "x")).text == "both"
    assert json.loads(models.calls("join")[0].prompt) == ["one", "two"]


async def test_a_failing_branch_stops_its_siblings(client, models, failure):
    def once_both_are_asked(request):
        return Fail(400, delay=0.05)

    models.on("slow", Stall()).on("bad", once_both_are_asked)
    result = await failure(client.run(pipeline("p").parallel([agent("slow"), agent("bad")]), "x"))
    assert (result.error.step, result.error.kind) == ("p/bad", "bad_request")
    await models.wait_for(lambda: all(call.disconnected for call in models.calls("slow")))


@pytest.mark.parametrize("select", ["category", lambda ticket: ticket.category])
async def test_branch_runs_the_selected_case_or_the_default(client, models, select):
    models.on("classify", {"category": "billing"}, {"category": "other"})
    models.on("billing", "refund").on("general", "hello")
    routed = (
        pipeline("route")
        .step(agent("classify", output=Ticket))
        .branch(select, {"billing": agent("billing")}, agent("general"), name="route")
    )
    first, second = await client.run(routed, "a"), await client.run(routed, "b")
    assert (first.output, second.output) == ("refund", "hello")
    assert [(s.type, s.name, s.selected_case) for s in first.stages] == [
        ("serial", "classify", None),
        ("branch", "route", "billing"),
    ]


async def test_branch_without_a_matching_case_suggests_one(client, failure):
    routed = pipeline("p").branch(lambda text: text, {"billing": str.upper})
    error = (await failure(client.run(routed, "biling"))).error
    assert error.kind == "no_case"
    assert 'Did you mean "billing"?' in error.message


async def test_inserted_text_is_never_read_as_a_template(client, models):
    models.on("a", "says {previous} and {initial}").on("b", "done")
    chain = pipeline("p").step(agent("a")).step(agent("b"), prompt="{initial}|{previous}|{step}")
    await client.run(chain, "about {previous}")
    assert models.calls("b")[0].prompt == "about {previous}|says {previous} and {initial}|1"


async def test_a_prompt_function_sees_the_whole_chain(client, models):
    models.on("research", {"score": 7, "feedback": "ok"}).on("writer", "brief")

    def prompt(context):
        ids = [result.id for result in context.results]
        text = f"{context.initial.title}: {context.previous.output.score}"
        return Input(text, data={"stage": context.step, "runs": len(set(ids))})

    chain = (
        pipeline("p", input=Post)
        .step(agent("research", output=Review))
        .step(agent("writer"), prompt=prompt)
        .step(agent("writer"), prompt=lambda previous, step: f"{previous.text} at {step}")
    )
    await client.run(chain, Post(title="T", body="B"))
    assert [call.prompt for call in models.calls("writer")] == [
        'T: 7\n\n{"stage":1,"runs":1}',
        "brief at 2",
    ]


async def test_compose_hands_text_and_files_to_the_next_agent(client, models):
    models.on(
        "researcher", Use("write_file", {"path": "notes.md", "content": "evidence"}), "see notes"
    )
    models.on("writer", Use("write_file", {"path": "brief.md", "content": "the brief"}), "done")
    chain = compose(
        "brief", agent("researcher", outputs=["notes.md"]), agent("writer", outputs=["brief.md"])
    )
    result = await client.run(chain, "Research invoice automation.")
    assert len(result.stages) == 2
    assert [(f.path, f.read_text()) for f in result.files] == [("brief.md", "the brief")]
    prompt = models.calls("writer")[0].prompt
    assert "see notes" in prompt and "evidence" in prompt


@pytest.mark.parametrize(
    ("handoff", "files"),
    [("artifacts", [["a.md", "p/make", "A"]]), ("files", [["a.md", None, "A"]]), ("none", [])],
)
async def test_every_handoff_passes_structured_output_as_upstream(client, handoff, files):
    @step
    def make(_):
        return Input(data={"n": 1}, files=[File.from_text("a.md", "A")])

    @step
    def look(given: Input):
        return [given.upstream, [[f.path, f.source, f.read_text()] for f in given.files.values()]]

    result = await client.run(pipeline("p").step(make).step(look, handoff=handoff), "x")
    assert result.output == [{"n": 1}, files]


async def test_files_of_parallel_steps_fan_in_under_distinct_paths(client):
    def region(name):
        return step(name=name)(lambda _: Input("ok", files=[File.from_text("report.md", name)]))

    @step
    def read(given: Input):
        return {path: file.read_text() for path, file in given.files.items()}

    result = await client.run(pipeline("p").parallel([region("EU"), region("US")], accumulate=read))
    assert result.output == {"EU/report.md": "EU", "US/report.md": "US"}


async def test_a_missing_output_is_an_error(client, models, failure):
    models.on("writer", "I would rather not")
    error = (await failure(client.run(agent("writer", outputs=["brief.md"], repairs=1), "x"))).error
    assert (error.kind, len(models.requests)) == ("missing_output", 2)
    assert "brief.md" in error.message


async def test_an_input_of_the_wrong_type_is_refused_before_anything_runs(client):
    with pytest.raises(UsageError, match="not a valid Post: body: Field required"):
        await client.run(pipeline("p", input=Post).step(agent("a")), {"title": "T"})
