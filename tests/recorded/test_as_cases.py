"""Runs that format 1 stored, as the cases of an evaluation."""

from pathlib import Path

import pytest

from stretto import Agent, UsageError, connect
from stretto.core.data.values import Value
from stretto.core.wire.runs import RunRequest

SHOP = Path(__file__).parent / "shop"


async def test_one_that_was_never_resumed_is_not_paid_for_again(client, models, id):
    models.on("old", "yes").on("new", "no")
    ask = Agent("ask", model="openai:old")
    request = RunRequest(stretto=1, name="ask", plan=ask.plan, value=Value.of("Well?"))
    await (await client.launcher.launch(id, request, ask, None)).result()
    both = ["openai:old", "openai:new"]
    found = await client.evaluate(ask, runs=[id], models=both, id=f"{id}-eval")
    assert [each.score for each in found.variants] == [1, 0]
    assert [call.model for call in models.calls()] == ["old", "new"]


@pytest.mark.slow
async def test_their_calls_are_free_and_their_effects_need_leave(
    home, models, id, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHOP_LOG", str(log := tmp_path / "log"))
    models.on("*", {"item": "hat"})
    async with connect(home=home, project=SHOP, settings=models.settings, blobs=tmp_path) as client:
        await (await client.resume_export(SHOP / "answered.stretto", id=id)).result()
        options = {"runs": [id], "id": f"{id}-eval", "on_approval": lambda request: True}
        [same] = (await client.evaluate("shop", **options)).variants
        assert (same.score, models.requests) == (1, [])
        with pytest.raises(UsageError, match="--allow shop/charge"):
            await client.evaluate("shop", models=["openai:other"], **options)
        assert log.read_text() == "ship\n"
        await client.evaluate("shop", models=["openai:other"], allow=["shop"], **options)
    assert log.read_text() == "ship\ncharge\nship\n"
