from stretto import Agent
from stretto.testing import Say, Use


def page(n: int) -> str:
    """Read a page."""
    return f"{n} ".ljust(1500, "x")


async def test_an_agent_whose_thinking_is_bound_goes_on_after_a_compaction(client, models):
    def reply(request):
        if not request.tools:
            return "Pages were read."
        n = int(request.tool_results[0].split()[0]) + 1 if request.tool_results else 1
        return [Say(reasoning=f"Page {n} next."), Use("page", {"n": n})] if n <= 12 else "Done."

    models.on("*", reply).limit(window=3000)
    reader = Agent("reader", model="anthropic:claude-sonnet-5-6", tools=[page], max_turns=30)
    assert (await client.run(reader, "Read.")).text == "Done."
    assert any(not request.tools for request in models.requests)
    assert any(request.tokens <= 3000 for request in models.refused)  # for its stale thinking
