import base64

from stretto import Agent, connect
from stretto.core.data.settings import Provider, Settings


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
