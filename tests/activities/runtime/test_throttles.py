"""Rate limits: a model's calls back off together, lose nothing, and end if nothing gets through."""

import asyncio
import contextlib
import json
import math
import random
from types import SimpleNamespace

import pytest

from stretto import Agent, TransientError, connect, failover
from stretto.activities.runtime.throttles import Throttle
from stretto.testing import Fail, Gate, Raw, Say

AGENT = Agent("a", model="openai:m")
ROWS = [f"row {number}" for number in range(30)]


@pytest.mark.parametrize("retry_after", [True, False])
@pytest.mark.parametrize("limit", [{"requests_per_second": 15}, {"tokens_per_second": 30}])
async def test_a_map_loses_no_row_and_tries_nothing_again_in_history(
    client, models, history, id, limit, retry_after
):
    models.on("m", lambda request: request.prompt)
    models.limit("m", burst=0.4, retry_after=retry_after, **limit)
    everyone = Gate()
    models.on("m", lambda request: Say(request.prompt, until=everyone), prompt="row 0")
    running = asyncio.create_task(client.run(AGENT.map(concurrency=30), ROWS, id=id))
    await models.wait_for(lambda: len(models.requests) == len(ROWS), timeout=60)
    everyone.open()
    assert (await running).output == ROWS
    assert models.refused and len(models.requests) == len(ROWS)
    assert not any(e.HasField("activity_task_failed_event_attributes") for e in await history(id))


async def crowd(client, models, first_replies, agent=AGENT):
    """Calls whose first requests are all in flight before any is answered."""
    together = Gate()
    replies = [reply(together) for reply in first_replies]
    models.on("m", *replies, "fine")
    runs = [asyncio.create_task(client.run(agent, "Hi")) for _ in replies]
    await models.wait_for(lambda: len(models.requests) == len(replies), timeout=60)
    together.open()
    return runs


async def test_a_pause_holds_later_calls_to_that_model_only_and_uses_no_timeout(client, models):
    models.on("other", "fine")
    patient = AGENT.using(timeout=2.5)
    runs = await crowd(client, models, [lambda g: Fail(429, retry_after=4, until=g)] * 2)
    await models.wait_for(lambda: all(request.ended_at for request in models.requests))
    await client.run(AGENT.using(model="openai:other"), "Hi")
    results = await asyncio.gather(client.run(patient, "Hi"), *runs)
    assert [result.text for result in results] == ["fine"] * 3
    first, _, *later = models.calls("m")
    assert min(request.started_at for request in later) >= first.ended_at + 3.9
    assert models.calls("other")[0].started_at < later[0].started_at


async def test_a_refusal_costs_no_retry_while_others_get_through(client, models):
    replies = [lambda g: Say("fine", until=g, delay=0.1), lambda g: Fail(429, until=g)]
    runs = await crowd(client, models, replies, AGENT.using(retries=0))
    assert [result.text for result in await asyncio.gather(*runs)] == ["fine"] * 2


IN_STREAM = {"error": {"code": "rate_limit_exceeded", "message": "Slow down. Try again in 0.1s."}}


async def test_a_refusal_after_some_text_voids_that_text(client, models):
    half = {"choices": [{"delta": {"content": "Hal"}}]}
    runs = await crowd(client, models, [lambda g: Raw([half, IN_STREAM], until=g)] * 2)
    for result in await asyncio.gather(*runs):
        assert (result.text, result.usage.estimated) == ("fine", True)


@pytest.mark.parametrize("refusal", [Fail(429, "Slow down.", retry_after=0.1), Raw([IN_STREAM])])
async def test_a_limit_that_never_lifts_fails_the_whole_queue(client, models, refusal):
    models.on("m", refusal)
    runs = [client.run(AGENT, row) for row in ROWS[:10]]
    errors = [failed.error for failed in await asyncio.gather(*runs, return_exceptions=True)]
    assert {(error.kind, error.transient) for error in errors} == {("rate_limit", True)}
    assert all("Slow down." in error.message for error in errors)
    assert len(models.requests) <= 50


async def test_a_wait_of_hours_fails_everyone_at_once_and_pauses_nothing(client, models):
    runs = await crowd(client, models, [lambda g: Fail(429, retry_after=7200, until=g)] * 2)
    failed = await asyncio.gather(*runs, return_exceptions=True)
    assert [each.error.kind for each in failed] == ["rate_limit"] * 2
    assert (await client.run(AGENT, "Hi")).text == "fine"


async def test_a_failover_moves_on_at_once_and_spares_a_paused_model(client, models):
    models.on("m", Fail(429, retry_after=200)).on("spare", "from the spare")
    either = failover("either", [AGENT, Agent("b", model="openai:spare")])
    for _ in range(2):
        result = await client.run(either, "Hi")
        assert (result.text, result.attempts[0].error.kind) == ("from the spare", "rate_limit")
    assert len(models.calls("m")) == 1


async def test_a_call_that_waits_can_be_cancelled_and_the_next_takes_its_place(client, models):
    models.on("m", Fail(429, retry_after=2), "fine")
    first = await client.start(AGENT, "first")
    await models.wait_for(lambda: models.requests and models.requests[0].ended_at)
    second = await client.start(AGENT, "second")
    await second.cancel()
    assert (await first.result()).text == (await client.run(AGENT, "third")).text == "fine"


async def test_a_spend_limit_is_a_quota_and_pauses_nothing(client, models, failure):
    details = {"error_code": "enforced_spend_limit_reached"}
    capped = {"error": {"type": "rate_limit_error", "message": "No more.", "details": details}}
    models.on("m", Raw(capped, status=429, headers={"Retry-After": "200"}), "fine")
    assert (await failure(client.run(AGENT, "Hi"))).error.kind == "quota"
    assert (await client.run(AGENT, "Hi")).text == "fine"


@pytest.mark.parametrize(
    "error",
    [
        {"message": "Quota.", "details": [{"@type": "google.rpc.RetryInfo", "retryDelay": "0.6s"}]},
        {"message": "Rate limit reached. Please try again in 600ms."},
    ],
)
async def test_a_wait_that_is_named_in_the_body_is_kept(client, models, error):
    models.on("m", Raw(json.dumps([{"error": error}]), status=429), "fine")
    await client.run(AGENT, "Hi")
    assert models.requests[1].started_at - models.requests[0].ended_at >= 0.59


@pytest.mark.slow
@pytest.mark.parametrize("standing", [False, True])
@pytest.mark.parametrize("batch", [False, True])
def test_the_command_says_that_it_is_waiting(spawn, models, tmp_path, id, standing, batch):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "a.md").write_text("---\nmodel: openai:m\n---\nSay.")
    (tmp_path / "rows.csv").write_text("text\none\ntwo\nthree\n")
    together = Gate()
    models.on("m", Fail(429, retry_after=200, until=together))
    queue = ["--task-queue", id] * standing
    if standing:
        spawn("worker", *queue)
    if batch:
        command = spawn("run", "a", "--each", "rows.csv", "--out", "out.jsonl", *queue)
        models.wait_for_sync(lambda: len(models.requests) == 3, timeout=60)
    else:
        command = spawn("run", "a", "Hi", *queue)
    together.open()
    said = (
        "waiting for the rate limit of openai:m" if batch or not standing else "limiting the rate"
    )
    assert any(said in line for line in command.stderr)


class InstantLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._selector.select = self._skip

    def _skip(self, seconds):
        self.now += (seconds or 0) + 1e-7
        return []

    def time(self):
        return self.now


class Caller:
    stream = SimpleNamespace(parts=[])

    def __init__(self, attempt):
        self.note = SimpleNamespace(hurried=False, retries=5 - attempt, attempt=attempt)


async def tried(throttle, request):
    """With a workflow's four retries."""
    for attempt in range(1, 6):
        try:
            answer = await throttle.send(Caller(attempt), contextlib.nullcontext, request)
            break
        except TransientError as error:
            if attempt == 5 or error.retry_after == math.inf:
                raise
            await asyncio.sleep(error.retry_after or 2 ** (attempt - 1))
    return answer


def drained(rows, rate_at, burst, wait_of, sizes=(1,), workers=1, stray=0):
    """The seconds that the rows take against a token bucket, their size, and the refusals."""
    random.seed(1)
    dice, level, filled_at, refused = random.Random(1), burst, 0, 0
    costs = [dice.choice(sizes) for _ in range(rows)]

    async def request(cost):
        nonlocal level, filled_at, refused
        await asyncio.sleep(dice.uniform(0.005, 0.02))
        now = loop.time()
        level, filled_at = min(burst, level + (now - filled_at) * rate_at(now)), now
        if level < cost or (stray and dice.random() < stray):
            refused += 1
            wait = wait_of(max(cost - level, 0.01) / rate_at(now))
            raise TransientError("Slow down.", "rate_limit", retry_after=wait)
        level -= cost
        await asyncio.sleep(0.2)

    async def everyone():
        throttles = [Throttle("m", retry_delay=1) for _ in range(workers)]
        slots = asyncio.Semaphore(200)

        async def row(cost):
            async with slots:
                throttle = dice.choice(throttles)
                await tried(throttle, lambda: request(cost))

        await asyncio.gather(*map(row, costs))

    with contextlib.closing(InstantLoop()) as loop:
        loop.run_until_complete(everyone())
        return loop.time(), sum(costs), refused


@pytest.mark.parametrize("wait_of", [math.ceil, float, lambda seconds: None])
@pytest.mark.parametrize(("burst", "sizes"), [(20, [1]), (5, [1]), (100, [1]), (20, [0.2, 0.6, 3])])
def test_the_pace_stays_near_the_limit_with_few_refusals(wait_of, burst, sizes):
    seconds, size, refused = drained(1000, lambda now: 20, burst, wait_of, sizes)
    assert seconds <= 1.25 * (size - burst) / 20
    assert refused / (1000 + refused) < 0.15


@pytest.mark.parametrize("wait_of", [math.ceil, lambda seconds: None])
def test_the_pace_recovers_when_the_limit_is_raised(wait_of):
    seconds, _, _ = drained(5000, lambda now: 10 if now < 10 else 1000, 20, wait_of)
    assert seconds < 50


@pytest.mark.parametrize("wait_of", [math.ceil, float, lambda seconds: None])
def test_workers_that_share_a_limit_lose_no_row(wait_of):
    seconds, _, _ = drained(1000, lambda now: 20, 20, wait_of, workers=3)
    assert seconds <= 1.25 * 49


@pytest.mark.parametrize("wait_of", [math.ceil, lambda seconds: None])
@pytest.mark.parametrize(
    ("rate", "burst", "sizes"), [(5, 1, [1]), (0.5, 4, [0.2, 0.6, 3]), (0.05, 1, [1])]
)
def test_workers_that_share_a_small_or_slow_bucket_lose_no_row(wait_of, rate, burst, sizes):
    seconds, size, _ = drained(100, lambda now: rate, burst, wait_of, sizes, workers=3)
    assert seconds <= 4 * size / rate


@pytest.mark.parametrize("wait_of", [math.ceil, lambda seconds: None])
def test_a_few_refusals_at_random_hold_up_only_their_own_rows(wait_of):
    seconds, _, refused = drained(2000, lambda now: 1e6, 1e6, wait_of, stray=0.02)
    assert refused > 20 and seconds < 6


def shut_until(lifts_at, calls):
    """What became of each call to a limit that names no wait, and the seconds that it all took."""

    async def request():
        await asyncio.sleep(0.01)
        if loop.time() < lifts_at:
            raise TransientError("Slow down.", "rate_limit")
        return "fine"

    async def everyone():
        throttle = Throttle("m", retry_delay=1)
        tries = (tried(throttle, request) for _ in range(calls))
        return await asyncio.gather(*tries, return_exceptions=True)

    with contextlib.closing(InstantLoop()) as loop:
        return loop.run_until_complete(everyone()), loop.time()


@pytest.mark.parametrize("calls", [1, 2, 200])
def test_a_limit_by_the_minute_is_waited_out_though_it_names_no_wait(calls):
    answers, seconds = shut_until(60, calls)
    assert answers == ["fine"] * calls and seconds < 80


@pytest.mark.parametrize("calls", [1, 2, 200])
def test_a_limit_that_never_lifts_gets_a_minute_for_each_retry(calls):
    errors, seconds = shut_until(math.inf, calls)
    assert {error.kind for error in errors} == {"rate_limit"} and 240 <= seconds < 260


async def test_a_lone_call_outlasts_its_retries_while_the_limit_may_lift(home, models):
    models.on("m", *[Fail(429)] * 4, "fine")
    settings = models.settings.model_copy(update={"retry_delay": 0.5})
    async with connect(home=home, settings=settings) as client:
        assert (await client.run(AGENT.using(retries=1), "Hi")).text == "fine"
