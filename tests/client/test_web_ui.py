"""What Temporal's web UI is given to show."""

import pytest
from temporalio.api.operatorservice.v1 import RemoveSearchAttributesRequest
from temporalio.api.sdk.v1 import WorkflowMetadata

from stretto import Agent, File, Input, ask, compose, connect, pipeline, step
from stretto.testing import Fail, Say, Use
from stretto.workers.local_server.server import stop_server

writer = Agent("writer", model="openai:gpt-5-mini")


@step(approval=True)
def publish(text: str) -> str:
    return text


post = pipeline("post").step(writer).step(publish)


async def attributes(client, id):
    described = await client.temporal.get_workflow_handle(id).describe()
    pairs = described.typed_search_attributes
    return {pair.key.name: pair.value for pair in pairs if pair.key.name.startswith("Stretto")}


async def test_a_running_workflow_tells_its_stage_cost_and_approvals(client, models, eventually):
    models.on("*", Say("![x](y)\n\n# ``big``", usage=(4000, 1000)))
    handle = await client.start(post, "x")
    [approval] = await eventually(handle.approvals)
    metadata = await client.temporal.get_workflow_handle(handle.id).query(
        "__temporal_workflow_metadata", result_type=WorkflowMetadata
    )
    details = metadata.current_details
    assert "5,000 tokens, $0.0030" in details
    assert "` post `: pipeline, stage 2 of 2" in details
    assert f"` {approval.id} ` for ` post/publish `: ``` ![x](y) # ``big`` ```" in details
    assert "writer" not in details
    signals = {signal.name for signal in metadata.definition.signal_definitions}
    assert {"approve", "deny", "cancel_race"} <= signals
    await handle.approve(approval)
    await handle.result()


async def test_runs_can_be_found_by_project_step_and_state(client, models, eventually, history):
    models.on("*", "draft").on("boss", Use("post", {"input": "x"}), "done")
    boss = Agent("boss", model="openai:boss", tools=[post.as_tool(approval=False)])
    handle = await client.start(boss, "x")
    [approval] = await eventually(handle.approvals)
    labels = {"StrettoProject": models.settings.folder.name, "StrettoStep": "boss"}
    assert await attributes(client, handle.id) == labels | {"StrettoState": "waiting"}
    await handle.approve(approval)
    await handle.result()
    assert await attributes(client, handle.id) == labels
    children = (
        e.child_workflow_execution_started_event_attributes for e in await history(handle.id)
    )
    [child] = filter(None, (each.workflow_execution.workflow_id for each in children))
    assert await attributes(client, child) == labels | {"StrettoStep": "post"}


async def test_failures_are_stored_without_stack_traces(client, models, failure, history, id):
    models.on("*", Fail(529), Fail(401))
    await failure(client.run(post, "x", id=id))
    events = await history(id)
    end = events[-1].workflow_execution_failed_event_attributes.failure
    assert end.message.startswith("post/writer: openai refused the key")
    assert not any("stack_trace" in str(event) for event in events)
    summaries = [e.user_metadata.summary.data for e in events if e.user_metadata.summary.data]
    assert summaries == [b'"post/writer"', b'"post/writer (try 2)"']


@pytest.mark.slow
async def test_a_server_without_the_search_attributes_works(models, tmp_path):
    models.on("*", "draft")
    names = ["StrettoProject", "StrettoStep", "StrettoState"]
    try:
        async with connect(home=tmp_path, settings=models.settings) as client:
            await client.temporal.operator_service.remove_search_attributes(
                RemoveSearchAttributesRequest(namespace="default", search_attributes=names)
            )
            result = await client.run(post, "x", on_approval=lambda approval: True)
            assert (result.text, await attributes(client, result.id)) == ("draft", {})
    finally:
        stop_server(tmp_path)


async def test_a_request_is_shown_whole_or_says_what_is_left_out(client, eventually):
    sql = "SELECT 1; " * 35 + "DROP TABLE users"
    with_file = Input(sql, files=[File.from_text("payroll.csv", "a,b")])
    shape = pipeline("p").parallel([compose("long", lambda _: "x" * 9000, publish), publish, ask()])
    handle = await client.start(shape, with_file)

    async def all_three():
        return len(await handle.approvals()) == 3

    await eventually(all_three)
    metadata = await client.temporal.get_workflow_handle(handle.id).query(
        "__temporal_workflow_metadata", result_type=WorkflowMetadata
    )
    details = metadata.current_details
    assert "DROP TABLE users `\n  - with the file ` payroll.csv ` (3 bytes)" in details
    assert f"1,000 more characters.** ` stretto approvals {handle.id} ` shows it all" in details
    assert "Send the signal `answer`" in details
    assert {"answer", "message"} <= {each.name for each in metadata.definition.signal_definitions}
    await handle.cancel()
