import pytest

from stretto import Agent, RunFailed, flow
from stretto.client.replay import replay_export
from stretto.testing import Fail, Stall, Use

a, b = Agent("a", model="openai:a"), Agent("b", model="openai:b")
today = {}


@flow
async def fickle(text: str) -> str:
    for agent in today["calls"]:
        text = (await agent.run(text)).text
    if today.get("fails"):
        raise KeyError("gone")
    return text + today.get("suffix", "")


@pytest.fixture(autouse=True)
def as_recorded(models):
    today.clear()
    today["calls"] = [a, b]
    models.on("a", "A").on("b", "B")


async def test_unchanged_code_replays_without_a_call(client, models, id, tmp_path):
    await client.run(fickle, "x" * 2_000_000, id=id)
    await client.export(id, tmp_path / "run")
    for found in (await client.replay(id), await replay_export(tmp_path / "run")):
        assert (found.replayed, found.divergences) == (1, [])
    assert len(models.requests) == 2


@pytest.mark.parametrize(
    ("change", "path", "message"),
    [
        ({"calls": [b, a]}, "fickle/a", "today's code calls fickle/b"),
        ({"calls": [a]}, "fickle/b", "ends without it"),
        ({"calls": [a, b, a]}, "fickle/a", "the history has none"),
        ({"calls": [a, b.using(model="openai:c")]}, "fickle/b", "another definition or input"),
        ({"fails": True}, "fickle", "KeyError"),
        ({"suffix": "!"}, "fickle", "gives 'B!'"),
    ],
)
async def test_a_replay_names_where_a_flow_diverged(client, id, change, path, message):
    await client.run(fickle, "x", id=id)
    today.update(change)
    [divergence] = (await client.replay(id)).divergences
    assert divergence.path == path
    assert message in divergence.message


async def test_a_failed_run_replays_to_the_same_failure(client, models, id):
    today["fails"] = True
    with pytest.raises(RunFailed):
        await client.run(fickle, "x", id=id)
    assert (await client.replay(id)).divergences == []
    today["fails"] = False
    assert "failed then" in (await client.replay(id)).divergences[0].message
    models.on("b", Fail(401))
    with pytest.raises(RunFailed):
        await client.run(fickle, "x", id=f"{id}-b")
    assert (await client.replay(f"{id}-b")).divergences == []


async def test_open_and_cancelled_runs_replay_as_far_as_they_went(client, models, id):
    models.on("b", Stall())
    handle = await client.start(fickle, "x", id=id)
    await models.wait_for(lambda: models.calls("b"))
    assert (await client.replay(id)).divergences == []
    today["calls"] = [b]
    assert (await client.replay(id)).divergences[0].path == "fickle/a"
    today["calls"] = [a, b]
    await handle.cancel()
    with pytest.raises(RunFailed):
        await handle.result()
    assert (await client.replay(id)).divergences == []


async def test_a_replay_reaches_into_delegates(client, models, id):
    boss = Agent("boss", model="openai:boss", tools=[fickle.as_tool(approval=False)])
    models.on("boss", Use("fickle", {"input": "x"}), "done")
    await client.run(boss, "go", id=id)
    today["calls"] = [b]
    found = await client.replay(id)
    assert found.replayed == 2
    assert [each.path for each in found.divergences] == ["boss/fickle/a"]
