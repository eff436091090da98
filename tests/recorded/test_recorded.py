"""Runs that were recorded once, and that today's code must still replay and resume."""

import json
import re
import socket
import zipfile
from pathlib import Path

import pytest

from stretto import connect
from stretto.client.replay import replay_export
from stretto.project import load_project

HERE = Path(__file__).parent
RECORDED = sorted([*HERE.glob("*.stretto"), *HERE.glob("format-*/*.stretto")])


@pytest.fixture(scope="module")
def steps():
    return load_project(HERE.parent / "chaos" / "project").steps


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recorded_run_replays(path, steps):
    found = await replay_export(path, steps)
    assert (found.divergences, found.skipped) == ([], [])
    assert found.replayed


@pytest.mark.parametrize(
    ("name", "called", "text"),
    [
        ("unfinished-pipeline", ["c"], "c(a(x)+b(x))"),
        ("unfinished-delegation", ["uses-a", "c"], "c(got a(x))"),
    ],
)
@pytest.mark.parametrize("folder", [".", "format-2"])
async def test_a_stored_export_resumes(
    name, called, text, folder, steps, home, models, id, tmp_path
):
    models.on("c", lambda request: f"c({request.prompt})")
    models.on("uses-a", lambda request: f"got {json.loads(request.tool_results[0])['text']}")
    async with connect(home=home, settings=models.settings, steps=steps, blobs=tmp_path) as client:
        keep = [] if folder == "." else [name.partition("-")[2]]  # the models have another URL now
        handle = await client.resume_export(HERE / folder / f"{name}.stretto", id=id, keep=keep)
        assert (await handle.result()).text == text
    assert [request.model for request in models.requests] == called


def test_recordings_say_nothing_of_the_machine_that_made_them():
    assert len(RECORDED) >= 27
    for path in HERE.rglob("*.stretto"):
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert f"@{socket.gethostname()}".encode() not in content
        assert not re.search(rb"/(tmp|home|Users|root)/|" + re.escape(bytes(HERE)), content)
