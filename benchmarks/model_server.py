"""The scripted model server, as a process. Each line on stdin gets the calls since the last.

That line also sets the pace of the `quick` and `tools` models, until the next.
"""

import gc
import json
import random
import sys

from entrants.protocol import TOOL_TURNS

from stretto.testing import Fail, Models, Request, Say, Stall, Use

pace: dict[str, float] = {}
"""Seconds of `delay` before an answer, or of `streaming` it."""


def echo(request: Request) -> str:
    return f"{request.instructions}({request.prompt})"


def quick(request: Request) -> Say:
    if gap := pace.get("streaming", 0) / 40:
        return Say(echo(request), delay=gap, chunks=40, chunk_delay=gap)
    return Say(echo(request), delay=pace.get("delay", 0))


def read_pages(request: Request) -> list[Say | Use] | Say:
    """A prompt that is a number asks for that many turns."""
    pages = [text for role, text in request.messages if role == "tool"]
    request.body.pop("messages")  # or the log would hold each transcript thirty times
    request.messages.clear()
    delay = pace.get("delay", 0)
    if len(pages) < (int(request.prompt) if len(request.prompt) < 5 else TOOL_TURNS):
        return [Say(delay=delay), Use("read_page", {"number": len(pages)})]
    whole = sum(len(text) == 4096 for text in pages)
    return Say(f"read {whole} pages for {request.prompt}", delay=delay)


def delegate(request: Request) -> list[Use] | str:
    if request.tool_results:
        return f"{sum('completed' in text for text in request.tool_results)} done"
    return [Use(request.tools[0], {"input": f"part {n}"}) for n in range(int(request.prompt))]


def call_tool(request: Request) -> Use | str:
    made = sum(role == "tool" and text == "hello" for role, text in request.messages)
    if made < int(request.prompt):
        return Use(request.tools[0], {"text": "hello"})
    return f"{made} done"


def items(request: Request) -> Say:
    return Say({"value": [{"number": n, "text": "item"} for n in range(int(request.prompt))]})


def main() -> None:
    with Models(strict=False) as models:
        models.on("quick", quick)
        models.on("steady", Say("done", delay=0.2))
        models.on("slow", lambda request: Say(echo(request), delay=1))
        # At any point between two heartbeats.
        models.on("winner", lambda request: Say(echo(request), delay=random.uniform(0.5, 0.75)))
        models.on("loser", Stall("thinking"))
        models.on("down", Fail(503))
        models.on("tools", read_pages)
        models.on("boss", delegate)
        models.on("caller", call_tool)
        models.on("lister", items)
        gc.freeze()
        print(json.dumps(models.env), flush=True)
        for line in sys.stdin:
            pace.clear()
            pace.update(json.loads(line))
            calls = [(call.model, call.ended_at) for call in models.requests]
            del models.requests[: len(calls)]
            print(json.dumps(calls), flush=True)


if __name__ == "__main__":
    main()
