import random

import pytest
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from stretto import Agent, Price, Settings, compose
from stretto.activities.models.listings import BATCH, Listing, Tokens
from stretto.activities.models.prices import listing, spend_of
from stretto.testing import Raw


def test_every_listed_model_costs_what_the_library_says():
    dice, tiered = random.Random(7), 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            if "whisper" in model.id:  # billed by the second
                continue
            listing = Listing(model)
            starts = [
                tier.start
                for price in vars(model.calc_price(Usage(), provider).model_price).values()
                for tier in getattr(price, "tiers", ())
            ]
            tiered += bool(starts)
            for read in {dice.randrange(3000), *starts, *(start + 1 for start in starts)}:
                cached = dice.randint(0, read)
                caching, written = dice.randint(0, read - cached), dice.randrange(5000)
                usage = Usage(
                    input_tokens=read,
                    output_tokens=written,
                    cache_read_tokens=cached,
                    cache_write_tokens=caching,
                )
                cost = listing.cost(Tokens(read - cached - caching, cached, caching, written))
                wanted = float(model.calc_price(usage, provider).total_price)
                assert cost == pytest.approx(wanted, rel=1e-12), (provider.id, model.id, usage)
    assert tiered


def test_every_listed_tier_and_long_lifetime_costs_what_the_library_says():
    tried = 0
    for provider in get_snapshot().providers:
        for model in provider.models if provider.id in ("openai", "anthropic") else ():
            if (listed := listing((provider.id, None, model.id))) is None:
                continue
            price = vars(model.calc_price(Usage(), provider).model_price)
            long = 300 * bool(price.get("cache_write_1h_mtok"))
            usage = Usage(
                input_tokens=5000,
                output_tokens=70,
                cache_read_tokens=900,
                cache_write_tokens=1000,
                cache_write_1h_tokens=long,
            )
            for terms in (variant.when for variant in model.price_variants or ()):
                wanted = model.calc_price(usage, provider, price_context=terms).total_price
                if terms == BATCH and wanted == model.calc_price(usage, provider).total_price:
                    continue  # not yet, or no longer, in force
                spend = spend_of(
                    f"{provider.id}:{model.id}",
                    Settings(),
                    5000,
                    70,
                    cache_read_tokens=900,
                    cache_write_tokens=1000,
                    long_write_tokens=long,
                    terms=terms,
                )
                assert spend.usd == pytest.approx(float(wanted)), (model.id, terms, listed)
                tried += 1
    assert tried > 100


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "openai:own"])
def test_the_cost_and_both_savings_add_up_to_the_plain_price(model):
    settings = Settings(prices={"openai:own": Price(input=3, output=15, cached_input=0.3)})
    usage = spend_of(
        model, settings, 10_000, 100, cache_read_tokens=8000, cache_write_tokens=1000, terms=BATCH
    ).usage
    direct = (1000 * 3 + 8000 * 0.3 + 1000 * 3.75 + 100 * 15) / 1e6
    assert usage.cost_usd == usage.saved_by_batch_usd == pytest.approx(direct / 2)
    assert usage.saved_by_cache_usd == pytest.approx(0.0315 - direct)
    assert (usage + usage).cached_tokens == 16_000


def chat_answer(usage=(), **fields):
    choice = {"message": {"content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, **dict(usage)}
    return Raw({"choices": [choice], "usage": usage, **fields})


@pytest.mark.parametrize(("tier", "usd"), [("priority", 0.006), ("default", 0.003), (7, 0.003)])
async def test_the_tier_that_the_answer_names_sets_the_price(client, models, tier, usd):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    response = Raw({"output": [said], "usage": usage, "service_tier": tier})
    models.on("*", chat_answer(service_tier=tier), response)
    for api in ("openai", "openai-responses"):
        agent = Agent("a", model=f"{api}:gpt-6.2-sol", options={"service_tier": "priority"})
        assert (await client.run(agent, "Hi")).usage.cost_usd == usd


async def test_cache_writes_are_priced_by_the_lifetime_at_a_streams_start(client, models):
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000}
    lifetimes = {"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0}
    events = [
        {"type": "message_start", "message": {"usage": usage | {"cache_creation": lifetimes}}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": "Hi"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    models.on("*", Raw(events))
    usage = (await client.run(Agent("a", model="anthropic:claude-sonnet-5-6"), "Hi")).usage
    assert (usage.cost_usd, usage.saved_by_cache_usd) == (0.4, -0.2)


@pytest.mark.parametrize(
    ("name", "stated", "usd"),
    [
        ("gpt-6.2-sol", {"cost": 0.0123}, 0.0123),
        ("unlisted", {"cost": 0.0123, "cost_details": {"upstream_inference_cost": 1}}, 0.0123),
        (
            "m",
            {"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}},
            1.05,
        ),
        ("gpt-6.2-sol", {"cost": -1}, 0.003),
        ("gpt-6.2-sol", {"cost": "a lot"}, 0.003),
    ],
)
async def test_a_cost_that_the_server_states_wins(client, models, name, stated, usd):
    models.on("*", chat_answer(stated))
    assert (await client.run(Agent("a", model=f"openai:{name}"), "Hi")).usage.cost_usd == usd


async def test_a_budget_is_charged_the_stated_cost(client, models, failure):
    models.on("*", chat_answer({"cost": 2}))
    first, second = (Agent(name, model="openai:gpt-6.2-sol") for name in "ab")
    result = await failure(client.run(compose("p", first, second), "Hi", budget=1))
    assert (result.error.kind, len(models.requests)) == ("budget", 1)
