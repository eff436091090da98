import os
import socket
import subprocess

import pytest

from stretto import Agent, McpServer, Provider, RunFailed, connect
from stretto.testing import Use


@pytest.fixture
def project(component, home, models, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.txt").write_text("The code is 4711.")
    (tmp_path / "private.txt").write_text("Not for models.")

    def project(**providers):
        servers = {
            "files": McpServer(command=[str(component("mcp-filesystem")), "./data"]),
            "everything": McpServer(command=[str(component("mcp-everything")), "stdio"]),
        }
        settings = models.settings.model_copy(update={"mcp": servers, "folder": tmp_path})
        settings.providers.update(providers)
        return connect(home=home, settings=settings)

    return project


async def test_an_agent_reads_and_writes_through_the_filesystem_server(project, models, tmp_path):
    reads = [Use("read_text_file", {"path": path}) for path in ("notes.txt", "../private.txt")]
    write = Use("write_file", {"path": "copy.txt", "content": "4711"})
    models.on("reader", [*reads, Use("read_text_file")], write, "done")
    async with project() as client:
        result = await client.run(Agent("a", model="openai:reader", tools=["mcp:files"]), "Copy.")
    assert {"read_text_file", "list_directory"} <= set(models.requests[0].tools)
    assert [call.is_error for call in result.tool_calls] == [False, True, True, False]
    assert result.tool_calls[0].result == "The code is 4711."
    assert (tmp_path / "data/copy.txt").read_text() == "4711"


async def test_a_real_servers_image_reaches_the_model(project, models):
    models.on("viewer", Use("get-tiny-image"), "done")
    agent = Agent("a", model="anthropic:viewer", tools=["mcp:everything/get-tiny-image"])
    async with project() as client:
        await client.run(agent, "Look.")
    assert models.requests[0].tools == ["get-tiny-image"]
    assert "'media_type': 'image/png'" in str(models.requests[1].body)


async def test_structured_content_does_not_repeat_a_file_as_text(project, models, tmp_path):
    (tmp_path / "data/dot.png").write_bytes(b"\x89PNG" * 100)
    models.on("viewer", Use("read_media_file", {"path": "dot.png"}), "done")
    async with project() as client:
        result = await client.run(Agent("a", model="anthropic:viewer", tools=["mcp:files"]), "See.")
    assert result.tool_calls[0].result.endswith("/image.png is attached.")
    assert len(result.tool_calls[0].result) < 50


async def test_a_server_of_the_older_transport_works(component, offline, home, models):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    servers = {"old": McpServer(url=f"http://127.0.0.1:{port}/sse", sse=True)}
    settings = models.settings.model_copy(update={"mcp": servers, "retry_delay": 0})
    agent = Agent("a", model="openai:user", tools=["mcp:old/echo"])
    models.on("user", Use("echo", {"message": "hi"}), "done")
    command, env = [component("mcp-everything"), "sse"], os.environ | {"PORT": str(port)}
    async with connect(home=home, settings=settings) as client:
        with pytest.raises(RunFailed, match="can't be reached"):
            await client.run(agent, "go")
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert any(str(port) in line for line in server.stderr)
                assert (await client.run(agent, "go")).tool_calls[0].result == "Echo: hi"
            finally:
                server.kill()


async def test_a_real_model_calls_a_tool_of_the_filesystem_server(project, llama, tmp_path):
    agent = Agent(
        "a",
        model=f"local:{llama.model}",
        tools=["mcp:files/list_allowed_directories"],
        max_tokens=200,
        temperature=0,
    )
    local = Provider(base_url=f"{llama.url}/v1", api_key=llama.api_key)
    async with project(local=local) as client:
        result = await client.run(agent, "List the allowed directories.")
    call = result.tool_calls[0]
    assert (call.name, call.is_error) == ("list_allowed_directories", False)
    assert str(tmp_path / "data") in call.result
