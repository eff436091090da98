"""A model that echoes after 200 ms. Each line on stdin gets the number of calls since the last."""

import gc
import json
import sys
from collections import deque

from stretto.testing import Models, Request, Say

calls = 0


def echo(request: Request) -> Say:
    global calls
    calls += 1
    return Say(f"done: {request.prompt}", delay=0.2)


if __name__ == "__main__":
    models = Models(strict=False)
    models.requests = deque(maxlen=1)  # type: ignore[assignment]  # a full log would slow it down
    with models.on("*", echo):
        gc.freeze()
        print(json.dumps(models.env), flush=True)
        for _ in sys.stdin:
            print(json.dumps([calls]), flush=True)
            calls = 0
