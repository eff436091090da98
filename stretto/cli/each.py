"""`stretto run --each`, and `stretto resume` for such a run."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from stretto.batch.claims import Claim, Claims
from stretto.batch.columns import Columns
from stretto.batch.progress import Progress
from stretto.batch.reading import exists
from stretto.batch.results import Results
from stretto.batch.storing import Overlap, as_input, compare, store_rows, stored_jobs, with_sample
from stretto.cli.attending import budget_flag, cancelling_on_interrupt, ending_of, leave
from stretto.cli.failures import FAILED
from stretto.cli.output import command, counted, dollars, emit_json, note
from stretto.cli.views.each_progress import showing
from stretto.cli.views.words import duration, savings
from stretto.client.client import Client
from stretto.client.handle import Handle
from stretto.client.history.following import follow_rows
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.ids import chosen_id, id_taken, new_id
from stretto.core.code import registry
from stretto.core.code.dependencies import dependencies
from stretto.core.data.errors import RunNotFound, StepError, UsageError
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.plain import as_text, digest
from stretto.core.data.results import Result
from stretto.core.data.sampling import Estimate
from stretto.core.data.values import Value
from stretto.core.steps.step import Step
from stretto.core.wire.plans import (
    CONCURRENCY,
    MAX_CONCURRENCY,
    FlowPlan,
    FunctionPlan,
    Plan,
    parts,
)
from stretto.core.wire.runs import RunRequest
from stretto.core.wire.shards import Batch

_FEW_ROWS = 10


async def run_each(
    client: Client,
    step: Step[Any, Any] | str,
    *,
    each: Path,
    out: Path | None,
    key: str | None = None,
    concurrency: int | None = None,
    sample: int | None = None,
    id: str | None = None,
    detach: bool = False,
    json: bool = False,
    **options: Any,
) -> int:
    """Run the step on each row of a file, and return the exit status."""
    if out is None:
        raise UsageError("--each needs a file for the results. Add: --out results.jsonl")
    name = step if isinstance(step, str) else step.name
    request = await _request(client, id) if id else None
    id = id or new_id(name)
    if request and (request.name, request.value.form) != (name, "batch"):
        raise id_taken(id)
    job = _Job(client, name, Claim(id=id, out=(out := out.resolve()), each=each.resolve()), request)
    if job.earlier and (key := key or job.earlier.key) != job.earlier.key:
        raise UsageError(
            f'run "{id}" was not keyed by "{key}". Leave out --key, or choose a new id.'
        )
    with job.holding():
        batch = await job.read(each, key, step, concurrency)
        if sample:
            batch = await with_sample(client.connection.blobs, batch, sample)
        results = job.results(batch, (await job.overlap(batch)).same)
        handle = await client.start(step, as_input(batch), id=id, **options)
        return await job.deliver(handle, batch, results, detach=detach, json=json)


async def resume_each(
    client: Client,
    id: str,
    *,
    out: Path | None = None,
    concurrency: int | None = None,
    detach: bool = False,
    json: bool = False,
    **options: Any,
) -> int:
    """Carry on a batch, and return the exit status. `options` go to `Client.start_resume`."""
    request = (await start_of(LiveHistories(client.temporal), id, None)).request
    claim = Claims(client.connection.home).of_run(id)
    if out:
        claim = Claim(id=id, out=out.resolve(), each=claim and claim.each)
    if claim is None:
        again = command("resume", id, "--out", "results.jsonl")
        raise UsageError(f'run "{id}" was started elsewhere. Say where its results go: {again}')
    job = _Job(client, request.name, claim, request)
    earlier = Batch.model_validate(request.value.data)
    with job.holding():
        slots = job.slots(concurrency)
        batch = earlier.model_copy(update={"concurrency": slots, "sample": None, "sampled": []})
        if claim.each and exists(claim.each):
            batch = await job.read(claim.each, earlier.key, request.name, concurrency)
        overlap = await job.overlap(batch)
        if earlier.rows - overlap.kept > max(_FEW_ROWS, overlap.kept):
            again = command("run", job.name, "--each", claim.each, "--out", claim.out, "--id", id)
            raise UsageError(
                f"most rows of {claim.each} have changed since run {id}. Move the file away to "
                f"carry on with the old rows, or run the new ones: {again}"
            )
        if changed := batch.rows - overlap.kept:
            note(f"{claim.each} has {counted(changed, 'new or changed row')}.")
        results = job.results(batch, overlap.same)
        del overlap
        handle = await client.start_resume(id, rows=as_input(batch), **options)
        return await job.deliver(handle, batch, results, detach=detach, json=json)


async def fork_each(
    client: Client,
    id: str,
    request: RunRequest,
    fork: str | None,
    out: Path,
    detach: bool,
    json: bool,
    **options: Any,
) -> int:
    """Fork a batch, on the rows that it had, and return the exit status."""
    fork, batch = chosen_id(fork, id), Batch.model_validate(request.value.data)
    if await _request(client, fork):
        raise id_taken(fork)
    job = _Job(client, request.name, Claim(id=fork, out=out.resolve(), each=None), None)
    with job.holding():
        results = job.results(batch, {})
        handle = await client.start_fork(id, fork, **options)
        return await job.deliver(handle, batch, results, detach=detach, json=json)


async def rows_today(client: Client, id: str, request: RunRequest) -> Value | None:
    """The batch as its file has it now, if this machine knows that file."""
    claim = Claims(client.connection.home).of_run(id)
    if not (claim and claim.each and exists(claim.each)):
        return None
    job = _Job(client, request.name, claim, request)
    return as_input(await job.read(claim.each, request.value.data.get("key"), request.name, None))


async def _request(client: Client, id: str) -> RunRequest | None:
    try:
        return (await start_of(LiveHistories(client.temporal), id, None)).request
    except RunNotFound:
        return None


class _Job:
    """What a first run and a resume have in common."""

    def __init__(self, client: Client, name: str, claim: Claim, request: RunRequest | None) -> None:
        self.name, self.claim = name, claim
        self.earlier = Batch.model_validate(request.value.data) if request else None
        self._client, self._blobs = client, client.connection.blobs
        self._claims = Claims(client.connection.home)

    def holding(self) -> AbstractContextManager[None]:
        return self._claims.holding(self.claim, resuming=self.earlier is not None)

    def results(self, batch: Batch, unchanged: Mapping[str, int]) -> Results:
        return Results(self.claim.out, self._claims.ledger(self.claim), batch.rows, unchanged)

    def slots(self, concurrency: int | None) -> int:
        if concurrency is None:
            return self.earlier.concurrency if self.earlier else CONCURRENCY
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise UsageError(f"--concurrency is {concurrency}. Choose 1 to {MAX_CONCURRENCY:,}.")
        return concurrency

    async def read(
        self, each: Path, key: str | None, step: Step[Any, Any] | str, concurrency: int | None
    ) -> Batch:
        known = self._client.plugin.host.catalog.steps.get(step) if isinstance(step, str) else step
        columns, plan = (Columns(known.input_type), known.plan) if known else (Columns(), None)
        slots = self.slots(concurrency)
        return await store_rows(self._blobs, each, key, columns, plan, slots, self.earlier)

    async def overlap(self, batch: Batch) -> Overlap:
        return await compare(self._blobs, self.earlier, batch) if self.earlier else Overlap(0, {})

    async def deliver(
        self, handle: Handle[Any], batch: Batch, results: Results, *, detach: bool, json: bool
    ) -> int:
        id, source = handle.id, LiveHistories(self._client.temporal)
        handle = Handle(handle.connection, id, handle.run_id)  # its output isn't the step's type
        again = command("resume", id)
        running = (await start_of(source, id, handle.run_id)).request
        made_by = [running.plan and _versions(running.plan), running.model, running.values]
        definition = digest(*made_by, self._client.plugin.services.settings.model)
        if (before := self._claims.of_run(id)) and before.definition not in (None, definition):
            results.forget_earlier()
        self._claims.record(self.claim.model_copy(update={"definition": definition}))
        if (under_way := Batch.model_validate(running.value.data)).shards != batch.shards:
            cancel = command("cancel", id)
            raise UsageError(f'run "{id}" is still running, on other rows. Stop it first: {cancel}')
        if detach:
            note(f"To write its results to {self.claim.out}: {again}")
            return await leave(handle, json=json)
        rows = results.expected = under_way.sample.lengths if under_way.sample else results.expected
        note(f"run {id}: {counted(len(rows), 'row')}, {batch.concurrency:,} at a time")
        progress, began = Progress(len(rows), results.missing), time.monotonic()

        def on_row(row: dict[str, Any]) -> None:
            progress.add(row, new=results.add(row["index"], row))

        with cancelling_on_interrupt(handle, again), showing(progress, handle) as paused:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(follow_rows(source, id, handle.run_id, self.name, on_row))
                result = await ending_of(handle, paused)
        unfinished = results.missing
        if unfinished and not result.error:  # as when a shard's history has been deleted
            lost = f"{counted(unfinished, 'result')} could not be read from the run's history."
            result.status, result.error = "failed", describe(StepError(lost), self.name)
        await self._account_for_the_rest(batch, results, result)
        completed = len(rows) - progress.failed - unfinished
        result.output = {"rows": len(rows), "completed": completed, "failed": progress.failed}
        result.text = as_text(result.output)
        note(_ending(result, unfinished, time.monotonic() - began, self.claim.out, again))
        if json:
            emit_json(result)
        return FAILED if result.error else 0

    async def _account_for_the_rest(
        self, batch: Batch, results: Results, result: Result[Any]
    ) -> None:
        if results.missing:
            reason = result.error and result.error.model_dump()
            async for index, key, _, _ in stored_jobs(self._blobs, batch):
                if index in results.expected and not results.has(index):
                    row = {"key": key, "status": "cancelled", "output": None, "error": reason}
                    results.add(index, row)
        results.tidy()


def _versions(plan: Plan) -> list[Any]:
    """Of the definition, and of all the code that it reaches, as far as this process has that."""
    code = None
    with suppress(StepError):
        if isinstance(plan, FunctionPlan | FlowPlan):
            code = dependencies(registry.find(plan.code)).parts
    return [plan.fingerprint, code, *map(_versions, parts(plan))]


def _foreseen(estimate: Estimate, seen: int) -> str:
    facts = [f"cost {dollars(estimate.cost_usd)}"]
    if estimate.low is not None:
        facts[0] += f" ({dollars(estimate.low)} to {dollars(estimate.high)}, 9 times in 10)"
    if estimate.seconds:
        facts.append(f"{duration(estimate.seconds)} more, unless a rate limit holds it up")
    text = f"Estimate for all {counted(estimate.rows, 'row')}: {', '.join(facts)}."
    if estimate.low is not None and seen < estimate.rows:  # it meets commoner ones 9 times in 10
        rare = f"a kind of row rarer than 1 in {1 / (1 - 0.1 ** (1 / seen)):,.0f}"
        text += f"\n  It may have missed {rare}; a larger --sample narrows that."
    return text


def _ending(result: Result[Any], unfinished: int, seconds: float, out: Path, again: str) -> str:
    rows, completed, failed = result.output.values()
    facts = [f"{completed:,} of {counted(rows, 'row')} completed"]
    facts += [f"{failed:,} failed"] * bool(failed) + [f"{unfinished:,} not run"] * bool(unfinished)
    text = f"{', '.join(facts)}; {seconds:.1f} s, cost {dollars(result.usage.cost_usd)}: {out}"
    text += savings(result)
    if estimate := result.estimate:
        text += f"\n{_foreseen(estimate, completed)}"
    if result.error is None:
        return f"{text}\n  To run the rest: {again}" if estimate and estimate.rows > rows else text
    if result.error.kind == "changed":  # it names both ways on
        return f"{text}\n{RunFailed(result)}"
    if result.error.kind == "budget":
        again += f" {budget_flag(result.error)}"
    which = "every row, not only the sample" if estimate else "the rows that have not completed"
    return f"{text}\n{RunFailed(result)}\n  To run {which}: {again}"
