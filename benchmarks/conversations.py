"""Conversations with approvals and questions while processes are killed, and one very long one.

`kills` exits with 1 unless every message was answered once and in order, and each refund paid once.
With `--app`, the process that is killed sends the turns and runs them, with no standing worker.
`long` times a turn's start early, late, and after its first four fifths were deleted.
"""

import argparse
import asyncio
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from stretto import Agent, connect
from stretto.testing import Models, Use
from stretto.workers.local_server.server import ensure_server, stop_server

STEPS = """\
from stretto import Agent, Context, ask, step

@step(approval=True)
def refund(order: str, ctx: Context) -> str:
    with open("refunds", "a") as log:
        print(order, ctx.idempotency_key, file=log)
    return "paid"

support = Agent("support", model="openai:m", tools=[refund, ask()])
"""
BURST = 4


def reply(request):
    """Its answer counts the messages that it saw, so one that is out of order is wrong."""
    said = [message.text for message in request.messages if message.role == "user"]
    if not request.tool_results and len(said) % 4 == 1:
        return Use("refund", {"order": said[-1]})
    if not request.tool_results and len(said) % 4 == 3:
        return Use("ask", {"input": "Which card?"})
    return " ".join([f"re {said[-1]} after {len(said) - 1}", *request.tool_results])


def decide(request):
    return "mine" if request.kind == "question" else True


async def talk(client, name, turns):
    """Goes on from wherever the conversation stands, and sends turns without waiting."""
    conversation = client.conversation(name)
    waiting = await conversation.resume()
    ended = sum(message.role == "user" for message in await conversation.messages())
    sent = max([ended, *(int(handle.id.rpartition("/")[2]) for handle in waiting)])
    while waiting or sent < turns:
        while len(waiting) < BURST and sent < turns:
            sent += 1
            waiting.append(await client.start("support", f"{name}:{sent}", conversation=name))
        await waiting.pop(0).result(on_approval=decide)


async def talk_all(options, **where):
    async with connect(**where) as client:
        await asyncio.gather(
            *(talk(client, f"c{n}", options.turns) for n in range(options.conversations))
        )


async def kills(options, folder, models):
    (folder / "steps.py").write_text(STEPS)
    models.on("m", reply)
    command = [sys.executable, "-P", "-m", "stretto", "worker", "--task-queue", "chat"]
    if options.app:
        command = [sys.executable, __file__, "app", *sys.argv[2:]]
    environment = {**os.environ, **models.env, "STRETTO_HOME": str(folder / "home")}

    def spawn():
        return subprocess.Popen(command, cwd=folder, env=environment)

    processes, chance = [spawn() for _ in range(1 if options.app else 2)], random.Random(1)
    total, killed = options.conversations * options.turns, 0
    talking = asyncio.ensure_future(
        asyncio.sleep(0)
        if options.app
        else talk_all(options, home=folder / "home", task_queue="chat")
    )
    try:
        while processes[0].poll() is None if options.app else not talking.done():
            await asyncio.sleep(0.05)
            if killed < options.kills and len(models.requests) > (
                1.5 * total * (killed + 1) / (options.kills + 1)
            ):
                victim = processes.pop(chance.randrange(len(processes)))
                victim.kill()
                victim.wait()
                processes.append(spawn())
                killed += 1
        await talking
    finally:
        for process in processes:
            process.kill()
            process.wait()
    wrong = 0
    async with connect(home=folder / "home") as client:
        for name in (f"c{n}" for n in range(options.conversations)):
            messages = await client.conversation(name).messages()
            expected = []
            for n in range(1, options.turns + 1):
                result = {1: ["paid"], 3: ["mine"]}.get(n % 4, [])
                expected += [f"{name}:{n}", *result]
                expected.append(" ".join([f"re {name}:{n} after {n - 1}", *result]))
            wrong += [message.text for message in messages if message.text] != expected
    refunds = (folder / "refunds").read_text().splitlines()
    due = options.conversations * len(range(1, options.turns + 1, 4))
    needed = total + options.conversations * len(range(1, options.turns + 1, 2))
    return {
        "turns": total,
        "kills": killed,
        "wrong_conversations": wrong,
        "refunds_due": due,
        "refund_keys": len(set(refunds)),
        "refunds_cut_off_and_sent_again": len(refunds) - len(set(refunds)),
        "model_calls_cut_off_and_sent_again": len(models.requests) - needed,
        "ok": not wrong and len(set(refunds)) == due and killed == options.kills,
    }


async def long(options, folder, models):
    agent, marks = Agent("chat", model="openai:m"), []

    def answer(request):
        del models.requests[:-1]
        marks.append(time.perf_counter())
        return "Yes."

    async def turns(name, count):
        """For each, the ms until `start` returns, and until the model has the request."""
        taken = []
        for _ in range(count):
            began = time.perf_counter()
            handle = await client.start(agent, "And?", conversation=name)
            started = time.perf_counter()
            await handle.result()
            taken.append([1000 * (started - began), 1000 * (marks[-1] - began)])
        return taken

    async def compared(label):
        """Turn for turn with a new conversation, so that both meet the same load."""
        await turns(label, 4)
        pairs = [(await turns(label, 1) + await turns("long", 1)) for _ in range(15)]
        return {
            f"{which}_{what}_ms": round(statistics.median(pair[i][j] for pair in pairs), 1)
            for i, which in enumerate(["early", "late"])
            for j, what in enumerate(["start", "request"])
        }

    models.on("m", answer)
    async with connect(home=folder / "home", settings=models.settings) as client:
        await turns("long", options.turns - 1)
        report = {"with_all_runs": await compared("a")}
        # One sweep for all, where `delete` would make one for each.
        last = await client.temporal.get_workflow_handle(
            f"long/{options.turns * 4 // 5}"
        ).describe()
        age = timedelta(seconds=time.time() - last.close_time.timestamp() - 0.01)
        report["deleted"] = len((await client.prune(age, grace=timedelta(0))).runs)
        report["after_that"] = await compared("b")
        messages = await client.conversation("long").messages()
    return report | {"ok": len(messages) == 2 * (options.turns + 29)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["kills", "long", "app"])
    parser.add_argument("--conversations", type=int, default=50)
    parser.add_argument("--turns", type=int)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--app", action="store_true")
    options = parser.parse_args()
    options.turns = options.turns or (500 if options.trial == "long" else 20)
    logging.getLogger("stretto").setLevel(logging.ERROR)
    if options.trial == "app":
        return asyncio.run(talk_all(options, project="."))
    with tempfile.TemporaryDirectory() as name, Models() as models:
        ensure_server(Path(name, "home"))
        try:
            trial = kills if options.trial == "kills" else long
            report = asyncio.run(trial(options, Path(name), models))
        finally:
            stop_server(Path(name, "home"))
    print(json.dumps(report, indent=2))
    return int(not report["ok"])


if __name__ == "__main__":
    sys.exit(main())
