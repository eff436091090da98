import asyncio
import signal
import subprocess
import sys

import pytest

from stretto import Agent, RunFailed, UsageError, connect, flow, step
from stretto.testing import Fail, Stall

greeter = Agent("greeter", model="openai:m", output=list[int])


@pytest.fixture
def script(home, models, monkeypatch):
    for name, value in models.env.items():
        monkeypatch.setenv(name, value)


def test_it_gives_the_typed_result_and_resumes_an_id(script, models, id):
    models.on("m", Fail(401), [1, 2])
    with pytest.raises(RunFailed, match="401"):
        greeter.run_sync("Hello", id=id)
    assert greeter.run_sync("Hello", id=id).output == [1, 2]
    assert greeter.run_sync("Hello", id=id).output == [1, 2]
    assert len(models.requests) == 2


async def test_it_works_while_a_loop_runs_as_in_a_notebook(script, models):
    models.on("m", [3])
    assert greeter.run_sync("Hello").output == [3]


async def test_in_a_thread_it_uses_the_open_client(client, models):
    models.on("m", [4])
    assert (await asyncio.to_thread(greeter.run_sync, "Hello")).output == [4]


async def test_it_refuses_to_block_the_loop_of_its_own_client(home):
    async with connect(home=home):
        with pytest.raises(UsageError, match="await step"):
            greeter.run_sync("Hello")


async def test_it_is_refused_in_a_flow_and_in_a_step(client, failure):
    @flow
    async def blocking(text):
        return greeter.run_sync(text)

    @step
    def hidden(text):
        return greeter.run_sync(text)

    assert "await step.run" in (await failure(client.run(blocking, "x"))).error.message
    assert "can't run other steps" in (await failure(client.run(hidden, "x"))).error.message


@pytest.mark.slow
def test_an_interrupt_closes_the_call(script, models):
    models.on("m", Stall())
    # A test run in the background hands SIGINT down as ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from stretto import Agent; Agent('a', model='openai:m').run_sync('Hello')"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as child:
        try:
            models.wait_for_sync(lambda: models.requests, timeout=60)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()
    models.wait_for_sync(lambda: models.requests[0].disconnected)
