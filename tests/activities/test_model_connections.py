import base64
import random

import pytest

from stretto import Agent, connect
from stretto.activities.models.sse import EventReader
from stretto.core.settings import Provider, Settings


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_events_are_the_same_however_the_stream_is_cut(end):
    lines = [
        "\ufeffdata: é\u2028😀",
        "",
        ": hello",
        "",
        "event: two",
        "data:a",
        "data:  b",
        "id: 7",
    ]
    stream = end.join([*lines, "", "data: never ended", ""]).encode()
    cuts = random.Random(1)
    for _ in range(200):
        edges = sorted({0, *cuts.sample(range(len(stream)), cuts.randrange(30))})
        pieces = [stream[a:b] for a, b in zip(edges, [*edges[1:], None], strict=True)]
        reader = EventReader()
        events = [event for piece in pieces for event in reader.feed(piece)]
        assert events == [("", "é\u2028😀"), ("two", "a\n b")]


async def test_a_call_goes_through_the_proxy_with_its_login(home, models, monkeypatch):
    models.on("m", "Hello")
    monkeypatch.setenv("no_proxy", "example.invalid")
    behind = f"localhost:{models.url.rpartition(':')[2]}"  # the server is its own proxy
    settings = Settings(providers={"far": Provider(base_url=f"http://{behind}/v1")})
    async with connect(home=home, settings=settings) as client:
        monkeypatch.setenv("http_proxy", models.url.replace("//", "//me:p%40ss@"))
        assert (await client.run(Agent("a", model="far:m"), "Hi")).text == "Hello"
    [request] = models.requests
    assert request.headers["host"] == behind
    assert (
        request.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    )
