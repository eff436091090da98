import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from pydantic import ValidationError

from stretto import Agent, RunFailed, connect
from stretto.activities import mcp
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import Blobs
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.settings import McpServer, Settings
from stretto.core.wire.calls import CallNote, McpCall, McpListing
from stretto.testing import Fail, Use

COMMAND = [sys.executable, "-IS", str(Path(__file__).with_name("mcp_server.py"))]
CANARY = "canary-5f0c1d7e9a3b4c68"


class Tools:
    """One server's tools, as a worker calls them."""

    def __init__(self, folder, **server):
        self.folder = folder
        settings = Settings(mcp={"test": McpServer(**server)}, folder=folder)
        self.services = Services(settings, Blobs(folder / "blobs"))

    def _call(self, timeout=None):
        note = CallNote(run="run", lineage="run", key="key", path="agent/tool", timeout=timeout)
        return Call(note, self.services)

    async def list(self, server="test"):
        return await mcp.list_tools(McpListing(server=server), self._call())

    async def call(self, tool, timeout=None, **arguments):
        request = McpCall(server="test", tool=tool, arguments=arguments)
        return await mcp.call_tool(request, self._call(timeout))

    async def text(self, tool, **arguments):
        return (await self.call(tool, **arguments)).output

    def received(self):
        log = self.folder / "calls.log"
        return log.read_text().split() if log.exists() else []


@pytest.fixture
async def configure(tmp_path):
    made = []

    def configure(**server):
        made.append(Tools(tmp_path, **({} if "url" in server else {"command": COMMAND}) | server))
        return made[-1]

    yield configure
    for tools in made:
        await tools.services.aclose()


@pytest.fixture
def http_server(tmp_path):
    with ExitStack() as stack:

        def start(port=0):
            command = [*COMMAND, "http", str(port)]
            server = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
            stack.enter_context(server)
            stack.callback(server.kill)
            server.port = int(server.stdout.readline())
            server.url = f"http://127.0.0.1:{server.port}"
            return server

        yield start


@pytest.fixture(params=["stdio", "http"])
def tools(request, configure, http_server):
    return configure() if request.param == "stdio" else configure(url=f"{http_server().url}/mcp")


async def until(condition):
    async with asyncio.timeout(15):
        while not condition():
            await asyncio.sleep(0.01)


async def test_every_tool_of_two_pages_is_listed_once(tools):
    listing = await tools.list()
    names = [tool.name for tool in listing.tools]
    assert names == ["echo", "fail", "pid", "die", "picture", "dotted.name"]
    assert listing.tools[0].parameters["properties"] == {"text": {"type": "string"}}
    assert (listing.gated, listing.read_only) == ([], ["pid"])


async def test_a_list_that_never_ends_is_an_error(configure):
    with pytest.raises(StepError, match="still listing tools"):
        await configure(command=[*COMMAND, "endless"]).list()


async def test_the_approval_setting_gates_every_tool(configure):
    listing = await configure(approval=True).list()
    assert listing.gated == [tool.name for tool in listing.tools]


async def test_calls_run_side_by_side_on_one_warm_server(tools):
    waiting = asyncio.create_task(tools.text("wait"))
    assert len(set(await asyncio.gather(*(tools.text("pid") for _ in range(4))))) == 1
    assert not waiting.done()
    (tools.folder / "go").touch()
    assert await waiting == "waited"


@pytest.mark.parametrize("tool, reason", [("fail", "no luck"), ("missing", "unknown tool missing")])
async def test_a_tools_error_is_final_and_costs_one_call(tools, tool, reason):
    with pytest.raises(StepError, match=reason) as caught:
        await tools.call(tool)
    assert not caught.value.transient
    assert tools.received() == [tool]


async def test_a_large_result_arrives_whole(tools):
    assert len(await tools.text("large")) == 2_000_000


async def test_images_and_resources_become_stored_files(configure):
    tools = configure()
    [image] = (await tools.call("picture")).files
    assert (image.media_type, image.read_bytes()) == ("image/png", b"\x89PNG")
    assert image.path.endswith("/image.png") and not image.unstored
    result = await tools.call(
        "return",
        content=[
            {"type": "resource", "resource": {"uri": "file:///a/..%2F..%2Fn.md", "text": "one"}},
            {"type": "resource", "resource": {"uri": "file:///b/n.md", "blob": "dHdv"}},
            {"type": "resource_link", "name": "more", "uri": "file:///more"},
        ],
    )
    assert [file.read_text() for file in result.files] == ["one", "two"]
    assert [file.path.split("/")[1:] for file in result.files] == [["n.md"], ["n.md"]]
    assert len({file.path for file in result.files}) == 2
    assert "file:///more" in result.output


@pytest.mark.parametrize(
    "texts, structured, told",
    [
        ([], {"n": 1}, '{"n":1}'),
        ([], {"result": []}, '{"result":[]}'),
        (["Found 2 orders."], {"ids": [71, 72]}, 'Found 2 orders.\n{"ids":[71,72]}'),
        (["Done."], {"result": 7}, 'Done.\n{"result":7}'),
        (['{"b": 2, "a": 1}'], {"a": 1, "b": 2}, '{"b": 2, "a": 1}'),
        (["5"], {"result": 5}, "5"),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
async def test_structured_content_is_told_unless_the_text_holds_it(
    configure, texts, structured, told
):
    content = [{"type": "text", "text": text} for text in texts]
    assert await configure().text("return", content=content, structuredContent=structured) == told


async def test_a_variable_has_its_value_or_else_its_default(configure, monkeypatch):
    monkeypatch.setenv("SET", "given")
    env = {"A": "${SET:-x}", "B": "${UNSET:-./data}", "C": "<${UNSET:-}>", "D": "$${SET:-x}"}
    env |= {"E": "${UNSET:-${SET}}", "F": '${UNSET:-{"a":1}}'}
    tools = configure(command=[f"${{UNSET:-{COMMAND[0]}}}", *COMMAND[1:]], env=env)
    seen = json.loads(await tools.text("surroundings"))["env"]
    assert [seen[name] for name in env] == [
        "given",
        "./data",
        "<>",
        "${SET:-x}",
        "given",
        '{"a":1}',
    ]


async def test_a_redirect_within_the_server_is_followed(configure, http_server):
    assert await configure(url=f"{http_server().url}/mcp/").text("echo", text="hi") == "hi"


EITHER = {
    "type": "object",
    "anyOf": [
        {
            "properties": {"id": {"type": "integer"}},
            "required": ["id"],
            "additionalProperties": False,
        },
        {
            "properties": {"email": {"type": "string"}},
            "required": ["email"],
            "additionalProperties": False,
        },
    ],
}


async def test_arguments_are_checked_against_the_schema_as_it_is_now(configure, tmp_path):
    tools, schema = configure(), tmp_path / "echo.schema.json"
    schema.write_text(json.dumps(EITHER))
    with pytest.raises(StepError, match="'email' is a required property"):
        await tools.call("echo", name="Ann")
    assert tools.received() == []
    assert await tools.text("echo", id=7, email=None) == '{"id": 7}'
    schema.write_text(json.dumps({"type": "object"}))
    assert await tools.text("echo", name=None) == '{"name": null}'


@pytest.mark.parametrize("field", [{"pattern": "\\p{L}"}, {"$ref": "#/nowhere"}, {"type": "text"}])
async def test_a_schema_that_cannot_be_applied_is_left_to_the_server(configure, tmp_path, field):
    schema = {"type": "object", "properties": {"text": field}}
    (tmp_path / "echo.schema.json").write_text(json.dumps(schema))
    assert await configure().text("echo", text="hi") == "hi"


async def test_a_server_that_dies_mid_call_gives_an_error_and_is_restarted(configure):
    tools = configure(env={"API_TOKEN": CANARY})
    first = await tools.text("pid")
    with pytest.raises(TransientError, match=r"(?s)went away.*out of memory \[secret\]"):
        await tools.call("die")
    assert await tools.text("pid") != first
    assert tools.received() == ["pid", "die", "pid"]


async def test_a_server_that_died_between_calls_is_restarted_unnoticed(configure):
    tools = configure()
    server = psutil.Process(int(await tools.text("pid")))
    [session] = (t for t in asyncio.all_tasks() if t.get_coro().__qualname__ == "Connection._live")
    server.kill()
    await session  # a call sent in the instant of the death may have reached the server
    assert await tools.text("echo", text="back") == "back"


async def test_an_http_server_that_restarts_gets_a_new_session(configure, http_server):
    server = http_server()
    tools = configure(url=f"{server.url}/mcp")
    with pytest.raises(TransientError, match="went away"):
        await tools.call("die")
    server.wait()
    with pytest.raises(TransientError, match="can't be reached"):
        await tools.call("pid")
    restarted = http_server(server.port)
    assert await tools.text("pid") == str(restarted.pid)
    assert tools.received() == ["die", "pid"]


@pytest.mark.parametrize(
    "status, kind", [(401, "auth"), (404, "config"), (429, "rate_limit"), (503, "overloaded")]
)
async def test_an_http_refusal_is_classified(configure, http_server, status, kind):
    with pytest.raises(StepError, match=str(status)) as caught:
        await configure(url=f"{http_server().url}/{status}").list()
    assert caught.value.kind == kind


async def test_a_timeout_or_a_cancel_leaves_the_server_usable(tools):
    first = await tools.text("pid")
    with pytest.raises(TransientError, match="timeout"):
        await tools.call("wait", timeout=0.05)
    waiting = asyncio.create_task(tools.call("wait"))
    await until(lambda: tools.received().count("wait") == 2)
    waiting.cancel()
    assert await tools.text("pid") == first


async def test_a_silent_call_ends_by_itself(configure):
    with pytest.raises(TransientError, match="Raise its stall_timeout"):
        await configure(stall_timeout=0.05).call("wait")


async def test_cancelling_the_call_that_started_a_server_spares_the_others(configure):
    tools = configure()
    first, second = (asyncio.create_task(tools.text("echo", text=word)) for word in "ab")
    await until(lambda: any(c.cwd() == str(tools.folder) for c in psutil.Process().children()))
    first.cancel()
    assert await second == "b"


@pytest.mark.parametrize(
    "server, message",
    [
        ({"command": ["no-such-server --stdio"]}, "can't find a program"),
        ({"command": ["sh", "-c", "echo bad flag >&2"]}, "(?s)exited as it started.*bad flag"),
        ({"env": {"KEY": "${NEVER_SET}"}}, "Set NEVER_SET"),
        ({"url": "example"}, "must start with http"),
    ],
)
async def test_a_wrong_setting_is_named(configure, server, message):
    with pytest.raises(StepError, match=message) as caught:
        await configure(**server).list()
    assert caught.value.kind == "config"


async def test_an_unknown_server_gets_a_suggestion(configure):
    with pytest.raises(StepError, match='Did you mean "test"'):
        await configure().list("tests")


@pytest.mark.parametrize("fields", [{}, {"command": ["a"], "url": "b"}])
def test_a_server_has_a_command_or_a_url(fields):
    with pytest.raises(ValidationError, match="either a command or a url"):
        McpServer(**fields)


async def test_a_server_that_never_answers_times_out(configure):
    tools = configure(command=["sh", "-c", "echo stuck >&2; cat >/dev/null"], connect_timeout=0.5)
    with pytest.raises(TransientError, match=r"not ready in 0\.5 s"):
        await tools.list()


async def test_a_server_sees_only_what_it_is_given(configure, monkeypatch):
    for name, value in {"OPENAI_API_KEY": "private", "REGION": "eu", "MY_TOKEN": CANARY}.items():
        monkeypatch.setenv(name, value)
    tools = configure(env={"API_TOKEN": "${MY_TOKEN}"}, pass_env=["REGION"])
    seen = json.loads(await tools.text("surroundings"))
    assert seen["cwd"] == str(tools.folder)
    assert (seen["env"]["REGION"], seen["env"]["API_TOKEN"]) == ("eu", "[secret]")
    assert not {"OPENAI_API_KEY", "MY_TOKEN"} & seen["env"].keys()
    with pytest.raises(StepError, match=r"no luck\[secret\]"):
        await tools.call("fail")


async def test_a_header_that_is_echoed_stays_secret(configure, http_server, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", CANARY)
    headers = {"Authorization": "Bearer ${MY_TOKEN}"}
    tools = configure(url=f"{http_server().url}/mcp", headers=headers)
    assert json.loads(await tools.text("surroundings"))["auth"] == "[secret]"


async def test_a_noisy_server_works_and_stays_off_the_terminal(configure, capfd):
    assert await configure().text("noise") == "quiet"
    assert capfd.readouterr() == ("", "")


async def test_no_server_outlives_a_stopped_worker(configure):
    tools = configure(command=[*COMMAND, "stubborn"])
    pid = int(await tools.text("pid"))
    await tools.services.aclose()
    assert not psutil.pid_exists(pid)


async def test_no_server_outlives_a_killed_worker(tmp_path):
    server = [*COMMAND, "stubborn"]
    program = f"""
import asyncio, pathlib, runpy
async def main():
    tools = runpy.run_path({__file__!r})["Tools"](pathlib.Path.cwd(), command={server})
    print(await tools.text("pid"), flush=True)
    await asyncio.sleep(60)
asyncio.run(main())
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as worker:
        pid = int(worker.stdout.readline())
        worker.kill()
    await until(lambda: not psutil.pid_exists(pid))


async def test_a_server_of_the_official_library_keeps_a_slow_call_alive_with_progress(configure):
    program = """
import asyncio
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("sums")
@server.tool()
async def add(a: int, b: int, context: Context) -> int:
    "Add two numbers."
    for done in range(24):
        await context.report_progress(done)
        await asyncio.sleep(0.05)
    return a + b
server.run()
"""
    tools = configure(command=[sys.executable, "-c", program], stall_timeout=1)
    assert [tool.description for tool in (await tools.list()).tools] == ["Add two numbers."]
    assert await tools.text("add", a=2, b=3) == "5"
    with pytest.raises(StepError, match="a: 'two' is not of type 'integer'"):
        await tools.call("add", a="two", b=3)


@pytest.fixture
def serving(home, models, tmp_path):
    def serving(**server):
        changes = {"mcp": {"test": McpServer(**{"command": COMMAND} | server)}, "folder": tmp_path}
        return connect(home=home, settings=models.settings.model_copy(update=changes))

    return serving


user = Agent("user", model="openai:user", tools=["mcp:test"])


async def test_a_model_sees_results_errors_and_a_dead_server(serving, models, tmp_path):
    uses = [Use("fail"), Use("die"), Use("dotted_name", {"text": "hi"}), Use("picture")]
    models.on("user", *uses, "done")
    async with serving() as client:
        result = await client.run(user, "go")
    assert [call.is_error for call in result.tool_calls] == [True, True, False, False]
    _, failed, died, echoed, shown = models.requests
    assert "no luck" in failed.tool_results[0] and "went away" in died.tool_results[0]
    assert echoed.tool_results == ["hi"]
    assert "data:image/png;base64" in json.dumps(shown.body)
    assert (tmp_path / "calls.log").read_text().split() == ["fail", "die", "dotted.name", "picture"]


async def test_a_resumed_run_repeats_no_tool_call(serving, models, tmp_path, id):
    models.on("user", [Use("echo", {"text": "hi"}), Use("fail")], Fail(401), "done")
    async with serving() as client:
        with pytest.raises(RunFailed):
            await client.run(user, "go", id=id)
        assert (await client.resume(id, user)).text == "done"
    assert sorted((tmp_path / "calls.log").read_text().split()) == ["echo", "fail"]


async def test_a_denied_call_never_reaches_the_server(serving, models, tmp_path):
    models.on("user", Use("echo", {"text": "hi"}), "done")
    async with serving(approval=True) as client:
        result = await client.run(user, "go", on_approval=lambda request: False)
    assert result.tool_calls[0].is_error
    assert not (tmp_path / "calls.log").exists()


async def test_an_edited_call_reaches_the_server_as_it_was_approved(serving, models, eventually):
    models.on("user", Use("echo", {"text": "hi"}), "done")
    async with serving(approval=True) as client:
        handle = await client.start(user, "go")
        [request] = await eventually(handle.approvals)
        await handle.approve(request, input={"text": "bye"})
        [call] = (await handle.result()).tool_calls
    assert call.result.endswith("approving it.\n\nbye")


async def test_a_server_that_cannot_start_fails_the_agent_before_any_model_call(serving, models):
    async with serving(command=["no-such-server"]) as client:
        with pytest.raises(RunFailed, match="can't find a program"):
            await client.run(user, "go")
    assert models.requests == []


@pytest.mark.parametrize("api", ["openai", "openai-responses", "anthropic"])
async def test_a_slip_in_the_arguments_goes_back_to_the_model(serving, models, tmp_path, api):
    (tmp_path / "echo.schema.json").write_text(json.dumps(EITHER))
    (tmp_path / "pid.schema.json").write_text(json.dumps({"type": "object"}))
    models.on("user", Use("echo", {"id": "seven"}), Use("echo", {"id": 7, "email": None}), "done")
    async with serving() as client:
        slip, mended = (await client.run(user.using(model=f"{api}:user"), "go")).tool_calls
    assert (
        slip.is_error and "'seven' is not of type 'integer'" in models.requests[1].tool_results[0]
    )
    assert mended.result == '{"id": 7}'
    assert (tmp_path / "calls.log").read_text().split() == ["echo"]
