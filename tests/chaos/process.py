"""A process of the fleet: `stretto worker`, or an application with a worker of its own.

An application reads a run to make from each line of stdin, and prints how it went.
"""

import asyncio
import json
import os
import random
import sys

import temporalio.bridge.worker

from stretto import connect
from stretto.cli import main

from . import ledger
from .caller import see_through


def fail_tasks(share):
    """After their workflow code has run, so that what it started is in no history."""
    encode = temporalio.bridge.worker.encode_completion
    dice = random.Random(os.environ["OPENAI_API_KEY"])
    failed = set()  # once each, since a client ends a run whose tasks keep failing

    async def or_fail(completion, *given, **options):
        if completion.successful.commands and dice.random() < share * (
            completion.run_id not in failed
        ):
            failed.add(completion.run_id)
            ledger.write("failed task", completion.run_id)
            raise OSError("the trial fails this workflow task")
        return await encode(completion, *given, **options)

    temporalio.bridge.worker.encode_completion = or_fail


async def application():
    async def make(shape, id):
        print(json.dumps([id, await see_through(client, shape, id)]), flush=True)

    async with connect(project=".") as client, asyncio.TaskGroup() as runs:
        print("Serving its own runs.", file=sys.stderr, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            runs.create_task(make(*line.split()))


if __name__ == "__main__":
    fail_tasks(float(os.environ["CHAOS_TASK_FAILURES"]))
    main() if sys.argv[1:] else asyncio.run(application())
