import asyncio

from stretto import Agent, connect
from stretto.testing import Fail

chat = Agent("chat", model="openai:chat")


async def test_turns_are_separate_runs_that_follow_each_other_in_order(client, models, id):
    models.on("chat", lambda request: f"re {request.prompt}")
    results = await asyncio.gather(*(client.run(chat, n, conversation=id) for n in "123"))
    assert [result.id for result in results] == [f"{id}/1", f"{id}/2", f"{id}/3"]
    assert [m.text for m in models.requests[-1].messages] == ["1", "re 1", "2", "re 2", "3"]


async def test_another_client_carries_on_and_a_failed_turn_is_left_out(
    home, client, models, failure, id
):
    models.on("chat", "hello", Fail(400), "bye")
    await client.run(chat, "hi", conversation=id)
    await failure(client.run(chat, "oops", conversation=id))
    async with connect(home=home, settings=models.settings) as other:
        await other.run(chat, "enough", conversation=id)
    assert [m.text for m in models.requests[-1].messages] == ["hi", "hello", "enough"]
