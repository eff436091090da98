import asyncio
import csv
import json
from collections import Counter
from datetime import date

import pytest

from stretto import Agent, Budget, UsageError, connect, step
from stretto.cli.each import resume_each, run_each
from stretto.testing import Fail, Gate, Say

triage = Agent("triage", model="openai:triage")


def answer(request):
    text = json.loads(request.prompt)["text"]
    return Fail(400, "a bad row") if text == "bad" else text.upper()


def write(path, **texts):
    path.write_text("id,text\n" + "".join(f"{key},{text}\n" for key, text in texts.items()))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def paid(models):
    return Counter(json.loads(r.prompt)["text"] for r in models.requests if r.finished)


@pytest.fixture
def files(tmp_path, models):
    models.on("triage", answer)
    write(tmp_path / "in.csv", a="one", b="bad", c="three")
    return {"each": tmp_path / "in.csv", "out": tmp_path / "out.jsonl"}


@pytest.fixture
async def client(home, models):
    async with connect(home=home, settings=models.settings, steps=[triage]) as opened:
        yield opened


@pytest.mark.parametrize("key", ["id", None])
async def test_a_resume_runs_only_mended_and_added_rows(client, models, files, id, key):
    assert await run_each(client, triage, key=key, id=id, **files) == 1
    first, bad, _ = lines(files["out"])
    assert first == {
        "key": "a" if key else 1,
        "status": "completed",
        "output": "ONE",
        "error": None,
    }
    assert (bad["status"], bad["error"]["kind"]) == ("failed", "bad_request")
    write(files["each"], z="zero", a="one", b="two", c="three")
    assert await resume_each(client, id) == 0
    assert [row["output"] for row in lines(files["out"])] == ["ZERO", "ONE", "TWO", "THREE"]
    write(files["each"], a="uno", c="three")
    assert await run_each(client, triage, id=id, **files) == 0
    assert [row["output"] for row in lines(files["out"])] == ["UNO", "THREE"]
    assert set(paid(models).values()) == {1}


async def test_at_the_cap_each_row_has_a_reason_and_a_higher_one_carries_on(
    client, models, files, id, capsys
):
    write(files["each"], **{f"k{n}": f"t{n}" for n in range(70)})
    cap = Budget(tokens=15 * 10)
    assert await run_each(client, triage, id=id, concurrency=2, budget=cap, **files) == 1
    assert f"stretto resume {id} --budget-tokens" in capsys.readouterr().err
    rows = lines(files["out"])
    assert len(rows) == 70
    assert {row["error"]["kind"] for row in rows[12:]} == {"budget"}
    assert await resume_each(client, id, concurrency=30, budget=Budget(tokens=10**6)) == 0
    assert [row["output"] for row in lines(files["out"])] == [f"T{n}" for n in range(70)]
    assert set(paid(models).values()) == {1}


async def test_shards_that_start_together_each_get_their_own_rows_and_journal(
    client, models, files, id
):
    write(files["each"], **{f"k{n}": f"t{n}" for n in range(201)})
    assert await run_each(client, triage, id=id, concurrency=201, **files) == 0
    files["out"].unlink()
    assert await resume_each(client, id) == 0
    assert [row["output"] for row in lines(files["out"])] == [f"T{n}" for n in range(201)]
    assert len(models.requests) == 201


async def test_results_are_written_while_another_row_still_runs(client, models, files):
    gate = Gate()
    models.on("triage", Say("late", until=gate), prompt="bad")
    running = asyncio.create_task(run_each(client, triage, **files))
    await models.wait_for(lambda: files["out"].exists() and len(lines(files["out"])) == 2)
    gate.open()
    assert await running == 0
    assert [row["output"] for row in lines(files["out"])] == ["ONE", "late", "THREE"]


async def test_standing_workers_run_the_rows(home, models, files, standing_worker):
    async with (
        standing_worker([triage]) as queue,
        connect(home=home, task_queue=queue) as remote,
    ):
        assert await run_each(remote, "triage", key="ID", **files) == 1
    assert [row["output"] for row in lines(files["out"])] == ["ONE", None, "THREE"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\na,1\n\nb,2\na,3\n", 'line 5 repeats the key "a" of line 2'),
        ("id,text\na,1\n,2\n", "line 3 has an empty key"),
        ("ident,text\na,1\n", 'no column "id"'),
        ("id,text\n", "has no rows"),
    ],
)
async def test_bad_keys_are_reported_before_anything_is_spent(
    client, models, files, content, message
):
    files["each"].write_text(content)
    with pytest.raises(UsageError, match=message):
        await run_each(client, triage, key="id", **files)
    assert not models.requests
    assert not files["out"].exists()


async def test_no_other_file_is_overwritten(client, files, id, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(files["each"])
    with pytest.raises(UsageError, match="is the input"):
        await run_each(client, triage, each=files["each"], out=link)
    await run_each(client, triage, id=id, **files)
    with pytest.raises(UsageError, match=f"exists.*stretto resume {id}"):
        await run_each(client, triage, **files)
    files["out"].write_text("my notes")
    with pytest.raises(UsageError, match="line 1 has been edited"):
        await resume_each(client, id)
    assert files["out"].read_text() == "my notes"
    assert await resume_each(client, id, out=tmp_path / "other.jsonl") == 1
    assert len(lines(tmp_path / "other.jsonl")) == 3


async def test_a_resume_does_not_take_another_days_file_for_a_mended_one(client, models, files, id):
    write(files["each"], **{f"k{n}": f"old{n}" for n in range(12)})
    await run_each(client, triage, key="id", id=id, **files)
    write(files["each"], **{f"k{n}": f"new{n}" for n in range(12)})
    with pytest.raises(UsageError, match="most rows"):
        await resume_each(client, id)
    files["each"].unlink()
    assert await resume_each(client, id) == 0
    assert (len(models.requests), lines(files["out"])[0]["output"]) == (12, "OLD0")


@pytest.mark.slow
def test_a_killed_command_resumes_to_one_line_for_each_row(spawn, cli, models, files, id, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/triage.md").write_text("---\nmodel: openai:triage\n---\nTriage.")
    write(files["each"], **{f"k{n}": f"t{n}" for n in range(300)})
    gate = Gate()
    models.on(lambda r: int(json.loads(r.prompt)["id"][1:]) >= 270, Say("held", until=gate))
    process = spawn("run", "triage", "--each", "in.csv", "--out", "out.jsonl", "--id", id)
    models.wait_for_sync(lambda: len(models.requests) >= 285, timeout=60)
    process.kill()
    process.wait()
    models.wait_for_sync(lambda: all(request.ended_at for request in models.requests))
    gate.open()
    with files["out"].open("a") as out:
        out.write('{"key":7,"sta')
    resumed = cli("resume", id, "--json")
    assert resumed.returncode == 0, resumed.stderr
    assert json.loads(resumed.stdout)["output"] == {"rows": 300, "completed": 300, "failed": 0}
    assert [row["key"] for row in lines(files["out"])] == list(range(1, 301))
    assert set(paid(models).values()) == {1}


@pytest.mark.parametrize(
    ("first", "model", "tokens", "outputs"),
    [
        ("one", "newer", 46, ["new", None, None]),
        ("bad", "newer", 1, [None, None, None]),
        ("bad", "triage", 1, [None, "TWO", "THREE"]),
    ],
)
async def test_no_line_of_an_old_definition_passes_for_a_new_result(
    client, models, files, id, capsys, first, model, tokens, outputs
):
    models.on("newer", "new")
    write(files["each"], a=first, b="two", c="three")
    await run_each(client, triage, id=id, concurrency=1, **files)
    today = triage.using(model=f"openai:{model}")
    assert await run_each(client, today, id=id, budget=Budget(tokens=tokens), **files) == 1
    rows = lines(files["out"])
    assert [row["output"] for row in rows] == outputs
    assert [row["status"] == "completed" for row in rows] == list(map(bool, outputs))
    assert f"{sum(map(bool, outputs))} of 3 rows completed" in capsys.readouterr().err


async def test_a_bad_cell_stops_the_batch_before_anything_is_spent(client, models, files):
    @step
    def pay(amount: float, day: date) -> str:
        return f"{amount} {day}"

    files["each"].write_text("amount;day\n1.234;03 Jan 2026\n1.234,50;soon\n")
    with pytest.raises(UsageError, match='line 3, column "day"'):
        await run_each(client, pay, **files)
    files["each"].write_text("amount;day\n1.234;03 Jan 2026\n1.234,50;4.1.2026\n")
    assert await run_each(client, pay, **files) == 0
    outputs = [row["output"] for row in lines(files["out"])]
    assert outputs == ["1234.0 2026-01-03", "1234.5 2026-01-04"]


async def test_a_folders_files_are_rows_and_a_resume_runs_the_new_ones(
    client, models, tmp_path, id
):
    models.on("reader", lambda request: request.prompt)
    reader, folder, out = Agent("reader", model="openai:reader"), tmp_path / "in", tmp_path / "o"
    folder.mkdir()
    (folder / "a.txt").write_text("one")
    (folder / "b.bin").write_bytes(b"\0")
    with pytest.raises(UsageError, match="would be one of the rows"):
        await run_each(client, reader, each=folder, out=folder / "out.jsonl")
    assert await run_each(client, reader, each=folder, out=out, id=id) == 0
    (folder / "c.txt").write_text("three")
    assert await resume_each(client, id, step=reader) == 0
    shown = '<file path="b.bin">(1 bytes of application/octet-stream, not shown)</file>'
    outputs = {row["key"]: row["output"] for row in lines(out)}
    assert (outputs, len(models.requests)) == (
        {"a.txt": "one", "b.bin": shown, "c.txt": "three"},
        3,
    )


async def test_results_as_csv_hold_no_formula_and_resume(client, files, tmp_path, id):
    said = {"one": "=1+1", "three": "a;=2\n- Zoë"}

    @step
    def judge(row: dict) -> dict:
        return {"=text": said[row["text"]], "score": -1.5}

    def table():
        return list(csv.reader(out.open(encoding="utf-8-sig", newline="")))

    out = tmp_path / "out.csv"
    assert await run_each(client, judge, each=files["each"], out=out, key="id", id=id) == 1
    header, first, bad, last = table()
    assert header == ["key", "status", "output.=text", "output.score", "error"]
    assert (first, last[2]) == (["a", "completed", "'=1+1", "-1.5", ""], "a;'=2\n- Zoë")
    assert bad[1] == "failed" and "KeyError" in bad[-1]
    write(files["each"], a="one", b="one", c="three")
    assert await resume_each(client, id, step=judge) == 0
    assert [row[1] for row in table()[1:]] == ["completed"] * 3
    out.write_text("my notes")
    with pytest.raises(UsageError, match="has been edited"):
        await resume_each(client, id, step=judge)
    assert out.read_text() == "my notes"


@pytest.mark.parametrize("row", ['{"text": null, "note": ""}', '{"text": 5, "note": ""}', "null"])
async def test_what_is_no_text_in_a_text_field_stops_the_batch(client, tmp_path, row):
    @step
    def read(text: str, note: str | None) -> str:
        return text

    (each := tmp_path / "in.jsonl").write_text(f'{{"text": "a", "note": null}}\n{row}\n')
    with pytest.raises(UsageError, match=r"line 2.*null|line 2.*valid string"):
        await run_each(client, read, each=each, out=tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    "saved", [lambda text: "\ufeff" + text.replace("\n", "\r\n"), str.rstrip], ids=["crlf", "end"]
)
async def test_an_out_file_that_an_editor_saved_loses_no_line(client, files, id, saved):
    await run_each(client, triage, id=id, **files)
    first, _, last = (text := files["out"].read_text()).splitlines(keepends=True)
    files["out"].write_text(saved(noted := text.replace('"THREE"', '"THREE","note":"mine"')))
    with pytest.raises(UsageError, match="line 3 has been edited"):
        await resume_each(client, id)
    assert files["out"].read_bytes() == saved(noted).encode()

    files["out"].write_text(saved(text))
    assert await resume_each(client, id, detach=True) == 0
    assert files["out"].read_bytes() == (first + last).encode()


@pytest.mark.parametrize(
    ("old", "new"), [('"THREE"', '"mine"'), ('"failed"', '"completed"'), ('"THREE"', '"a "b"')]
)
async def test_a_value_that_a_person_corrected_is_not_overwritten(
    client, models, files, id, old, new
):
    await run_each(client, triage, id=id, **files)
    files["out"].write_text(corrected := files["out"].read_text().replace(old, new).rstrip())
    with pytest.raises(UsageError, match=r"out.jsonl, (row|line) \d has been edited"):
        await resume_each(client, id)
    assert (files["out"].read_text(), len(models.requests)) == (corrected, 3)

    files["out"].rename(files["out"].with_name("mine.jsonl"))
    await resume_each(client, id)
    assert [row["output"] for row in lines(files["out"])] == ["ONE", None, "THREE"]


@pytest.mark.parametrize(("new", "message"), [("mine", "row 1 has been"), (None, "lost lines")])
async def test_an_edit_during_the_run_is_kept(client, models, files, id, new, message):
    write(files["each"], a="one", b="two")
    models.on("triage", Say("TWO", until=(gate := Gate())), prompt="two")
    running, out = asyncio.create_task(run_each(client, triage, id=id, **files)), files["out"]
    await models.wait_for(lambda: out.exists() and "ONE" in out.read_text(), 60)
    (saved := out.with_name("saved")).write_text(out.read_text().replace("ONE", new) if new else "")
    saved.replace(out)
    gate.open()
    with pytest.raises(UsageError, match=message):
        await running
    assert [row["output"] for row in lines(out)] == [*filter(None, [new]), "TWO"]
