"""The floor: a hand-tuned Temporal fan-out, in children of 250 rows with 50 in flight each.

`batch_bare.py ADDRESS` is the worker, and `batch_bare.py ADDRESS ROWS SLOTS` runs a batch on it.
It has no heartbeats, budget, resume or progress, and reads and writes no rows: it makes them up.
"""

import asyncio
import json
import os
import sys
import uuid
from datetime import timedelta

import aiohttp
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

QUEUE, SHARD, SLOTS = "bare", 250, 50


class Model:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"

    @activity.defn
    async def ask(self, prompt):  # without hints, the SDK skips its checks of each value
        messages = [{"role": "system", "content": "Triage."}, {"role": "user", "content": prompt}]
        body = {"model": "small", "messages": messages, "stream": True}
        body["stream_options"] = {"include_usage": True}
        text = ""
        async with self._session.post(self._url, json=body, raise_for_status=True) as response:
            async for line in response.content:
                for choice in json.loads(line[5:])["choices"] if line[:7] == b"data: {" else ():
                    text += choice["delta"].get("content") or ""
        return text


@workflow.defn(sandboxed=False)
class Shard:
    @workflow.run
    async def run(self, first: int, last: int) -> int:
        rows, minute = iter(range(first, last)), timedelta(minutes=1)

        async def lane() -> int:
            answered = 0
            for row in rows:
                prompt = json.dumps({"id": f"T-{row}", "text": f"Ticket number {row}"})
                text = await workflow.execute_activity("ask", prompt, start_to_close_timeout=minute)
                answered += prompt in text
            return answered

        return sum(await asyncio.gather(*(lane() for _ in range(SLOTS))))


@workflow.defn(sandboxed=False)
class Batch:
    @workflow.run
    async def run(self, rows: int, slots: int) -> int:
        firsts = iter(range(0, rows, SHARD))

        async def lane() -> int:
            answered = 0
            for first in firsts:
                span = [first, min(rows, first + SHARD)]
                answered += await workflow.execute_child_workflow(Shard.run, args=span)
            return answered

        return sum(await asyncio.gather(*(lane() for _ in range(max(1, slots // SLOTS)))))


async def main(address: str, *job: str) -> None:
    client = await Client.connect(address)
    if job:
        options = {"id": f"bare-{uuid.uuid4()}", "task_queue": QUEUE}
        print(await client.execute_workflow("Batch", args=list(map(int, job)), **options))
        return
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await Worker(
            client,
            task_queue=QUEUE,
            workflows=[Batch, Shard],
            activities=[Model(session).ask],
            max_concurrent_activities=2000,
            max_eager_activity_reservations_per_workflow_task=500,
        ).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
