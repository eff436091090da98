"""The scripted batch endpoints, through the official SDKs."""

import json

import anthropic
import openai
import pytest
from anthropic.types.messages import MessageBatch
from openai.types import Batch, FileObject

from stretto.testing import Fail, Stall

CHAT = "/v1/chat/completions"


@pytest.fixture
def gpt(models):
    with openai.OpenAI(base_url=f"{models.url}/v1", api_key="key", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def claude(models):
    with anthropic.Anthropic(base_url=models.url, api_key="key", max_retries=0) as sdk:
        yield sdk.messages.batches


@pytest.fixture(autouse=True)
def script(models):
    models.on("*", "fine").on("*", Fail(500), prompt="bad").on("*", Stall(), prompt="slow")


def asking(prompt, model, **more):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **more}


def line(id, url=CHAT, model="gpt-6-luna", **more):
    return {"custom_id": id, "method": "POST", "url": url, "body": asking(id, model, **more)}


def item(id, **more):
    return {"custom_id": id, "params": asking(id, "claude-haiku-4-5", max_tokens=9, **more)}


def submit(gpt, *lines):
    content = "\n".join(map(json.dumps, lines)).encode()
    file = gpt.files.create(file=("in.jsonl", content), purpose="batch")
    FileObject.model_validate(file.to_dict())
    return gpt.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def test_openai_gives_what_a_cancelled_batch_has_finished(models, gpt):
    made = submit(gpt, line("good"), line("bad"), line("slow"))
    models.wait_for_sync(lambda: len(models.batches[0].results) == 2)
    assert gpt.batches.cancel(made.id).status == "cancelling"
    models.wait_for_sync(lambda: models.batches[0].status == "cancelled")
    batch = Batch.model_validate(gpt.batches.retrieve(made.id).to_dict())
    (good,), (bad, slow) = (
        [*map(json.loads, gpt.files.content(id).iter_lines())]
        for id in (batch.output_file_id, batch.error_file_id)
    )
    assert good["response"]["body"]["choices"][0]["message"]["content"] == "fine"
    assert (bad["response"]["status_code"], slow["error"]["code"]) == (500, "batch_cancelled")
    assert models.bill == pytest.approx((10 * 0.1 + 5 * 0.5) / 2e6)
    with pytest.raises(openai.ConflictError):
        gpt.batches.cancel(made.id)
    assert [gpt.files.delete(file.id).deleted for file in gpt.files.list()] == [True] * 3
    assert models.batches.files == {}


@pytest.mark.parametrize(
    "other",
    [line("a"), line("b", "/v1/responses"), line("b", model="gpt-5-mini"), line("b", stream=True)],
)
def test_openai_fails_a_batch_with_a_faulty_file(models, gpt, other):
    batch = gpt.batches.retrieve(submit(gpt, line("a"), other).id)
    assert (batch.status, len(batch.errors.data), models.requests) == ("failed", 1, [])


def test_anthropic_gives_results_only_once_a_batch_has_ended(models, claude):
    made = claude.create(requests=[item("good"), item("bad"), item("slow"), item("odd", odd=1)])
    models.wait_for_sync(lambda: len(models.batches[0].results) == 3)
    assert claude.retrieve(made.id).request_counts.processing == 4
    with pytest.raises(anthropic.BadRequestError):
        claude.delete(made.id)
    models.batches[0].end("expired")
    models.wait_for_sync(lambda: models.batches[0].status == "expired")
    MessageBatch.model_validate(claude.retrieve(made.id).to_dict())
    kinds = {each.custom_id: each.result.type for each in claude.results(made.id)}
    assert kinds == {"good": "succeeded", "bad": "errored", "slow": "expired", "odd": "errored"}
    claude.delete(made.id)
    assert list(claude.list()) == []


@pytest.mark.parametrize("items", [[], [item("a")] * 2, [item("a b")], [item("a", stream=True)]])
def test_anthropic_refuses_a_faulty_batch(claude, items):
    with pytest.raises(anthropic.BadRequestError):
        claude.create(requests=items)


def test_lists_come_in_pages_with_the_newest_first(gpt, claude):
    for make, batches in [
        (lambda: submit(gpt, line("a")), gpt.batches),
        (lambda: claude.create(requests=[item("a")]), claude),
    ]:
        ids = [make().id for _ in range(3)]
        assert [batch.id for batch in batches.list(limit=2)] == ids[::-1]
