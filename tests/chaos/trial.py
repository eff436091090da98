"""One trial: runs of every shape arrive at a steady rate while processes die around them."""

import asyncio
import contextlib
import os
import random
import statistics
import time
from collections import Counter

from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.service import RPCError

from stretto import Settings, connect
from stretto.testing import Models

from . import judge, ledger
from .answers import MIX
from .caller import see_through
from .fleet import QUEUE, Fleet
from .provider import Provider

_CUT_OFF, _BLIND = 12, 0.7
"""Seconds. The first is longer than the timeouts of a workflow task and of a heartbeat."""
_STANDSTILL = 90
"""Seconds without the end of any run, after which those still open count as lost."""


async def trial(options, folder):
    dice = random.Random(options.seed)
    provider = Provider(options.seed, options.fault_rate, options.latency)
    mix = ["map"] if options.wide else list(MIX)
    shapes = [mix[number % len(mix)] for number in range(options.runs)]
    dice.shuffle(shapes)
    wrong, ends, own, evictions = {}, {}, set(), []
    cut_offs = int(options.cut_offs * options.runs)
    (folder / "ledger").touch()
    os.environ["CHAOS_LEDGER"] = str(folder / "ledger")
    with Models() as models:
        models.on("*", provider)
        async with (
            Fleet(
                folder, models.env | {"CHAOS_TASK_FAILURES": str(options.task_failures)}
            ) as fleet,
            connect(
                home=fleet.home, blobs=fleet.home / "store", settings=Settings(), task_queue=QUEUE
            ) as client,
        ):
            kinds = [False] * options.workers + [True] * options.apps
            await asyncio.gather(*map(fleet.add_worker, kinds))
            began, runs = time.monotonic(), {}
            kills = asyncio.gather(
                _kill_workers(
                    fleet, options, _moments(dice, options.worker_kills, options, runs), dice
                ),
                _kill_servers(fleet, options, _moments(dice, options.server_kills, options, runs)),
                _cut_off(fleet, _moments(dice, cut_offs, options, runs), dice),
            )
            for number, shape in enumerate(shapes):
                wide = options.wide or (shape == "map" and shapes[:number].count("map") % 40 == 20)
                id = f"{'wide' if wide else shape}-{number}"
                if kinds[number % len(kinds)]:
                    own.add(id)
                runs[id] = asyncio.create_task(_run(client, fleet, shape, id, id in own, dice))
                if dice.random() < options.evictions:
                    evictions.append(asyncio.create_task(_evict(client, id, runs[id], dice)))
                await asyncio.sleep(options.seconds / options.runs)
                if len(busy := [run for run in runs.values() if not run.done()]) >= options.open:
                    await asyncio.wait(busy, timeout=5, return_when=asyncio.FIRST_COMPLETED)
            await kills
            ended, left = True, set(runs.values())
            while ended and left:
                ended, left = await asyncio.wait(left, timeout=_STANDSTILL)
            for id, run in runs.items():
                ends[id] = {"fault": "it did not end"} if run.cancel() else run.result()
                if fault := ends[id]["fault"]:
                    wrong[id] = fault[:500]
            again = await _left_open(client, fleet, {id: ends[id] for id in own}, dice)
            for id in (id for id in again if again[id] != ends[id]):
                wrong[id] = f"it gave {ends[id]}, and then {again[id]}"[:500]
            seconds, crashed = time.monotonic() - began, fleet.crashed
    effects, approvals = ledger.read("effect"), ledger.read("approval")
    repeats = judge.repeats(models.requests, fleet.killed_at)
    repeats += judge.repeated_effects(effects, fleet.killed_at)
    shared = [request for request in models.requests if judge.run_of(request) not in own]
    delays = judge.takeovers(shared, fleet.killed_at, fleet.outages + fleet.cut_offs)
    tokens = {id: end["tokens"] for id, end in ends.items() if "tokens" in end}
    return {
        "seed": options.seed,
        "seconds": round(seconds),
        "runs": len(runs),
        "runs_in_apps": len(own),
        "worker_kills": len(fleet.killed_at),
        "of_those_apps": len(fleet.killed_at.keys() & fleet.apps.keys()),
        "server_kills": len(fleet.outages),
        "cut_offs": cut_offs,
        "failed_tasks": len(ledger.read("failed task")),
        "evictions": len(ledger.read("eviction")),
        "faults": dict(provider.injected),
        "resumed_after": dict(Counter(each["about"] for each in ledger.read("resume"))),
        "results_before_a_lost_commit": len(again),
        "effects": len(effects),
        "approvals": len(approvals),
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
        "unapproved": judge.unapproved(models.requests, effects, approvals),
        "mischarged": judge.mischarged(models.requests, tokens),
        "repeated": [each for each in repeats if not judge.at_a_kill(each, options.instant)],
        "repeated_at_a_kill": [each for each in repeats if judge.at_a_kill(each, options.instant)],
    }


async def _run(client, fleet, shape, id, in_app, dice):
    if in_app:
        return await fleet.run_in_app(shape, id, dice)
    return await see_through(client, shape, id)


async def _evict(client, id, run, dice):
    """Its next workflow task comes with the whole history, so its worker starts from nothing."""
    await asyncio.wait([run], timeout=dice.uniform(0.1, 1.5))
    request = ResetStickyTaskQueueRequest(namespace="default", execution={"workflow_id": id})
    with contextlib.suppress(RPCError):
        if not run.done():
            await client.temporal.workflow_service.reset_sticky_task_queue(request)
            ledger.write("eviction", id)


async def _left_open(client, fleet, ends, dice):
    """Runs whose application died between their result and its commit, each given again."""
    again = {}
    for id, end in ends.items():
        if not end["fault"] and await client.handle(id).status() != "completed":
            await asyncio.sleep(0.5)  # its application may be alive, and about to commit
            again[id] = await fleet.run_in_app(
                id.partition("-")[0].replace("wide", "map"), id, dice
            )
    return again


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
            number = await _one_of(fleet, dice, apps=not options.no_restart)
            await fleet.kill_worker(number, _BLIND * (dice.random() < options.blind))
            if not options.no_restart:
                replacements.create_task(fleet.add_worker(number in fleet.apps))


async def _cut_off(fleet, moments, dice):
    for moment in moments:
        await moment
        await fleet.cut_off(await _one_of(fleet, dice), _CUT_OFF)


async def _one_of(fleet, dice, apps=True):
    while not (serving := [each for each in fleet.serving if apps or each not in fleet.apps]):
        await asyncio.sleep(0.1)
    return serving[int(dice.random() * len(serving))]


async def _kill_servers(fleet, options, moments):
    for moment in moments:
        await moment
        await fleet.kill_server(options.outage)
