from pydantic import BaseModel

from stretto import Agent, graph, loop, step


class Verdict(BaseModel):
    urgent: bool


async def test_a_node_can_name_an_earlier_one_in_its_prompt(client, models):
    models.on("drafter", "a draft").on("reviewer", "better")
    flow = (
        graph("DraftAndReview")
        .node("draft", Agent("Drafter", model="openai:drafter"))
        .node(
            "review",
            Agent("Reviewer", model="openai:reviewer"),
            after="draft",
            prompt="Mend {draft}",
        )
    )
    assert (await client.run(flow, "x")).output == "better"
    assert models.calls("reviewer")[0].prompt == "Mend a draft"


async def test_nodes_behind_a_false_edge_are_skipped_and_the_join_still_runs(client, history):
    @step
    def judge(text: str) -> Verdict:
        return Verdict(urgent="!" in text)

    routed = (
        graph("g")
        .node("judge", judge)
        .node("page", lambda _: "paged", after="judge", when=lambda v: v.urgent)
        .node("escalate", lambda _: "escalated", after="page")
        .node("file", lambda _: "filed", after="judge", when=lambda v: not v.urgent)
        .node("log", lambda outputs: outputs, after=["escalate", "file"])
    )
    calm, urgent = await client.run(routed, "hm"), await client.run(routed, "now!")
    assert (calm.output, urgent.output) == ({"file": "filed"}, {"escalate": "escalated"})
    assert [stage.name for stage in calm.stages if stage.skipped] == ["page", "escalate"]
    await history(calm.id)


async def test_resuming_from_a_node_redoes_it_and_those_after_it(client, models, id):
    models.on("*", "same")
    a, b, c, side = (Agent(name, model=f"openai:{name}") for name in ("a", "b", "c", "side"))
    chain = graph("g").node("a", a).node("b", b, after="a").node("c", c, after="b")
    chain = chain.node("side", side, after="a")
    assert (await client.run(chain, "x", id=id)).output == {"c": "same", "side": "same"}
    await client.resume(id, chain, from_stage="b")
    assert [len(models.calls(name)) for name in ("a", "b", "c", "side")] == [1, 2, 2, 1]


@step
def double(n: int) -> int:
    return n * 2


async def test_a_loop_feeds_its_step_until_the_condition_holds(client):
    result = await client.run(loop(double, until=lambda n: n > 20), 3)
    assert (result.output, len(result.stages)) == (24, 3)


async def test_a_loops_limit_is_an_error_that_carries_the_last_value(client, failure, id):
    def doubling(rounds):
        return loop(double, until=lambda n: n > 20, max_iterations=rounds)

    result = await failure(client.run(doubling(2), 1, id=id))
    assert (result.error.kind, result.output) == ("max_iterations", 4)
    resumed = await client.resume(id, doubling(9))
    assert (resumed.output, [s.resumed for s in resumed.stages]) == (32, [True] * 2 + [False] * 3)
