"""One agent's many tool turns in a small window, while its worker is killed twice.

`python benchmarks/long_agent.py [TURNS]`. Exits with 1 if a call was repeated or a fact was lost.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from stretto import connect
from stretto.testing import Models, Use
from stretto.workers.local_server.server import ensure_server, stop_server

FACT = "The door code is 4242."
PROJECT = {
    "agents/reader.md": "---\nmodel: openai:m\ntools: [page]\nmax_turns: 99999\n---\nRead.",
    "steps.py": "from stretto import step\n@step\ndef page(n: int) -> str:\n"
    "    with open('pages', 'a') as log:\n        print(n, file=log)\n"
    "    return f'page {n} '.ljust(1000, 'x')\n",
    "stretto.toml": '[prices."openai:m"]\ninput = 1\noutput = 1\ncontext_window = 16000\n',
}


async def trial(turns, folder, models):
    asked, memory, loop = Counter(), {}, asyncio.get_running_loop()

    def start_worker():
        command = [sys.executable, "-P", "-m", "stretto", "worker", "--task-queue", "long"]
        environment = {**os.environ, **models.env, "STRETTO_HOME": str(folder / "home")}
        return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL)

    async def reply(request):
        nonlocal worker
        del models.requests[:-2]
        if request.instructions.startswith("Summarise"):
            return "Pages were read."
        said = "".join(message.text for message in request.messages)
        turn = max(map(int, re.findall(r"page (\d+) x", said)), default=0) + 1
        asked[turn] += 1
        if turn % (turns // 10) == 0:
            memory[turn] = psutil.Process(worker.pid).memory_info().rss // 2**20
        if turn == 10 and asked[turn] == 1:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(handle.send(FACT), loop))
        if turn in kills and asked[turn] == 1:  # before this request has its answer
            worker.kill()
            worker.wait()
            worker = start_worker()
        return Use("page", {"n": turn}) if turn <= turns else str(FACT in said)

    kills, worker, began = {turns // 4 + 1, turns // 2 + 1}, start_worker(), time.monotonic()
    models.limit("m", window=16_000).on("m", reply)
    try:
        async with connect(home=folder / "home", task_queue="long") as client:
            handle = await client.start("reader", "Read on.", id="long")
            result = await handle.result()
            histories = [run async for run in client.temporal.list_workflows()]
    finally:
        worker.kill()
    pages = Counter((folder / "pages").read_text().split())
    return {
        "turns": len(pages),
        "seconds": round(time.monotonic() - began),
        "histories": len(histories),
        "knows_the_fact": result.text == "True",
        "repeated": sum(pages.values())
        + sum(asked.values())
        - len(pages)
        - len(asked)
        - len(kills),
        "worker_mb_by_turn": memory,
    }


with tempfile.TemporaryDirectory() as temporary, Models() as scripted:
    for name, text in PROJECT.items():
        Path(temporary, name).parent.mkdir(exist_ok=True)
        Path(temporary, name).write_text(text)
    ensure_server(Path(temporary, "home"))
    try:
        wanted = int(sys.argv[1]) if sys.argv[1:] else 3000
        report = asyncio.run(trial(wanted, Path(temporary), scripted))
    finally:
        stop_server(Path(temporary, "home"))
print(json.dumps(report))
sys.exit(bool(report["repeated"]) or not report["knows_the_fact"])
