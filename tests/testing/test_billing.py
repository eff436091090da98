"""The scripted server's prompt cache and bill, as the providers' own SDKs see them."""

import asyncio

import anthropic
import openai
import pytest

from stretto.testing import Gate, Say

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}


def text(tokens, word="abcd", type="text", **mark):
    return {"type": type, "text": word * tokens, **mark}


@pytest.fixture
async def claude(models):
    """Gives the tokens that were read from the cache, written to it, and neither."""
    models.meter().on("*", "four")
    async with anthropic.AsyncAnthropic(base_url=models.url, api_key="k", max_retries=0) as sdk:

        async def ask(*content, model="claude-sonnet-4-6", **body):
            messages = [{"role": "user", "content": list(content)}]
            async with sdk.messages.stream(
                model=model, max_tokens=9, messages=messages, **body
            ) as stream:
                ask.usage = usage = (await stream.get_final_message()).usage
            return (
                usage.cache_read_input_tokens,
                usage.cache_creation_input_tokens,
                usage.input_tokens,
            )

        yield ask


@pytest.fixture(params=["responses", "chat"])
async def gpt(models, request):
    """Gives the tokens that were read from the cache, and written to it."""
    models.meter().on("*", "four")
    async with openai.AsyncOpenAI(base_url=f"{models.url}/v1", api_key="k", max_retries=0) as sdk:

        async def ask(*parts, model="gpt-6.2-sol", **body):
            kind = "text" if request.param == "chat" else "input_text"
            messages = [{"role": "user", "content": [part | {"type": kind}]} for part in parts]
            if request.param == "chat":
                answer = await sdk.chat.completions.create(model=model, messages=messages, **body)
                details = answer.usage.prompt_tokens_details
            else:
                answer = await sdk.responses.create(model=model, input=messages, **body)
                details = answer.usage.input_tokens_details
            return details.cached_tokens, details.cache_write_tokens

        yield ask


async def test_claude_reads_only_what_ended_at_a_mark(claude, models):
    assert await claude(text(2000), text(10)) == (0, 0, 2010)
    assert await claude(text(2000), text(10), **MARK) == (0, 2010, 0)
    assert await claude(text(2000), text(11), **MARK) == (0, 2011, 0)
    assert await claude(text(2000, **MARK), text(12)) == (0, 2000, 12)
    assert await claude(text(2000, **MARK), text(13)) == (2000, 0, 13)
    assert await claude(text(2000, **MARK), system="Else") == (0, 2001, 0)
    usd = (2010 + 12 + 13) * 3 + (2010 + 2011 + 2000 + 2001) * 3.75 + 2000 * 0.3 + 6 * 15
    assert models.bill == pytest.approx(usd / 1e6)


@pytest.mark.parametrize(("later", "read"), [(19, 2000), (20, 0)])
async def test_claude_looks_back_twenty_blocks(claude, later, read):
    await claude(text(2000), **MARK)
    assert (await claude(text(2000), *[text(1)] * later, **MARK))[0] == read


@pytest.mark.parametrize(
    ("model", "least"),
    [("claude-sonnet-5-6", 512), ("claude-sonnet-4-6", 1024), ("claude-haiku-4-5", 4096)],
)
async def test_claude_caches_nothing_below_the_models_minimum(claude, model, least):
    assert await claude(text(least - 1), model=model, **MARK) == (0, 0, least - 1)
    assert await claude(text(least), model=model, **MARK) == (0, least, 0)


async def test_an_entry_lives_from_its_last_use_and_an_hour_costs_more(claude, models):
    content = text(2000, **HOUR), text(1000, **MARK)
    assert await claude(*content) == (0, 3000, 0)
    assert claude.usage.cache_creation.ephemeral_1h_input_tokens == 2000
    assert models.bill == pytest.approx((2000 * 6 + 1000 * 3.75 + 15) / 1e6)
    for seconds, read in [(200, 3000), (200, 3000), (301, 2000), (3601, 0)]:
        models.age_cache(seconds)
        assert (await claude(*content))[0] == read


async def test_an_entry_is_readable_only_once_its_answer_has_begun(claude, models):
    models.on("*", Say("four", until=(gate := Gate())))
    both = asyncio.gather(*(claude(text(2000), **MARK) for _ in range(2)))
    await models.wait_for(lambda: len(models.requests) == 2, timeout=60)
    gate.open()
    assert await both == [(0, 2000, 0)] * 2
    assert await claude(text(2000), **MARK) == (2000, 0, 0)


async def test_claude_refuses_a_fifth_mark_and_an_hour_after_five_minutes(claude):
    with pytest.raises(anthropic.BadRequestError, match="maximum of 4"):
        await claude(*[text(1, **MARK)] * 4, text(1), **MARK)
    with pytest.raises(anthropic.BadRequestError, match="must not come after"):
        await claude(text(1, **MARK), text(1, **HOUR))


async def test_newer_gpts_write_unasked_unless_the_mode_is_explicit(gpt, models):
    assert await gpt(text(2000), text(10), **EXPLICIT) == (0, 0)
    assert await gpt(text(2000), text(10)) == (0, 2010)
    assert await gpt(text(2000), text(10), text(5)) == (2010, 5)
    assert await gpt(text(2000), text(11)) == (0, 2011)
    assert await gpt(text(2000, **BREAKPOINT), text(12), **EXPLICIT) == (0, 2000)
    assert await gpt(text(2000, **BREAKPOINT), text(13), **EXPLICIT) == (2000, 0)
    usd = (2010 + 12 + 13) * 2 + (2010 + 5 + 2011 + 2000) * 2.5 + 4010 * 0.1 + 6 * 10
    assert models.bill == pytest.approx(usd / 1e6)
    assert await gpt(text(2000, **BREAKPOINT), prompt_cache_key="other") == (0, 2000)


async def test_older_gpts_cache_any_prefix_for_nothing_and_take_no_breakpoints(gpt):
    assert await gpt(text(2000), text(10), model="gpt-5-mini") == (0, 0)
    assert await gpt(text(2000), text(11), model="gpt-5-mini") == (1920, 0)
    with pytest.raises(openai.BadRequestError, match="prompt_cache_options"):
        await gpt(text(1), model="gpt-5-mini", **EXPLICIT)
    with pytest.raises(openai.BadRequestError, match="prompt_cache_breakpoint"):
        await gpt(text(1, **BREAKPOINT), model="gpt-5-mini")


async def test_a_model_with_no_price_makes_no_false_bill(gpt, models):
    await gpt(text(1), model="other")
    with pytest.raises(LookupError, match="other"):
        _ = models.bill
