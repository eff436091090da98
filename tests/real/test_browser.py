"""Temporal's web UI in Chromium, through the local server's gate and codec endpoint."""

import asyncio
import base64
import itertools
import os
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest

from stretto import Agent, connect, flow
from stretto.workers.local_server.server import stop_server

PROMPT = " ".join(f"ask{number:05}" for number in range(2300))
ANSWER = " ".join(f"say{number:05}" for number in range(2300))
OPEN = """[...document.querySelectorAll("[data-testid=event-summary-row]")]
    .filter((row) => row.innerText.includes("Activity")).map((row) => row.click()).length"""
# Each payload is in an editor that draws only the lines in view, so ask it for its whole text.
SHOWN = """[document.body.innerText, ...[...document.querySelectorAll(".cm-content")].map(
    (editor) => (editor.cmView ?? editor.cmTile).view.state.doc.toString())].join(" ")"""


@asynccontextmanager
async def page(chromium, profile, url, eventually):
    """Gives a function that evaluates JavaScript there."""
    options = ["--headless", "--no-sandbox", "--window-size=1600,1200", "--remote-debugging-port=0"]
    command = [chromium, *options, f"--user-data-dir={profile}", url]
    browser = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    numbers, notice = itertools.count(), profile / "DevToolsActivePort"

    async def tabs():
        if notice.exists() and (port := notice.read_text().partition("\n")[0]):
            listed = await (await session.get(f"http://127.0.0.1:{port}/json")).json()
            return [tab for tab in listed if tab["type"] == "page"]
        return None

    async def evaluate(code):
        order = {"id": next(numbers), "method": "Runtime.evaluate", "params": {"expression": code}}
        await tab.send_json(order)
        return (await tab.receive_json()).get("result", {}).get("result", {}).get("value")

    try:
        async with aiohttp.ClientSession() as session:
            tab = await session.ws_connect((await eventually(tabs))[0]["webSocketDebuggerUrl"])
            yield evaluate
    finally:
        browser.terminate()
        browser.wait()


@pytest.mark.parametrize(
    "key", ["", base64.b64encode(os.urandom(32)).decode()], ids=["plain", "sealed"]
)
async def test_the_whole_prompt_and_answer_of_a_large_call_can_be_read(
    offline, component, models, eventually, tmp_path, monkeypatch, key
):
    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", key)
    models.on("a", ANSWER)
    agent = Agent("a", model="openai:a")

    # The run's own input and result are short, so the page can have these only from the call.
    @flow
    async def job(_):
        return len((await agent.run(PROMPT)).text)

    try:
        async with connect(home=tmp_path / "home", settings=models.settings) as client:
            handle = await client.start(job, "go")
            await handle.result()
        url = f"{handle.url}/{handle.run_id}/history"
        async with page(component("chromium"), tmp_path / "profile", url, eventually) as evaluate:

            async def opened():
                return await evaluate(OPEN)

            async def read():
                await asyncio.sleep(0.3)
                shown = await evaluate(SHOWN) or ""
                return PROMPT in shown and ANSWER in shown

            await eventually(opened)
            await eventually(read)
    finally:
        await asyncio.to_thread(stop_server, tmp_path / "home")
