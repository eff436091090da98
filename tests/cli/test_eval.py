import json
import re
from html.parser import HTMLParser

import pytest

HOSTILE = '</div><script>document.title="x"</script><img src=x onerror=alert(1)>\x1b[2J $title'
PROJECT = {
    "stretto.toml": """
        [prices]
        "openai:good" = {input = 1000, output = 0}
        "openai:poor" = {input = 100, output = 0}
    """,
    "agents/sort.md": "---\nmodel: openai:good\n---\nSort.",
    "cases.csv": "Text,Label\n" + "".join(f"case {n},yes\n" for n in range(8)),
}
BOTH = ["--model", "openai:good", "--model", "openai:poor"]


@pytest.fixture(autouse=True)
def project(write, models):
    write(PROJECT)
    models.on("good", "yes").on("poor", HOSTILE).on("poor", "yes", prompt="case 0")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.texts.append(data)


def test_it_stops_at_its_budget_resumes_and_reports(cli, models, tmp_path):
    command = ["eval", "sort", "--cases", "cases.csv", "--expect", "label", *BOTH]
    stopped = cli(*command, "--budget", "0.025", "--concurrency", "1")
    assert (stopped.returncode, len(models.calls())) == (1, 3), stopped.stderr
    id = re.search(r"stretto resume (\S+) --budget USD", stopped.stderr)[1]

    done = cli("resume", id, "--budget", "1")
    assert done.returncode == 0, done.stderr
    assert re.search(r"openai:poor +12.5% +2.2% to 47.1% +0 +\$0.0080 +\$0.0080 ", done.stdout)
    assert "87.5 points below openai:good, which is a real difference" in done.stdout
    assert "7 cases where the variants differ:\n  line 3: " in done.stdout
    assert "\x1b" not in done.stdout

    again = cli(*command, "--min-score", "0.5", "--json", "--html", "page.html")
    assert (again.returncode, len(models.calls())) == (1, 16), again.stderr
    assert "Under --min-score 0.5: openai:poor" in again.stderr
    good, _ = json.loads(again.stdout)["variants"]
    expected = {"name": "openai:good", "score": 1, "high": 1, "cost_usd": 0.08, "paid_usd": 0}
    assert good.items() >= expected.items()
    page = Page((tmp_path / "page.html").read_text())
    assert page.texts.count(HOSTILE.replace("\x1b", r"\x1b")) == 7
    assert "circle" in page.tags and not page.tags & {"script", "img", "link", "src", "href"}


def test_the_page_does_not_overwrite_the_cases(cli, models, tmp_path):
    done = cli("eval", "sort", "--cases", "cases.csv", "--expect", "label", "--html", "cases.csv")
    assert (done.returncode, models.calls()) == (2, []) and "would overwrite" in done.stderr
    assert (tmp_path / "cases.csv").read_text() == PROJECT["cases.csv"]


@pytest.mark.slow
def test_the_rows_of_a_recorded_batch_are_cases(cli, models, id):
    assert cli("run", "sort", "--each", "cases.csv", "--out", "o.jsonl", "--id", id).returncode == 0
    done = cli("eval", "sort", "--runs", id, *BOTH, "--json")
    assert done.returncode == 0, done.stderr
    found = [(each["score"], each["paid_usd"]) for each in json.loads(done.stdout)["variants"]]
    assert (found, len(models.calls())) == ([(1, 0), (0.125, 0.008)], 16)


@pytest.mark.slow
def test_a_resume_keeps_leave_to_act_only_until_an_edit(cli, write, tmp_path, id):
    steps = """
        from stretto import Agent, compose, step

        @step
        def send(case):
            with open("sent", "a") as file:
                file.write("%s")

        job = compose("job", send, Agent("answer", model="openai:good"))
    """
    write({"steps.py": steps % "a"})
    command = ["eval", "job", "--cases", "cases.csv", "--expect", "label", "--concurrency", "1"]
    assert cli(*command, "--id", id, "--allow", "send", "--budget", "0.015").returncode == 1
    assert cli("resume", id, "--budget", "1").returncode == 0

    write({"steps.py": steps % "bb"})
    refused = cli("resume", id)
    assert refused.returncode == 2 and "add: --redo job/send" in refused.stderr
    assert (tmp_path / "sent").read_text() == "a" * 8


def test_tune_points_at_the_line_of_a_markdown_cascade(cli, write, models):
    write(
        {
            "agents/guess.md": "---\nmodel: openai:poor\noutput: {type: object}\n---\nGo.",
            "workflows/tiers.md": """\
                ---
                cascade:
                  - step: guess
                    score: sure
                    threshold: 0.99
                  - {step: guess, model: "openai:good"}
                ---
            """,
        }
    )
    models.on("*", {"label": "yes", "sure": 0.8})
    models.on("poor", {"label": "no", "sure": 0.3}, prompt="case 0")
    command = ["tune", "tiers", "--cases", "cases.csv", "--field", "label"]
    few = cli(*command)
    assert (few.returncode, models.calls()) == (2, []) and "8 cases are too few" in few.stderr

    done = cli(*command, "--agreement", "0.7", "--confidence", "0.9")
    assert done.returncode == 0, done.stderr
    assert "workflows/tiers.md:5: guess: threshold: 0.8\nExpected saving: 77.5%" in done.stdout
    assert "with 90% confidence, at least 70% of inputs" in done.stdout


@pytest.mark.slow
def test_a_sealed_evaluation_and_fork_on_a_standing_worker(
    spawn, write, models, read_until, tmp_path, id
):
    def start(*arguments):
        return spawn(*arguments, env={"STRETTO_ENCRYPTION_KEY": "A" * 43 + "="})

    def run(*arguments):
        process = start(*arguments)
        return (*process.communicate(timeout=90), process.returncode)

    def approved(*arguments):
        process = start(*arguments)
        asked = re.search(r"stretto (approve .*)", read_until(process.stderr, "stretto approve"))
        assert run(*asked[1].split()[:3])[2] == 0
        return (*process.communicate(timeout=90), process.returncode)

    steps = """
        import os
        from stretto import Agent, compose, step

        @step(approval=True)
        def send(case):
            with open("sent", "a") as file:
                print(os.getpid(), file=file)
            return "sent"

        job = compose("job", send, Agent("answer", model="openai:good"))
    """
    write({"steps.py": steps, "cases.csv": "text,label\na,yes\n"})
    read_until((worker := start("worker", "--task-queue", id)).stderr, id)
    command = ["eval", "job", "--cases", "cases.csv", "--expect", "label", "--task-queue", id]
    assert "--allow job/send" in run(*command)[1]
    assert approved(*command, "--id", id, "--allow", "send")[2] == 0
    _, said, status = run(*command, "--id", id, *BOTH, "--repeat", "2", "--budget", "0.005")
    assert (status, len(models.calls())) == (1, 2), said

    assert re.search(r"run +job/answer +openai:poor: ", run("resume", id, "--dry-run")[0])
    found = json.loads(run("resume", id, "--budget", "1", "--json")[0])
    assert [each["paid_usd"] for each in found["variants"]] == [0, 0.002]
    calls = json.loads(run("calls", id, "--json")[0])
    assert [call["reused"] for call in calls] == [True, True, True, False, False]

    assert approved("run", "job", "x", "--task-queue", id, "--id", f"{id}-a")[2] == 0
    _, said, status = run("fork", f"{id}-a", "--model", "openai:poor", "--budget", "0.005")
    assert (status, len(models.calls())) == (0, 6), said
    assert (tmp_path / "sent").read_text().split() == [str(worker.pid)] * 2


def test_tune_on_a_standing_worker(cli, spawn, write, models, read_until, id):
    tiers = "---\ncascade:\n  - {step: guess, score: sure, threshold: 0.99}\n  - step: last\n---"
    agent = "---\nmodel: openai:%s\noutput: {type: object}\n---\nGo."
    write({"agents/guess.md": agent % "poor", "agents/last.md": agent % "good"})
    write({"workflows/tiers.md": tiers})
    models.on("*", {"label": "yes", "sure": 0.8})
    read_until(spawn("worker", "--task-queue", id).stderr, id)
    command = ["tune", "tiers", "--cases", "cases.csv", "--field", "label", "--task-queue", id]
    for _ in range(2):
        done = cli(*command, "--agreement", "0.7", "--confidence", "0.9", "--json")
        assert done.returncode == 0, done.stderr
        assert (json.loads(done.stdout)["thresholds"], len(models.calls())) == ([0.8], 16)
