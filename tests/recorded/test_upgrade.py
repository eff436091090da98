"""Runs of format 1 that had acted, been resumed once, and were left at an approval."""

from pathlib import Path

import pytest

from stretto import connect
from stretto.client.replay import replay_export
from stretto.project import load_project

SHOP = Path(__file__).parent / "shop"


@pytest.mark.parametrize("name", ["open-approval", "answered"])
async def test_an_open_run_replays(name):
    found = await replay_export(SHOP / f"{name}.stretto", load_project(SHOP).steps)
    assert (found.divergences, found.skipped, found.replayed > 2) == ([], [], True)


@pytest.mark.parametrize(("name", "asks"), [("open-approval", ["shop/ship"]), ("answered", [])])
async def test_nothing_is_paid_or_done_again(name, asks, home, models, id, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOG", str(log := tmp_path / "log"))
    asked = []
    async with connect(home=home, project=SHOP, settings=models.settings, blobs=tmp_path) as client:
        handle = await client.resume_export(SHOP / f"{name}.stretto", id=id)
        result = await handle.result(on_approval=lambda each: asked.append(each.path) or True)
        again = await client.resume(id)
        longer = await client.resume(id, keep=["charge"])  # a real resume, of one of format 2
    assert result.text == again.text == longer.text == "shipped: settled 51"
    assert (asked, log.read_text(), models.requests) == (asks, "ship\n", [])


async def test_a_fork_makes_no_effect_unasked(home, models, id, tmp_path, monkeypatch, failure):
    monkeypatch.setenv("SHOP_LOG", str(log := tmp_path / "log"))
    models.on("other", {"item": "hat"})
    async with connect(home=home, project=SHOP, settings=models.settings, blobs=tmp_path) as client:
        await (await client.resume_export(SHOP / "answered.stretto", id=id)).result()
        assert (await client.fork(id)).text == "shipped: settled 51"
        stopped = await failure(client.fork(id, model="openai:other"))
    assert (stopped.error.kind, stopped.error.step) == ("changed", "shop/charge")
    assert log.read_text() == "ship\n"


@pytest.mark.parametrize("choice", ["keep", "redo"])
@pytest.mark.parametrize(
    ("name", "path"), [("charge", "shop/charge"), ("refund", "shop/clerk/refund")]
)
async def test_an_effect_with_other_source_is_not_repeated_unasked(
    name, path, choice, home, models, id, tmp_path, monkeypatch, failure
):
    monkeypatch.setenv("SHOP_LOG", str(log := tmp_path / "log"))
    (project := tmp_path / "shop").mkdir()
    edited = (SHOP / "steps.py").read_text().replace(f'did("{name}")', f'did(what="{name}")')
    (project / "steps.py").write_text(edited)
    options = {"home": home, "project": project, "settings": models.settings, "blobs": tmp_path}
    async with connect(**options) as client:
        handle = await client.resume_export(SHOP / "answered.stretto", id=id)
        stopped = await failure(handle.result(on_approval=lambda _: True))
        assert (stopped.error.kind, stopped.error.step, log.exists()) == ("changed", path, False)
        assert (path, "changed") in [(s.path, s.action) for s in await client.plan_resume(id)]
        done = await client.resume(id, on_approval=lambda _: True, **{choice: [name]})
        again = await client.resume(id, from_stage="ship", on_approval=lambda _: True)
    assert done.text == again.text == "shipped: settled 51"
    assert log.read_text().split() == [name] * (choice == "redo") + ["ship", "ship"]
    assert models.requests == []
