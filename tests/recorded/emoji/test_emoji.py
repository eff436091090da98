"""`unfinished.stretto` has two failed runs of `party`, by release 0.1.0 on Python 3.11."""

from pathlib import Path

from stretto import connect

HERE = Path(__file__).parent


async def test_a_newer_python_repeats_no_effect(home, id, tmp_path, monkeypatch, failure):
    monkeypatch.setenv("EMOJI_LOG", str(log := tmp_path / "log"))
    async with connect(home=home, project=HERE, blobs=tmp_path) as client:
        handle = await client.resume_export(HERE / "unfinished.stretto", id=id)
        stopped = await failure(handle.result())
        assert (stopped.error.kind, stopped.error.step) == ("changed", "party/greet")
        assert (await client.resume(id, keep=["greet"])).text == "done"
        assert (await client.resume(id)).text == "done"
    assert log.read_text() == "late\nlast\n"
