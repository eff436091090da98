import pytest

from stretto import (
    Agent,
    Stage,
    cascade,
    connect,
    failover,
    graph,
    load_workflow,
    loop,
    parse_workflow,
    pipeline,
    race,
    saved,
)

a, b, c = (Agent(name, model=f"openai:{name}", instructions=f"Be {name}.") for name in "abc")
w = pipeline("w")

BLOG_REVIEW = """---
name: blog-review-pipeline
stages:
  - parallel:
      steps: [tone-reviewer, technical-reviewer, seo-reviewer]
      accumulate: review-synthesizer
  - step: final-editor
---

Three reviewers, then an editor.
"""


async def test_a_file_runs_over_a_registry_of_agents_and_plain_functions(client, models, tmp_path):
    (tmp_path / "blog-review.md").write_text(BLOG_REVIEW)
    registry = {
        "tone-reviewer": a,
        "technical-reviewer": str.upper,
        "seo-reviewer": lambda post: len(post),
        "review-synthesizer": lambda reviews: " ".join(map(str, reviews)),
        "final-editor": b,
    }
    models.on("a", "warm").on("b", lambda request: f"<{request.prompt}>")
    review = load_workflow(tmp_path / "blog-review.md", registry)
    result = await client.run(review, "post")
    assert (review.name, result.text) == ("blog-review-pipeline", "<warm POST 4>")
    assert review.plan.description == "Three reviewers, then an editor."


SAME_AS_PYTHON = {
    "stages: [a, {step: b, prompt: '{initial}', handoff: none}]": w.step(a).step(
        b, prompt="{initial}", handoff="none"
    ),
    "stages: [{step: a, model: 'x:y', timeout: 5, retries: 0, budget: 0.5, approval: yes}]": w.step(
        a.using(model="x:y", timeout=5, retries=0, budget=0.5, approval=True)
    ),
    "stages: [{parallel: {steps: [a, b], accumulate: c, name: p}}]": w.parallel(
        [a, b], accumulate=c, name="p"
    ),
    "stages: [{parallel: [a, b], accumulate: c}]": w.parallel([a, b], accumulate=c),
    "stages: [{parallel: [a, b], timeout: 9}]": w.step(
        pipeline("w-parallel", timeout=9).parallel([a, b])
    ),
    "stages: [{branch: {select: kind, cases: {x: a}, default: b}}]": w.branch("kind", {"x": a}, b),
    "stages: [{branch: {select: c, cases: {x: a}}, retries: 1}]": w.branch(
        c, {"x": a.using(retries=1)}
    ),
    "stages: [{failover: [a, 'openai:x']}]": w.step(failover("w-failover", [a, "openai:x"])),
    "stages: [{race: [a, b], stagger: 2, accept: c, name: r}]": w.step(
        race("r", [a, b], stagger=2, accept=c)
    ),
    "stages: [{race: [a]}, b, {race: [b]}]": w.step(race("w-race", [a]))
    .step(b)
    .step(race("w-race-2", [b])),
    "cascade: [{step: a, accept: c, timeout: 1}, {race: [a, b], accept: c}]": cascade(
        "w", [Stage(a, c, timeout=1), Stage(race("w-race", [a, b]), c)]
    ),
    "stages: [{map: {step: a, key: id, concurrency: 7, on_error: collect}}]": w.step(
        a.map(key="id", concurrency=7, on_error="collect")
    ),
    "map: {step: a, prompt: 'Row: {previous}'}": pipeline("a")
    .step(a, prompt="Row: {previous}")
    .map(name="w"),
    "loop: {step: {stages: [a, b]}, until: c, max_iterations: 3}": loop(
        pipeline("w-stages").step(a).step(b), until=c, max_iterations=3, name="w"
    ),
    "stages: [{saved: far, task_queue: q}]": w.step(saved("far", task_queue="q")),
    "graph: {nodes: {x: a, y: {step: b, after: x, when: c, prompt: '{x}'}, z: c},"
    " edges: [{source: y, target: z}]}": graph("w")
    .node("x", a)
    .node("y", b, after="x", when=c, prompt="{x}")
    .node("z", c)
    .edge("y", "z"),
    "stages:\n- &slow {step: a, timeout: 9}\n- {<<: *slow, step: b}": w.step(
        a.using(timeout=9)
    ).step(b.using(timeout=9)),
    "step: a": w.step(a),
}


@pytest.mark.parametrize("text", SAME_AS_PYTHON)
def test_a_file_defines_what_the_builders_do(workflow, text):
    assert workflow(text).plan.model_dump() == SAME_AS_PYTHON[text].plan.model_dump()


async def test_nested_shapes_run_by_name(project, tmp_path, home, models):
    project(
        {
            "steps.py": """
                from stretto import step
                @step
                def long_enough(text: str) -> bool: return len(text) > 3
                @step
                def words(text: str) -> list[str]: return text.split()
            """,
            "workflows/w.md": """
                ---
                stages:
                  - branch:
                      select: a
                      cases:
                        no: c
                        yes:
                          cascade: [{step: a, accept: long_enough}, {race: [b]}]
                  - words
                  - map: {step: c, prompt: "Row {previous}"}
                ---
            """,
        }
    )
    models.on("a", "yes").on("b", "one two").on("c", lambda request: request.prompt)
    async with connect(home=home, project=tmp_path, settings=models.settings) as client:
        result = await client.run("w", "go")
    assert result.output == ["Row one", "Row two"]
    assert result.stages[0].selected_case == "yes"


def test_names_and_cases_stay_as_they_were_typed():
    text = "---\nname: 1.10\nbranch: {select: on, cases: {no: 007, 1.0: off, null: 007}}\n---"
    parsed = parse_workflow(text, {"007": a, "off": b})
    stage = parsed.plan.stages[0]
    assert (parsed.name, stage.select) == ("1.10", "on")
    assert stage.cases == {"no": a.plan, "1.0": b.plan, "null": a.plan}


REFUSED = {
    "stages:\n- a\n- step: bb": ':4: stage 2 names "bb", which is not a step. Did you mean "b"?',
    "stages:\n- race: [a, {failover: [cc]}]": 'stage 1, candidate 2, candidate 1 names "cc"',
    "stages:\n- step: a\n  promt: x": ':4: stage 1 has the unknown field "promt". Did you',
    "stages:\n- paralel: [a]": 'Did you mean "parallel"?',
    "steps: [a]": 'Did you mean "stages"?',
    "description: x": "has nothing to run. Give it `stages`",
    "stages: []": "has no `stages`",
    "stages:\n- race: []": "stage 1 has no `steps`",
    "stages:\n- [a, b]": "stage 1 is a list",
    "stages:\n  step: a": "`stages` must be a list",
    "stages:\n- step: a\n  race: [b]": "has both `step` and `race`",
    "stages:\n- step: a\n  step: b": ':4: "step" is given twice, here and on line 3',
    "race: {steps: [a], stagger: 1}\nstagger: 2": "both inside `race` and beside it",
    "stages:\n- step: a\n  accept: b": 'unknown field "accept"',
    "stages:\n- step: a\n  timeout: 30s": ":4: stage 1: `timeout` can't be '30s'",
    "stages:\n- step: a\n  budget: $2": "Give USD as a bare number",
    "stages:\n- step: a\n  prompt: {previous}": 'in quotes, as in prompt: "{previous}"',
    "stages:\n- step: a\n  prompt: {initial} and more": ":4: the front matter is not valid YAML",
    "stages:\n- step: a\n  prompt: Post: {initial}": 'in quotes, as in prompt: "{previous}"',
    "stages:\n- step: a\n  prompt: Fix bug #12": "starts a comment",
    "stages:\n- step: a\n  prompt: '{previos}'": 'Did you mean "previous"?',
    "stages:\n- race: [{step: a, prompt: '{initial}'}]": "sees only its own input",
    "stages:\n\t- a": "Indent with spaces, not tabs.",
    "stages: !!python/object/apply:os.getcwd []": "tags are not read",
    "stages: &self [*self]": "no complete &self",
    "stages:\n- a\n- branch: {select: bb, cases: {x: a}}": "neither a step nor a field",
    "stages:\n- loop: {step: a}": "has no `until`",
    "stages: [w]": "holds itself: w -> w",
    "graph: {x: a}": 'unknown field "x"',
    "graph: {nodes: {x: {step: a, after: y}}}": 'names "y", which is not a node',
    "graph: {nodes: {x: {step: a, after: y}, y: {step: a, after: x}}}": "has a cycle",
    "- a": "must be lines of `field: value`",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_fault_is_refused_with_its_file_and_cause(workflow, refusal, text):
    message = refusal(workflow, text)
    assert message.startswith("workflows/w.md")
    assert REFUSED[text] in message


def test_a_text_needs_a_name_and_closed_front_matter(refusal):
    assert "has no `name`" in refusal(parse_workflow, "---\nstages: [a]\n---", [a])
    assert "never closed" in refusal(parse_workflow, "---\nname: w\nstages: [a]\n", [a])
    assert "doesn't start with" in refusal(parse_workflow, "# W\n---\nname: w\n---", [a])


def test_a_cycle_between_workflows_shows_its_chain(workflow, refusal):
    other = {"workflows/v.md": "---\nrace: [w]\n---"}
    assert "v -> w -> v" in refusal(workflow, "stages: [v]", other)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("stages: " + "[" * 60 + "]" * 60, "nested over 50 deep"),
        ("stages: " + "[" * 100_000, "nest"),
        (f"stages: {['a'] * 501}", "over 500 stages"),
        ("description: " + "x" * 1_000_000, "over 1,000,000 bytes"),
        (
            "x0: &x0 [a]\n" + "".join(f"x{n + 1}: &x{n + 1} [*x{n}, *x{n}]\n" for n in range(40)),
            "over 20,000 values",
        ),
    ],
    ids=["nesting", "brackets", "width", "size", "aliases"],
)
def test_a_file_past_a_limit_is_refused(workflow, refusal, text, limit):
    assert limit in refusal(workflow, text)


@pytest.mark.parametrize(
    ("repeats", "levels", "limit"), [(4, 30, "the limits are 10,000"), (1, 400, "over 32 deep")]
)
def test_a_plan_that_grows_through_references_is_refused(project, refusal, repeats, levels, limit):
    files = {
        f"workflows/w{n}.md": f"---\nstages: {[f'w{n + 1}'] * repeats}\n---" for n in range(levels)
    }
    assert limit in refusal(project, files | {f"workflows/w{levels}.md": "---\nstep: a\n---"})


def test_deep_files_that_name_each_other_are_refused(project, refusal):
    files = {
        f"workflows/w{n}.md": f"---\nrace: [{'{race: [' * 20}w{n + 1}{']}' * 20}]\n---"
        for n in range(30)
    }
    assert "over 32 deep" in refusal(project, files | {"workflows/w30.md": "---\nstep: a\n---"})


async def test_a_plan_at_the_limit_of_nesting_runs(project, client, models):
    files = {
        f"workflows/w{n}.md": f"---\nbranch: {{select: k, cases: {{x: w{n + 1}}}}}\n---"
        for n in range(30)
    }
    deep = project(files | {"workflows/w30.md": "---\nstep: a\n---"}).steps["w0"]
    models.on("a", "bottom")
    assert (await client.run(deep, {"k": "x"})).text == "bottom"
