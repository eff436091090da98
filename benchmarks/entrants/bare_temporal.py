"""The floor: hand-tuned Temporal with no agent logic.

Ordinary activities, eager start, eager activities, no sandbox, no heartbeats, and the streamed
request that Stretto makes, sent straight through aiohttp.
"""

import asyncio
import json
import os
from datetime import timedelta
from typing import Any

import aiohttp
from on_temporal import serve
from protocol import REVIEWERS, WIDTH, page, rows
from temporalio import activity, workflow

URL = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
TOOL = {"name": "read_page", "parameters": {"properties": {"number": {"type": "integer"}}}}


class Model:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    @activity.defn
    async def complete(self, body):  # without hints, the SDK skips its checks of each value
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text, call = "", None
        async with self._session.post(URL, json=body, raise_for_status=True) as response:
            async for line in response.content:
                for choice in json.loads(line[5:])["choices"] if line[:7] == b"data: {" else ():
                    text += choice["delta"].get("content") or ""
                    for piece in choice["delta"].get("tool_calls") or ():
                        if call:
                            call["function"]["arguments"] += piece["function"]["arguments"]
                        call = call or piece
        return {"role": "assistant", "content": text, "tool_calls": [call] if call else None}


@activity.defn
async def read_page(number: int) -> str:
    return page(number)


async def perform(name: str, argument: Any) -> Any:
    minute = timedelta(minutes=1)
    return await workflow.execute_activity(name, argument, start_to_close_timeout=minute)


def opening(name: str, model: str, prompt: str) -> dict[str, Any]:
    messages = [{"role": "system", "content": name}, {"role": "user", "content": prompt}]
    return {"model": model, "messages": messages}


async def ask(name: str, model: str, prompt: str) -> str:
    return str((await perform("complete", opening(name, model, prompt)))["content"])


async def review(model: str, text: str) -> str:
    reviews = await asyncio.gather(*(ask(name, model, text) for name in REVIEWERS))
    changes = await ask("synthesiser", model, "\n".join(reviews))
    return await ask("editor", model, f"{text}\n{changes}")


@workflow.defn(sandboxed=False)
class Call:
    @workflow.run
    async def run(self, text: str) -> str:
        return await ask("assistant", "quick", text)


@workflow.defn(sandboxed=False)
class Review:
    @workflow.run
    async def run(self, text: str) -> str:
        return await review("quick", text)


@workflow.defn(sandboxed=False)
class SlowReview:
    @workflow.run
    async def run(self, text: str) -> str:
        return await review("slow", text)


@workflow.defn(sandboxed=False)
class Tools:
    @workflow.run
    async def run(self, text: str) -> str:
        body = opening("reader", "tools", text)
        body["tools"] = [{"type": "function", "function": TOOL}]
        while (said := await perform("complete", body))["tool_calls"]:
            [call] = said["tool_calls"]
            found = await perform("read_page", json.loads(call["function"]["arguments"])["number"])
            body["messages"] += said, {"role": "tool", "tool_call_id": call["id"], "content": found}
        return str(said["content"])


@workflow.defn(sandboxed=False)
class FanOut:
    @workflow.run
    async def run(self, text: str) -> list[str]:
        return await asyncio.gather(*(ask("assistant", "slow", row) for row in rows(text)))


async def main() -> None:
    jobs = [Call, Review, SlowReview, Tools, FanOut]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await serve(
            jobs,
            [],
            eager=True,
            activities=[Model(session).complete, read_page],
            max_eager_activity_reservations_per_workflow_task=WIDTH,
        )


if __name__ == "__main__":
    asyncio.run(main())
