import json
import shlex
import signal
from collections import Counter

import pytest

from stretto import Agent, pipeline, step
from stretto.testing import Fail, Stall


def called(models):
    return Counter(request.model for request in models.requests)


def test_a_401_says_what_is_kept_and_a_resume_repeats_none_of_it(cli, review, models, id):
    models.on("draft", "a draft").on("edit", Fail(401), "edited")
    failed = cli("run", "review", "hi", "--id", id, "--json")
    assert failed.returncode == 1
    assert json.loads(failed.stdout)["error"]["kind"] == "auth"
    assert f"run {id} failed at review/edit: " in failed.stderr
    assert failed.stderr.endswith(
        f"\n  1 finished call is kept. Fix the key, then: stretto resume {id}\n"
    )

    resumed = cli("resume", id, "--json")
    result = json.loads(resumed.stdout)
    assert (resumed.returncode, result["output"]) == (0, "edited")
    assert [stage["resumed"] for stage in result["stages"]] == [True, False]
    assert called(models) == {"draft": 1, "edit": 2}


def test_a_killed_run_resumes_with_the_model_that_it_was_given(cli, spawn, review, models, id):
    models.on("other", "a draft", Stall(), "edited")
    process = spawn("run", "review", "hi", "--id", id, "--model", "openai:other")
    models.wait_for_sync(lambda: len(models.requests) == 2, timeout=60)
    process.kill()
    process.wait()

    assert cli("resume", id).stdout == "edited\n"
    assert [request.instructions for request in models.requests] == ["Draft.", "Edit.", "Edit."]


@pytest.mark.slow
def test_ctrl_c_cancels_and_another_folder_is_told_how_to_resume(
    cli, spawn, review, write, models, id
):
    models.on("draft", "a draft").on("edit", Stall(), "edited")
    process = spawn("run", "review", "hi", "--id", id)
    [stalled] = models.wait_for_sync(lambda: models.calls("edit"), timeout=60)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (1, "")
    assert f"1 finished call is kept. To carry on: stretto resume {id}" in stderr
    models.wait_for_sync(lambda: stalled.disconnected)

    namesake = write({"agents/review.md": "---\nmodel: openai:x\n---\nNo."}, review / "other")
    refused = cli("resume", id, cwd=namesake)
    assert refused.returncode == 2
    advice = shlex.split(refused.stderr.rpartition(": stretto ")[2])
    assert cli(*advice, cwd=namesake).stdout == "edited\n"
    assert called(models) == {"draft": 1, "edit": 2}

    assert cli("resume", id, "--from", "edit").returncode == 0
    assert called(models) == {"draft": 1, "edit": 3}


@pytest.mark.slow
def test_an_exported_file_resumes_under_a_new_id(cli, review, models, id):
    models.on("draft", "a draft").on("edit", Fail(401), "edited")
    cli("run", "review", "hi", "--id", id)
    assert cli("export", id, "--out", "run.zip").returncode == 0
    result = json.loads(cli("resume", "run.zip", "--as", f"{id}-copy", "--json").stdout)
    assert (result["id"], result["output"]) == (f"{id}-copy", "edited")
    assert called(models) == {"draft": 1, "edit": 2}


def test_a_second_ctrl_c_leaves_at_once_though_a_step_blocks_the_loop(spawn, write, read_until):
    steps = """
        import time
        from stretto import step

        @step
        async def block(text: str) -> None:
            print("blocking")
            time.sleep(600)
    """
    process = spawn("run", "block", "x", cwd=write({"steps.py": steps}))
    read_until(process.stderr, "blocking")
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, "Ctrl-C again")
    process.send_signal(signal.SIGINT)
    assert "stretto resume block-" in process.communicate()[1]
    assert process.returncode == 130


@pytest.mark.parametrize("cause", ["ctrl-c", "a sibling fails"])
def test_a_command_lets_a_sync_effect_end_and_a_resume_doesnt_repeat_it(
    cli, spawn, write, read_until, id, cause
):
    steps = """
        import time
        from pathlib import Path
        from stretto import pipeline, step

        @step
        def pay(text: str) -> str:
            with open("ledger", "a") as ledger:
                ledger.write("paid")
            print("paying", flush=True)
            while not Path("confirmed").exists():
                time.sleep(0.01)
            return "receipt"

        @step(read_only=True)
        def check(text: str) -> str:
            while not Path("confirmed").exists():
                if Path("broken").exists():
                    raise ValueError("no")
                time.sleep(0.01)
            return "fine"

        both = pipeline("both").parallel([pay, check])
    """
    folder = write({"steps.py": steps})
    process = spawn("run", "both", "x", "--id", id)
    read_until(process.stderr, "paying")
    if cause == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        (folder / "broken").touch()
    read_until(process.stderr, "functions that still run: 1")
    (folder / "confirmed").touch()
    process.communicate()
    assert process.returncode == 1
    assert "receipt" in cli("resume", id).stdout
    assert (folder / "ledger").read_text() == "paid"


async def test_a_program_s_own_functions_are_not_guessed_at(cli, client, failure, models, id):
    @step
    def shout(text: str) -> str:
        return text.upper()

    models.on("a", Fail(401))
    job = pipeline("job").step(Agent("a", model="openai:a")).step(shout)
    await failure(client.run(job, "hi", id=id))
    refused = cli("resume", id, "--project", ".")
    assert refused.returncode == 2
    assert "run that again with the same id" in refused.stderr


def test_a_changed_effect_names_both_ways_on_and_a_dry_run_tells_beforehand(cli, write, models, id):
    def project(fee):
        steps = f"""
            from stretto import Agent, compose, step
            @step
            def charge(x):
                with open("charges", "a") as log:
                    return log.write("{fee}")
            job = compose("job", Agent("a", model="openai:a"), charge, Agent("b", model="openai:b"))
        """
        return write({"steps.py": steps}) / "charges"

    models.on("*", "text")
    charges = project(1)
    cli("run", "job", "x", "--id", id)
    project(22)
    planned = json.loads(cli("resume", id, "--dry-run", "--json").stdout)
    assert [(each["path"], each["action"]) for each in planned] == [
        ("job/a", "reuse"),
        ("job/charge", "changed"),
        ("job/b", "unknown"),
    ]
    stopped = cli("run", "job", "x", "--id", id, "--json")
    assert (stopped.returncode, json.loads(stopped.stdout)["error"]["kind"]) == (1, "changed")
    assert f"stretto resume {id} --keep job/charge" in stopped.stderr
    assert (cli("resume", id, "--keep", "charge").returncode, charges.read_text()) == (0, "1")
    project(333)
    assert (cli("resume", id, "--redo", "job").returncode, charges.read_text()) == (0, "1333")


def test_a_batchs_rows_may_change_but_its_finished_effects_may_not(cli, write, id):
    def batch(rows, greeting="hi"):
        steps = f"""
            from stretto import step
            @step
            def mail(row: dict):
                with open("sent", "a") as log:
                    print("{greeting}", row["to"], file=log)
        """
        folder = write({"steps.py": steps, "rows.csv": "\n".join(["to", *rows])})
        done = cli("run", "mail", "--each", "rows.csv", "--out", "out.jsonl", "--id", id)
        return done, sorted((folder / "sent").read_text().split("\n")[:-1])

    batch(["ann", "bob"])
    done, sent = batch(["bob", "cy"])
    assert (done.returncode, sent) == (0, ["hi ann", "hi bob", "hi cy"])
    done, again = batch(["bob", "cy"], "hello")
    assert (done.returncode, again, "--redo mail/mail" in done.stderr) == (1, sent, True)
    assert "changed" in cli("resume", id, "--dry-run").stdout
