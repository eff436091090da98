"""Each real component works by itself, so a failure elsewhere in this folder is Stretto's."""

import asyncio
import json
import os
import signal
from pathlib import Path

import httpx
import psutil
import pytest


def chat(llama, text, **fields):
    return httpx.post(
        f"{llama.url}/v1/chat/completions",
        headers={"Authorization": f"Bearer {llama.api_key}"},
        json={
            "model": llama.model,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": 48,
            "temperature": 0,
            **fields,
        },
        timeout=90,
    ).json()["choices"][0]["message"]


async def greet(command, params, home):
    """The program's answer to a JSON-RPC `initialize` on its standard input."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=home,
        env={"HOME": str(home), "PATH": os.environ["PATH"], "npm_config_offline": "true"},
        start_new_session=True,
    )
    try:
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        async for line in process.stdout:
            if (message := json.loads(line)).get("id") == 1:
                return message["result"]
        pytest.fail(f"{command[0]} ended without an answer")
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


def test_the_converted_model_makes_sense(llama):
    assert "Paris" in chat(llama, "What is the capital of France?")["content"]
    assert llama.log.read_text()


def test_the_chat_template_yields_tool_calls(llama):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city.", "parameters": schema}
    reply = chat(
        llama, "What is the weather in Paris?", tools=[{"type": "function", "function": tool}]
    )
    assert reply["tool_calls"][0]["function"]["name"] == "get_weather"


def test_minio_keeps_an_object(minio, monkeypatch):
    from obstore.store import from_url

    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    store = from_url(f"s3://{minio.bucket}/smoke")
    store.put("greeting", b"hello")
    assert bytes(store.get("greeting").bytes()) == b"hello"


def test_offline_means_only_loopback_and_a_scratch_home(offline):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    assert not Path(os.environ["STRETTO_COMPONENTS"]).is_relative_to(Path.home())


@pytest.mark.parametrize(
    "launch", ["opencode acp", "codex-acp", "claude-agent-acp", "gemini --acp"]
)
async def test_the_agent_speaks_acp(launch, component, offline, tmp_path):
    name, *arguments = launch.split()
    params = {"protocolVersion": 1, "clientCapabilities": {}}
    assert (await greet([component(name), *arguments], params, tmp_path))["protocolVersion"] == 1


@pytest.mark.parametrize("launch", ["mcp-filesystem .", "mcp-everything stdio"])
async def test_the_server_speaks_mcp(launch, component, tmp_path):
    name, *arguments = launch.split()
    client = {"name": "smoke", "version": "1"}
    params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    assert "tools" in (await greet([component(name), *arguments], params, tmp_path))["capabilities"]
