"""`--within` from the command line, with processes that die and batches that don't end."""

import json

import pytest

from stretto.testing import Gate, Say

STEPS = """from stretto import Agent, pipeline

draft = Agent("draft", model="{model}", instructions="1")
reply = pipeline("reply").step(draft).step(draft.using(name="edit"))
"""
GPT, CLAUDE = "openai:gpt-6-luna", "anthropic:claude-haiku-4-5"


@pytest.fixture
def command(tmp_path, id):
    def written(model, within, rows="ab"):
        (tmp_path / "steps.py").write_text(STEPS.format(model=model))
        (tmp_path / "in.jsonl").write_text("".join(f'"{row}"\n' for row in rows))
        files = "--each", "in.jsonl", "--out", "out.jsonl"
        return "run", "reply", *files, "--within", within, "--id", id, "--json"

    return written


def outputs(folder):
    return [json.loads(line)["output"] for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("model", [GPT, CLAUDE])
def test_a_resume_finds_the_batch_of_a_killed_run(models, spawn, cli, command, tmp_path, id, model):
    unconfirmed, slow = Gate(), Gate()

    async def confirm(batch):
        await unconfirmed.wait()

    models.on(
        "*",
        lambda request: Say(f"{request.prompt}+", until=slow if "+" in request.prompt else None),
    )
    models.batches.on_create = confirm
    first = spawn(*command(model, "6h"))
    models.wait_for_sync(lambda: models.batches, 90)
    first.kill()  # the provider has the batch, and hasn't said so
    first.wait()
    unconfirmed.open()
    second = spawn("resume", id)
    models.wait_for_sync(lambda: len(models.batches) > 1 and models.batches[1].polls, 90)
    second.kill()
    second.wait()
    slow.open()
    done = cli("resume", id, "--json")
    assert outputs(tmp_path) == ["a++", "b++"]
    assert sorted(r.prompt for r in models.requests if r.batched) == ["a", "a+", "b", "b+"]
    assert (len(models.requests), models.batches.files) == (4, {})
    assert json.loads(done.stdout)["usage"]["cost_usd"] == pytest.approx(models.bill)


@pytest.mark.parametrize("edit", [False, True], ids=["as it was", "edited"])
def test_under_a_budget_only_an_edit_ends_a_killed_runs_batch(
    models, spawn, command, tmp_path, id, edit
):
    gate, rows = Gate(), [f"r{n}" for n in range(300)]
    models.on("*", lambda r: Say("ok", until=gate if r.instructions == "1" else None))
    first = spawn(*command(GPT, "6h", rows), "--budget", "1000")
    models.wait_for_sync(lambda: models.batches and models.batches[0].polls, 90)
    first.kill()
    first.wait()
    batch, polls = models.batches[0], models.batches[0].polls
    if edit:
        (tmp_path / "steps.py").write_text(STEPS.format(model=GPT).replace('"1"', '"2"'))
    second = spawn("resume", id)
    models.wait_for_sync(lambda: batch.polls > polls + 2 or len(models.batches) > 1, 90)
    assert batch.status == ("cancelled" if edit else "in_progress")
    gate.open()
    assert second.wait(90) == 0
    assert outputs(tmp_path) == ["ok"] * 300


def test_the_end_of_a_run_and_show_say_what_batching_saved(models, cli, tmp_path, id):
    (tmp_path / "steps.py").write_text(STEPS.format(model=CLAUDE))
    models.on("*", Say("Hi", usage=(10_000, 0)))
    ending = cli("run", "draft", "Go", "--within", "6h", "--id", id).stderr
    for said in (ending, cli("show", id).stdout):
        assert "\n  Batching saved $0.0050.\n" in said


def test_a_batch_that_never_ends_gives_way_to_direct_calls(
    models, spawn, cli, command, tmp_path, id
):
    late = Gate()

    async def answer(request):
        if not request.batched and request.prompt.endswith("+"):
            await models.wait_for(lambda: models.batches[0].status != "in_progress", 60)
            late.open()  # the batch answers too, while it is being cancelled
        return Say(f"{request.prompt}+", until=late if request.batched else None)

    models.on("*", answer).batches.slow_cancel = True
    # The short deadline comes only once the batch is there, however long that takes.
    first = spawn(*command(GPT, "6h", rows="a"))
    assert any("1 waiting at the provider, due by " in line for line in first.stderr)
    models.wait_for_sync(lambda: models.batches and models.batches[0].polls, 90)
    first.kill()
    first.wait()
    done = cli("resume", id, "--within", "1m", "--json")
    assert outputs(tmp_path) == ["a++"]
    assert [batch.status for batch in models.batches] == ["cancelled"]
    assert len([request for request in models.requests if request.finished]) == 3
    usage = json.loads(done.stdout)["usage"]
    assert usage["estimated"] or usage["cost_usd"] == pytest.approx(models.bill)
