import re

from stretto import Agent, Stage, cascade, failover, flow, graph, loop, pipeline, pool, race, saved
from stretto.project.diagram import mermaid

a, b, c = map(Agent, "abc")


def arrows(step):
    """Each arrow as `source label> target`, by the first line of each node's text."""
    text = mermaid(step)
    names = dict(re.findall(r'(n\d+)[\[({]+"([^"<]*)', text))
    return {
        f"{names[source]} {label}> {names[target]}"
        for sources, label, targets in re.findall(r'(.*) -\.?->(?:\|"(.*)"\|)? (.*)', text)
        for source in re.findall(r"n\d+", sources)
        for target in re.findall(r"n\d+", targets)
    }


def test_a_pipeline_fans_out_joins_and_branches():
    step = pipeline("p").parallel([a, b], accumulate=c).branch("kind", {"x": a}, b)
    assert arrows(step) == {
        *("parallel > a", "parallel > b", "a > c", "b > c"),
        *("c > kind", "kind x> a", "kind otherwise> b"),
    }


def test_contests_show_how_they_move_on():
    assert arrows(failover("f", [a, b])) == {"a unavailable> b", "a > winner", "b > winner"}
    assert {"a > c", "c not accepted> b"} <= arrows(cascade("s", [Stage(a, c), b]))
    assert {"every 2 s > a", "every 2 s > b"} <= arrows(race("r", [a, b], stagger=2))


def test_graphs_loops_maps_and_pools_are_drawn():
    joined = graph("g").node("a", a).node("next", b, after="a", when=c)
    assert arrows(joined) == {"a when c> next (b)"}
    assert arrows(loop(a, until=b, max_iterations=3)) == {"a > b", "b no, up to 3 rounds> a"}
    assert arrows(saved("s", task_queue="q").map(concurrency=4)) == {"each row, 4 at once > s"}
    assert arrows(pool("p", [a], capacity=2)) == {"next in turn, 2 at once > a"}
    assert "empty" in mermaid(pipeline("p"))


def test_tools_and_the_steps_of_a_flow_are_drawn():
    @flow
    async def f(x):
        return await a.run(x)

    boss = Agent("boss", tools=[f.as_tool(mode="background"), "mcp:files"])
    assert arrows(boss) == {"boss tool, background> f", "f runs> a", "boss tool> mcp:files"}


def test_a_name_cannot_end_its_label():
    name = 'end"] --> x <b>`%%;#'
    text = mermaid(pipeline(name).branch(name, {f"{name}\n|": Agent(name)}))
    labels = re.findall(r'"([^"]*)"', text)
    assert len(labels) == 4 and len(text.splitlines()) == 6
    for label in labels:
        assert re.fullmatch(r"([\w -]|#\d+;)+", label)
        assert name in re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label)
