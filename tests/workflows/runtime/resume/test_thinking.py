import json

from stretto.testing import Fail, Say, Use


async def test_an_edited_agent_carries_on_without_the_thinking_that_its_edit_made_stale(
    app, models
):
    app.write("""
        def pay(amount: int) -> str:
            "Pay."
            did("pay", amount)
            return "paid"

        main = Agent("main", model="anthropic:claude-sonnet-5-6", instructions="Old.", tools=[pay])
    """)
    paying = [[Say(reasoning=f"Thought {n}."), Use("pay", {"amount": n})] for n in (1, 2)]
    models.on("claude-sonnet-5-6", paying[0], Fail(401), paying[1], "Done")
    assert (await app.run()).error.kind == "auth"
    app.edit("Old.", "New.")
    assert (await app.resume()).text == "Done"
    assert app.effects == ["pay 1", "pay 2"]
    last = json.dumps(models.requests[-1].body)
    assert (len(models.refused), "Thought 1." in last, "Thought 2." in last) == (1, False, True)
