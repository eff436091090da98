"""Runs every shape while workers and the server are killed and the provider misbehaves.

Prints a report as JSON. Exits with 1 if a run was lost or wrong, a finished call was repeated or
not charged, or something was done before its approval.
A repeat whose answer reached its worker in the instant of that worker's death is listed apart.
"""

import argparse
import asyncio
import json
import logging
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from .trial import trial

parser = argparse.ArgumentParser(
    "scripts/chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
)
option = parser.add_argument
option("--seed", type=int, default=1, help="fixes the mix, the faults and the times of kills")
option("--runs", type=int, default=1000, help="shared evenly among the shapes")
option("--wide", action="store_true", help="make each run a map of 300 rows")
option("--seconds", type=float, default=270, help="over which runs start and kills fall")
option("--open", type=int, default=80, help="with this many runs open, the next one waits")
option("--workers", type=int, default=3, help="processes that serve at once")
option("--apps", type=int, default=1, help="processes that run a share of the runs themselves")
option("--worker-kills", type=int, default=50, help="with SIGKILL, of workers and apps")
option("--blind", type=float, default=0.5, help="the share of kills that follow a short cut-off")
option(
    "--cut-offs", type=float, default=0.01, help="for each run: a process loses Temporal for 12 s"
)
option("--task-failures", type=float, default=0.01, help="the share of workflow tasks that fail")
option("--evictions", type=float, default=0.2, help="the share of runs evicted from their cache")
option("--no-restart", action="store_true", help="don't replace a killed worker")
option("--server-kills", type=int, default=10, help="with SIGKILL")
option("--outage", type=float, default=2, help="seconds for which a killed server stays down")
option("--fault-rate", type=float, default=0.12, help="the share of requests that fail")
option("--latency", type=float, default=0.5, help="mean seconds that an answer takes")
option("--instant", type=float, default=0.25, help="seconds from an answer to its receipt, at most")
options = parser.parse_args()
if min(options.runs, options.workers - options.no_restart * options.worker_kills) < 1:
    parser.error("a trial needs a run, and a worker that stays alive")

signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so as to clean up
logging.getLogger("stretto").setLevel(logging.ERROR)
logging.getLogger("temporalio").setLevel(logging.CRITICAL)
folder = Path(tempfile.mkdtemp(prefix="stretto-chaos-"))
report = asyncio.run(trial(options, folder))
print(json.dumps(report, indent=1))
if any(
    map(report.get, ("lost_or_wrong", "repeated", "unapproved", "mischarged", "crashed_workers"))
):
    sys.exit(f"Failed. The workers' logs and the server's home are in {folder}")
shutil.rmtree(folder)
