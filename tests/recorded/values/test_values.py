"""`unfinished.stretto` is a run of `values` by release 0.1.0, whose last call was refused."""

from pathlib import Path

from stretto import connect
from stretto.project import load_project

HERE = Path(__file__).parent


async def test_values_recorded_in_format_1_are_not_paid_for_again(home, models, id, tmp_path):
    models.on("last", "done")
    steps = load_project(HERE).steps
    async with connect(home=home, settings=models.settings, steps=steps, blobs=tmp_path) as client:
        handle = await client.resume_export(HERE / "unfinished.stretto", id=id)
        assert (await handle.result()).text == "done"
        calls = [event.path async for event in handle.events() if event.type == "call_started"]
    assert calls == ["values/last"]
