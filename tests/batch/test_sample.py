"""A sample's rows are spread over the input, and are not paid for again."""

import json
from collections import Counter

import pytest
from pydantic import BaseModel

from stretto import Agent, Price, connect, step
from stretto.testing import Fail

PROJECT = {
    "stretto.toml": '[prices]\n"openai:m" = { input = 1000, output = 0 }\n',
    "tag.md": "---\nmodel: openai:m\n---\nTag.",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/tag.md").write_text(PROJECT["tag.md"])
    (tmp_path / "stretto.toml").write_text(PROJECT["stretto.toml"])
    (tmp_path / "rows.jsonl").write_text("".join(f'"{number}"\n' for number in range(60)))
    return tmp_path


def keys(path):
    return [json.loads(line)["key"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("file_is_gone", [False, True])
def test_a_resume_runs_only_the_rest(file_is_gone, cli, project, models, id):
    models.on("m", "tagged")
    each = "run", "tag", "--each", "rows.jsonl", "--out", "out.jsonl", "--concurrency", 60
    ran = cli(*each, "--id", id, "--sample", 6, "--json")
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["output"]) == (0, {"rows": 6, "completed": 6, "failed": 0})
    assert result["estimate"].pop("seconds") >= 0
    assert result["estimate"] == pytest.approx(
        {"rows": 60, "cost_usd": 0.6, "low": 0.6, "high": 0.6}
    )
    assert f"To run the rest: stretto resume {id}" in ran.stderr
    assert "rarer than 1 in 3; a larger --sample" in ran.stderr
    assert [(key - 1) // 10 for key in keys(project / "out.jsonl")] == list(range(6))

    if file_is_gone:
        (project / "rows.jsonl").unlink()
    else:
        assert cli(*each, "--id", id, "--sample", 6).returncode == 0
        assert len(models.requests) == 6
    result = json.loads(cli("resume", id, "--json").stdout)
    assert (result["usage"]["cost_usd"], "estimate" in result) == (pytest.approx(0.6), False)
    assert keys(project / "out.jsonl") == list(range(1, 61))
    assert Counter(Counter(request.prompt for request in models.requests).values()) == {1: 60}


class Done(BaseModel):
    row: int


@pytest.mark.parametrize("concurrency", [5, 51])
async def test_a_map_without_its_sample_repeats_no_effect(concurrency, client, id):
    done = []

    @step
    def send(row: int) -> Done:
        done.append(row)
        return Done(row=row)

    rows = list(range(52))
    some = await client.run(send.map(sample=4, concurrency=concurrency), rows, id=id)
    assert ([each.row // 13 for each in some.output], some.estimate.rows) == ([0, 1, 2, 3], 52)
    every = await client.run(send.map(concurrency=concurrency), rows, id=id)
    assert [each.row for each in every.output] == sorted(done) == rows


async def test_a_failed_row_says_nothing_of_the_bill(home, models, id, failure):
    models.on("m", Fail(400), "tagged")
    settings = models.settings.model_copy(
        update={"prices": {"openai:m": Price(input=1000, output=0)}}
    )
    async with connect(home=home, settings=settings) as client:
        tag = Agent("tag", model="openai:m").map(sample=5)
        result = await failure(client.run(tag, ["x"] * 100, id=id))
    assert (len(result.output), result.estimate.cost_usd) == (5, pytest.approx(1))


def test_a_failed_sample_says_that_a_resume_runs_every_row(cli, project, models, id):
    models.on("m", Fail(401))
    ran = cli("run", "tag", "--each", "rows.jsonl", "--out", "out.jsonl", "--id", id, "--sample", 4)
    assert (ran.returncode, len(keys(project / "out.jsonl"))) == (1, 4)
    assert f"To run every row, not only the sample: stretto resume {id}" in ran.stderr
