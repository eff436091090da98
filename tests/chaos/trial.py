"""One trial: runs of every shape arrive at a steady rate while processes die around them."""

import asyncio
import random
import statistics
import time
from collections import Counter

from temporalio.service import RPCError

from stretto import RunFailed, Settings, connect
from stretto.testing import Models

from . import judge
from .answers import SHAPES
from .fleet import QUEUE, Fleet
from .provider import Provider

_TRIES = 30
_STANDSTILL = 90
"""Seconds without the end of any run, after which those still open count as lost."""


async def trial(options, folder):
    dice = random.Random(options.seed)
    provider = Provider(options.seed, options.fault_rate, options.latency)
    mix = ["map"] if options.wide else list(SHAPES)
    shapes = [mix[number % len(mix)] for number in range(options.runs)]
    dice.shuffle(shapes)
    failures, wrong = Counter(), {}
    with Models() as models:
        models.on("*", provider)
        async with (
            Fleet(folder, models.env) as fleet,
            connect(
                home=fleet.home, blobs=fleet.home / "store", settings=Settings(), task_queue=QUEUE
            ) as client,
        ):
            await asyncio.gather(*(fleet.add_worker() for _ in range(options.workers)))
            began, runs = time.monotonic(), {}
            kills = asyncio.gather(
                _kill_workers(
                    fleet, options, _moments(dice, options.worker_kills, options, runs), dice
                ),
                _kill_servers(fleet, options, _moments(dice, options.server_kills, options, runs)),
            )
            for number, shape in enumerate(shapes):
                wide = options.wide or (shape == "map" and shapes[:number].count("map") % 40 == 20)
                id = f"{'wide' if wide else shape}-{number}"
                runs[id] = asyncio.create_task(_see_through(client, shape, id, failures))
                await asyncio.sleep(options.seconds / options.runs)
                if len(busy := [run for run in runs.values() if not run.done()]) >= options.open:
                    await asyncio.wait(busy, timeout=5, return_when=asyncio.FIRST_COMPLETED)
            await kills
            ended, left = True, set(runs.values())
            while ended and left:
                ended, left = await asyncio.wait(left, timeout=_STANDSTILL)
            for id, run in runs.items():
                if fault := "it did not end" if run.cancel() else run.exception() or run.result():
                    wrong[id] = str(fault)[:500]
            seconds, crashed = time.monotonic() - began, fleet.crashed
    repeats = judge.repeats(models.requests, fleet.killed_at)
    delays = judge.takeovers(models.requests, fleet.killed_at, fleet.outages)
    return {
        "seed": options.seed,
        "seconds": round(seconds),
        "runs": len(runs),
        "worker_kills": len(fleet.killed_at),
        "server_kills": len(fleet.outages),
        "faults": dict(provider.injected),
        "resumed_after": dict(failures),
        "requests": len(models.requests),
        "finished_calls": sum(request.finished for request in models.requests),
        "finished_in_outages": sum(
            request.finished and any(a < request.ended_at < b for a, b in fleet.outages)
            for request in models.requests
        ),
        "answered_to_a_killed_worker": sum(
            request.finished and judge.died_under(request, fleet.killed_at)
            for request in models.requests
        ),
        "calls_taken_over": len(delays),
        "takeover_median_s": round(statistics.median(delays), 1) if delays else None,
        "takeover_max_s": round(delays[-1], 1) if delays else None,
        "crashed_workers": crashed,
        "lost_or_wrong": wrong,
        "repeated": [each for each in repeats if not judge.at_a_kill(each)],
        "repeated_at_a_kill": [each for each in repeats if judge.at_a_kill(each)],
    }


async def _see_through(client, shape, id, failures):
    """What is wrong with the run, if anything. Starting an id again resumes or rejoins it."""
    tries = 0
    while True:
        try:
            text = (await client.run(shape, id, id=id)).text
            return None if text in SHAPES[shape](id) else f"it gave {text!r}"
        except RunFailed as failure:
            failures[failure.error.kind] += 1
            # No injected fault looks like a bug of the engine's, so a resume must not hide one.
            if failure.error.kind in ("error", "config") or (tries := tries + 1) == _TRIES:
                raise
        except RPCError:
            await asyncio.sleep(1)


def _moments(dice, count, options, runs):
    """One in each equal part of the trial, counted in runs that have been started."""

    async def reached(share):
        while len(runs) < share * options.runs:
            await asyncio.sleep(0.05)

    return [reached((part + dice.uniform(0.3, 1)) / count) for part in range(count)]


async def _kill_workers(fleet, options, moments, dice):
    async with asyncio.TaskGroup() as replacements:
        for moment in moments:
            await moment
            while not (serving := fleet.serving):
                await asyncio.sleep(0.1)
            fleet.kill_worker(serving[int(dice.random() * len(serving))])
            if not options.no_restart:
                replacements.create_task(fleet.add_worker())


async def _kill_servers(fleet, options, moments):
    for moment in moments:
        await moment
        await fleet.kill_server(options.outage)
