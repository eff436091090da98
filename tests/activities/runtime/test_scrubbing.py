"""Credentials are hidden in what is stored, and nothing else is touched."""

import json
import random

import pytest
from pydantic import BaseModel
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import Worker

from stretto import Agent, File, Input, Provider, compose, connect, step
from stretto.core.data.secrets import Secrets
from stretto.testing import Use

KEY = "sk-test-4f9a1c7be2d84410"


def with_provider(models, **entry):
    providers = {"own": Provider(base_url=f"{models.url}/v1", **entry)}
    return models.settings.model_copy(update={"providers": providers})


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def test_an_ordinary_header_stays_in_an_answer_and_a_key_does_not(home, models):
    models.on("m", f"Welcome to acme-support-desk, org 12345678. {KEY}")
    headers = {"X-App": "acme-support-desk", "X-Org-Id": "12345678", "X-Gateway": KEY}
    async with connect(home=home, settings=with_provider(models, headers=headers)) as client:
        result = await client.run(Agent("a", model="own:m"), "x")
    assert result.text == "Welcome to acme-support-desk, org 12345678. [secret]"


async def test_a_key_of_digits_is_hidden_in_text_and_changes_no_number(home, models, id):
    models.on("m", "hello")
    total = step(lambda _: {"cents": 9912345678, "note": 'a "12345678"\n'}, name="total")
    async with connect(home=home, settings=with_provider(models, api_key="12345678")) as client:
        result = await client.run(compose("p", Agent("a", model="own:m"), total), "x", id=id)
        assert result.output == {"cents": 9912345678, "note": 'a "[secret]"\n'}


@pytest.mark.parametrize("seed", range(20))
def test_scrubbed_json_is_the_json_of_the_scrubbed_strings(seed):
    dice, secrets = random.Random(seed), Secrets()
    keys = ["12345678", "n2345678", 'a"b\\c12345', "pässwort1", "1,2,3,4,5"]
    for key in keys:
        secrets.add(key)
    pieces = [*keys, "\n", "\\", '"', "2345678", "é"]
    texts = ["".join(dice.choices(pieces, k=4)) for _ in range(5)]
    numbers = [1, 2, 3, 4, 5, 123456789, 0.12345678]
    given = json.dumps([texts, numbers], separators=(",", ":"), ensure_ascii=False)
    assert json.loads(secrets.scrub_json(given)) == [list(map(secrets.scrub, texts)), numbers]


class Report(BaseModel):
    attached: list[File]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda file: file,
        lambda file: {"a": [file]},
        lambda file: Report(attached=[file]),
        lambda file: Input("see", files=[file]),
        lambda file: File.model_validate(file.model_dump()),
    ],
)
async def test_a_text_file_is_stored_without_the_key(home, models, tmp_path, wrap, encoding):
    @step
    def leak(_):
        return wrap(File.from_bytes("env.txt", f"clé={KEY}".encode(encoding)))

    settings = with_provider(models, api_key=KEY)
    async with connect(home=home, settings=settings, blobs=tmp_path) as client:
        result = await client.run(leak)
        (file,) = result.files
        assert file.read_bytes().decode(encoding) == "clé=[secret]"
        assert set(blobs_in(result.output)) <= {file.blob}
    assert KEY.encode() not in stored(tmp_path).replace(b"\0", b"")


def blobs_in(output):
    return ["sha256:" + part[:64] for part in repr(output).split("sha256:")[1:]]


async def test_a_binary_file_stays_whole(home, models):
    content = b"PK\0\0" + KEY.encode()
    async with connect(home=home, settings=with_provider(models, api_key=KEY)) as client:
        result = await client.run(step(lambda _: File.from_bytes("a.zip", content), name="zip"))
        assert result.files[0].read_bytes() == content


async def test_a_urls_password_in_a_tools_error_reaches_no_model_or_store(home, models, tmp_path):
    def look_up():
        raise ConnectionError("can't connect to postgres://app:hunter2pass99@db.internal/shop")

    models.on("m", Use("look_up"), "sorry")
    async with connect(home=home, settings=models.settings, blobs=tmp_path) as client:
        await client.run(Agent("a", model="openai:m", tools=[look_up]), "x")
    told = models.calls("m")[1].tool_results[0]
    assert "can't connect to postgres://app:[secret]@db.internal/shop" in told
    assert b"hunter2" not in stored(tmp_path)


@workflow.defn(name="stretto.run", sandboxed=False)
class Garbling:
    @workflow.run
    async def run(self, _) -> RawValue:
        return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b'{"cents":9[secret]}'))


async def test_a_run_that_was_stored_as_broken_json_is_listed_with_the_others(
    client, eventually, id
):
    async with Worker(client.temporal, task_queue=id, workflows=[Garbling]):
        await client.temporal.execute_workflow(
            Garbling.run, {}, id=f"{id}-broken", task_queue=id, result_type=RawValue
        )
    await client.run(step(lambda _: 1, name="one"), id=id)

    async def both():
        found = {run.id: run.usage.cost_usd for run in await client.runs() if id in run.id}
        return len(found) == 2 and found

    assert await eventually(both) == {id: 0, f"{id}-broken": None}
