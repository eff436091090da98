"""Conversations of format 1, which have no head, and whose first turns have expired."""

from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from stretto import connect
from stretto.client.archive.exports import unpacked

CHAT = Path(__file__).parent / "chat"
SO_FAR = ["one", "re one", "two", "re two"]


@pytest.fixture
async def client(home, models, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOG", str(tmp_path / "log"))
    models.on("clerk", "ok")
    async with connect(home=home, project=CHAT, settings=models.settings) as opened:
        yield opened


@workflow.defn(name="clerk")
class Recorded:
    """No history can be put on a server, so this starts and ends with the recorded payloads."""

    result = None

    @workflow.run
    async def run(self, request: RawValue) -> RawValue:
        return Recorded.result


async def test_one_whose_last_turn_completed_goes_on(client, models, id):
    async with unpacked(client.connection, CHAT / "turn-2.stretto", id) as (export, *_):
        first, *_, last = [e async for e in export.events("visitor/2", export.manifest.run_ids[0])]
    request = RawValue(first.workflow_execution_started_event_attributes.input.payloads[0])
    Recorded.result = RawValue(
        last.workflow_execution_completed_event_attributes.result.payloads[0]
    )
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client.temporal, task_queue=id, workflows=[Recorded], workflow_runner=runner):
        await client.temporal.execute_workflow(Recorded.run, request, id=f"{id}/2", task_queue=id)
    await listed(client, f"{id}/2")

    assert (await client.run("clerk", "next", conversation=id)).id == f"{id}/3"
    assert [message.text for message in models.requests[-1].messages] == [*SO_FAR, "next"]


async def test_one_that_was_left_at_an_approval_goes_on(client, models, id, tmp_path):
    turn = await client.resume_export(CHAT / "turn-3.stretto", id=f"{id}/3")
    await listed(client, turn.id)
    later = await client.start("clerk", "next", conversation=id)
    await turn.result(on_approval=lambda request: True)

    assert (await later.result()).id == f"{id}/4"
    shown = [message.text for message in models.requests[-1].messages if message.text]
    assert shown == [*SO_FAR, "buy", "receipt R-7", "shipped 7", "ok", "next"]
    assert (len(models.requests), (tmp_path / "log").exists()) == (2, False)


async def test_the_fork_of_a_turn_sees_the_turns_before_it(client, models, id):
    await (await client.resume_export(CHAT / "turn-2.stretto", id=f"{id}/2")).result()
    assert ((await client.fork(f"{id}/2", f"{id}-a")).text, models.requests) == ("re two", [])
    await client.fork(f"{id}/2", f"{id}-b", model="anthropic:clerk")
    assert [message.text for message in models.requests[-1].messages] == SO_FAR[:3]


async def listed(client, id):
    """An old run has long been in the server's index."""
    while not [run async for run in client.temporal.list_workflows(f"WorkflowId = '{id}'")]:
        pass
