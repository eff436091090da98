"""Effects with a character that Python 3.11 escapes. A recorded run names them: leave them be."""

import os
from functools import partial

from stretto import flow, step


def did(what):
    with open(os.environ["EMOJI_LOG"], "a") as log:
        print(what, file=log)


@step
def greet(name: str) -> str:
    did("greet")
    return f"🩷 {name}"


def post(to: str, text: str) -> str:
    did(to)
    if to == "late" and os.environ.get("EMOJI_DOWN"):
        raise ConnectionError("the post office is closed")
    return to


_posts = [step(partial(post, to), name="post") for to in ("early", "late", "last")]


@flow
async def party(name: str) -> str:
    await greet.run(name)
    await greet.run(name)
    await greet.map(concurrency=52).run([f"guest {number}" for number in range(52)])
    for each in _posts:
        await each.run(name)
    return "done"
