"""The scripted model server, as a process. Each line on stdin gets the calls since the last."""

import gc
import json
import random
import sys

from entrants.protocol import TOOL_TURNS

from stretto.testing import Fail, Models, Request, Say, Stall, Use


def echo(request: Request) -> str:
    return f"{request.instructions}({request.prompt})"


def read_pages(request: Request) -> Use | str:
    """A prompt that is a number asks for that many turns."""
    pages = [text for role, text in request.messages if role == "tool"]
    request.body.pop("messages")  # or the log would hold each transcript thirty times
    request.messages.clear()
    if len(pages) < (int(request.prompt) if len(request.prompt) < 5 else TOOL_TURNS):
        return Use("read_page", {"number": len(pages)})
    return f"read {sum(len(text) == 4096 for text in pages)} pages for {request.prompt}"


def delegate(request: Request) -> list[Use] | str:
    if request.tool_results:
        return f"{sum('completed' in text for text in request.tool_results)} done"
    return [Use(request.tools[0], {"input": f"part {n}"}) for n in range(int(request.prompt))]


def main() -> None:
    with Models(strict=False) as models:
        models.on("quick", echo)
        models.on("steady", Say("done", delay=0.2))
        models.on("slow", lambda request: Say(echo(request), delay=1))
        # At any point between two heartbeats.
        models.on("winner", lambda request: Say(echo(request), delay=random.uniform(0.5, 0.75)))
        models.on("loser", Stall("thinking"))
        models.on("down", Fail(503))
        models.on("tools", read_pages)
        models.on("boss", delegate)
        gc.freeze()
        print(json.dumps(models.env), flush=True)
        for _ in sys.stdin:
            calls = [(call.model, call.ended_at) for call in models.requests]
            del models.requests[: len(calls)]
            print(json.dumps(calls), flush=True)


if __name__ == "__main__":
    main()
