"""What a run says that it saved."""

import json
import re

import pytest

from stretto import Agent, compose
from stretto.testing import Fail, Say, Use
from stretto.workflows.runtime.resume import rollover

MODEL = "anthropic:claude-sonnet-4-6"


def test_the_end_of_a_run_and_show_name_each_saving(cli, models, tmp_path, id):
    files = {
        "stretto.toml": "",
        "agents/first.md": f"---\nmodel: {MODEL}\n---\nBegin.",
        "agents/last.md": "---\nmodel: openai:gpt-5-mini\n---\nEnd.",
        "workflows/job.md": "---\nstages: [first, last]\n---\n",
        "rows.csv": "text\na\nb\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    models.on(MODEL, Say("Hi", usage=(10_000, 0, 10_000))).on("gpt-5-mini", Fail(401), "Done")
    assert cli("run", "job", "Go", "--id", id).returncode == 1
    line = "\n  Caching saved $0.0270. Resume saved $0.0030.\n"
    assert line in cli("resume", id).stderr
    assert line in cli("show", id).stdout
    shown = json.loads(cli("show", id, "--json").stdout)
    assert (shown["saved_by_resume_usd"], shown["usage"]["cached_tokens"]) == (0.003, 10_000)
    ending = cli("run", "first", "--each", "rows.csv", "--out", "out.jsonl").stderr
    assert re.search(r"cost \$0\.0060.*\n  Caching saved \$0\.0540\.\n", ending)


async def test_a_delegates_calls_count_once_however_often_the_history_is_renewed(
    client, models, failure, monkeypatch, id
):
    def note(text: str) -> str:
        return text

    def counting(request):
        made = sum(role == "tool" for role, _ in request.messages)
        return Use("note", {"text": str(made)}) if made < 12 else "Done"

    monkeypatch.setattr(rollover, "MAX_EVENTS", 100)
    boss = Agent("boss", model=MODEL, tools=[Agent("helper", model="anthropic:claude-haiku-4-5")])
    job = compose("job", boss, Agent("last", model="openai:gpt-5-mini", tools=[note]))
    models.on(MODEL, Use("helper", {"input": "Go"}), "Done").on("claude-haiku-4-5", "Helped")
    models.on("gpt-5-mini", Fail(401), counting)
    first = await failure(client.run(job, "Go", id=id))
    assert first.saved_by_resume_usd == 0 and len(models.calls("claude-haiku-4-5")) == 1
    result = await client.resume(id, job)
    assert result.saved_by_resume_usd == pytest.approx(first.usage.cost_usd)
    events = (await client.temporal.get_workflow_handle(id).fetch_history()).events
    assert events[0].workflow_execution_started_event_attributes.continued_execution_run_id
