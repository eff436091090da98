# ruff: noqa: E501
import os
import sys

import pytest

from stretto import Agent, connect, load_project, load_settings, named

WRITER = """---
name: writer
model: openai:w
tools: [a, {step: b, mode: background, approval: true}, mcp:files]
output: {type: object, properties: {n: {type: integer, minimum: 1}, ok: {enum: [yes, no]}}}
outputs: [notes.md]
max_turns: 5
---
Write.

---
Café.
"""


def test_an_agent_file_defines_what_the_builder_does(project):
    steps = project({"agents/other-name.md": WRITER}).steps
    properties = {"n": {"type": "integer", "minimum": 1}, "ok": {"enum": ["yes", "no"]}}
    assert steps["writer"].plan == Agent(
        "writer",
        model="openai:w",
        instructions="Write.\n\n---\nCafé.",
        tools=[steps["a"], steps["b"].as_tool(mode="background", approval=True), "mcp:files"],
        output={"type": "object", "properties": properties},
        outputs=["notes.md"],
        max_turns=5,
    ).plan  # fmt: skip


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + WRITER,
        WRITER.replace("\n", "\r\n"),
        WRITER.replace("\n", "\r"),
        "\n\n" + WRITER.replace("---\n", "--- \n", 2),
        WRITER.replace("[notes.md]", "notes.md").replace("mcp:files", "mcp: files"),
        WRITER.replace("max_turns: ", "max_turns:\xa0"),
        WRITER.replace("5", '"5"\ntimeout:'),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(project, saved):
    clean = project({"agents/w.md": WRITER}).steps["writer"]
    assert project({"agents/w.md": saved.encode()}).steps["writer"].plan == clean.plan


def test_notes_and_hidden_files_are_not_steps(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes = ["agents/README.md", "workflows/readme.md", "agents/._a.md", "agents/x.txt"]
    loaded = project(dict.fromkeys(notes, "---\n[") | {"agents/plain.MD": "Just text."})
    assert list(loaded.steps) == ["a", "b", "c", "plain"]
    assert loaded.places["plain"] == "agents/plain.MD"
    assert loaded.steps["plain"].plan.instructions == "Just text."


def test_agents_in_a_cycle_name_each_other(project):
    team = [f"m{n}" for n in range(25)]
    files = {f"agents/{name}.md": f"---\ntools: {[*team, 'a', 'w']}\n---" for name in team}
    plan = project(files | {"workflows/w.md": "---\nstep: m3\n---"}).steps["m0"].plan
    assert [tool.step for tool in plan.named_tools] == [*team, "w"]
    assert [tool.name for tool in plan.tools] == ["a"]


def test_skills_pools_and_output_classes_are_found(project):
    steps = project(
        {
            "skills/style/SKILL.md": "---\ndescription: House style.\n---\nBe brief.",
            "agents/x.md": "---\nskills: [style]\noutput: Review\n---",
            "agents/y.md": "---\nskills: skills/style\n---",
            "steps.py": "import pydantic\nclass Review(pydantic.BaseModel):\n  score: int",
            "stretto.toml": '[pools.crew]\nagents = ["a", "acp:claude"]\ncapacity = 4',
        }
    ).steps
    assert steps["x"].plan.skills[0].name == steps["y"].plan.skills[0].name == "style"
    assert steps["x"].output_type.__name__ == "Review"
    assert [agent.name for agent in steps["crew"].plan.agents] == ["a", "acp:claude"]


async def test_steps_py_uses_markdown_steps_siblings_and_the_environment(
    project, tmp_path, home, models, monkeypatch
):
    monkeypatch.setenv("GREETING", "Hi")
    project(
        {
            "workflows.py": "SUFFIX = '!'",
            "activities/__init__.py": "from bare.text import loud",
            "marks.py": "ASK = '?'",
            "bare/text.py": "def loud(text): return text.upper()",
            "workflows/w.md": "---\nstages: [a, shout]\n---",
            "steps.py": """
                from __future__ import annotations
                import os, httpx, pydantic
                from stretto import flow, named, step
                from workflows import SUFFIX
                GREETING = os.environ["GREETING"]

                class Said(pydantic.BaseModel):
                    text: str

                @step
                def shout(text: str) -> Said:
                    import activities
                    return Said(text=activities.loud(text) + SUFFIX)

                w = named("w")

                @flow
                async def greet(name: str) -> str:
                    import marks, workflows
                    said = await shout.run((await w.run(name)).output.text)
                    return f"{GREETING} {said.output.text}{workflows.SUFFIX}{marks.ASK}"
            """,
        }
    )
    models.on("a", "ada")
    async with connect(home=home, project=tmp_path, settings=models.settings) as client:
        assert (await client.run("greet", "x")).text == "Hi ADA!!!?"
    assert str(tmp_path) not in repr([sys.path, sys.modules.get("workflows")])


def _with_word(word):
    steps = "from stretto import step\nimport words\n@step\ndef say(_): return words.WORD + '%s'"
    return {"steps.py": steps % word, "words.py": f"WORD = '{word}'"}


def test_two_projects_keep_their_own_modules(project, tmp_path):
    one, two = (project(_with_word(word), tmp_path / word) for word in ("1", "2"))
    assert (one.steps["say"](0), two.steps["say"](0)) == ("11", "22")


def test_an_edit_shows_even_with_the_same_size_and_time(project, tmp_path):
    before = project(_with_word("1")).steps["say"]
    for name, text in _with_word("2").items():
        times = (tmp_path / name).stat()
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = load_project(tmp_path).steps["say"]
    assert after(0) == "22"
    assert after.plan.fingerprint != before.plan.fingerprint


def test_files_may_name_extra_steps(project):
    extra = Agent("extra")
    loaded = project({"workflows/w.md": "---\nstep: extra\n---"}, extra_steps=[extra])
    assert loaded.steps["extra"] is extra
    assert loaded.steps["w"].plan.stages[0].step == extra.plan


IMPORT = "from stretto import *\n"
REFUSED = [
    ({"agents/x.md": "---\nmodle: y\n---"}, 'x.md:2: it has the unknown field "modle". Did you mean "model"'),
    ({"agents/x.md": "---\ntools: [bb]\n---"}, 'x.md:2: tool 1 names "bb"'),
    ({"agents/x.md": "---\ntools: [{step: a, mode: later}]\n---"}, "'background'"),
    ({"agents/x.md": "---\noutput: {type: strin}\n---"}, "x.md: agent \"x\": `output` is not a JSON Schema"),
    ({"agents/x.md": "---\noutputs: [../x]\n---"}, "x.md:2: `outputs.0` can't be '../x'"),
    ({"agents/x.md": "---\ninstructions: x\n---\ny"}, "Keep one"),
    ({"agents/x.md": "---\nskills: [none]\n---"}, "x.md: can't read the skill"),
    ({"agents/x.md": "model: y\n---\nText"}, "x.md:1: this looks like front matter"),
    ({"agents/x.md": "---\nname: a\n---"}, '"a" is already defined in agents/a.md'),
    ({"agents/x.md": "Café".encode("utf-16")}, "x.md: this is not UTF-8"),
    ({"agents/x.md": "\n"}, "x.md: this is empty"),
    ({"stretto.toml": "model =\xa0'a:b'"}, "no-break space"),
    ({"steps.py": "x = 1\nx ="}, "steps.py:2: SyntaxError"),
    ({"steps.py": "import lib", "lib.py": "\n{}['k']"}, "lib.py:2: KeyError: 'k'"),
    ({"steps.py": "raise SystemExit(3)"}, "steps.py:1: SystemExit"),
    ({"steps.py": IMPORT + "race('r', [])"}, 'steps.py:2: race "r" has no candidates'),
    ({"steps.py": IMPORT + "named('bb')"}, 'steps.py:2: named() names "bb"'),
    ({"steps.py": IMPORT + "x = named('a').using(retries=1)"}, "call the variable `_x`"),
    ({"steps.py": "def f(x): ...", "workflows/w.md": "---\nstep: f\n---"}, "Put @step above"),
    (
        {
            "steps.py": IMPORT + "named('w')\n@step\ndef f(x): ...",
            "workflows/w.md": "---\nbranch: {select: f, cases: {x: a}}\n---",
        },
        "must stand above the named() call",
    ),
    ({"stretto.toml": "[provider.x]"}, 'stretto.toml: it has the unknown field "provider". Did you mean "providers"'),
    ({"stretto.toml": "[prices.x]\ninput=1\nouput=1"}, '[prices.x] has the unknown field "ouput". Did you mean "output"'),
    ({"stretto.toml": "[providers.x]\nmodel='y'"}, "Move it to the top"),
    ({"stretto.toml": "model='a'\nmodel='b'"}, "given twice"),
    ({"stretto.toml": "\n[prices.local:q]"}, "line 2"),
    ({"stretto.toml": "a=" + "[" * 5000}, "stretto.toml: "),
    ({"stretto.toml": "[mcp.x]"}, "mcp.x: an MCP server needs either a command or a url"),
    ({"stretto.toml": "[pools.p]\nagents=['bb']\ncapacity=1"}, 'stretto.toml: [pools.p] names "bb"'),
]  # fmt: skip


@pytest.mark.parametrize(("files", "expected"), REFUSED)
def test_a_fault_is_refused_with_its_file_and_cause(project, refusal, files, expected):
    assert expected in refusal(project, files)


def test_a_refused_setting_is_not_echoed(project, refusal):
    assert "sk-1" not in refusal(project, {"stretto.toml": "[providers.x]\napikey='sk-1'"})


def test_settings_know_their_folder_and_read_windows_files(tmp_path):
    assert load_settings(tmp_path).folder == tmp_path
    (tmp_path / "stretto.toml").write_bytes(b'\xef\xbb\xbfmodel = "x:y"\r\n[acp.z]\r\n')
    settings = load_settings(tmp_path)
    assert (settings.model, list(settings.acp), settings.folder) == ("x:y", ["z"], tmp_path)


def test_misuse_is_explained(refusal, tmp_path):
    assert "is not a folder" in refusal(load_project, tmp_path / "none")
    assert "only while a project loads" in refusal(named, "a")
