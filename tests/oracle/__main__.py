"""Runs seeded random cases on a temporary server, and compares each with the interpreter."""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from oracle.cases import check_all

from stretto import connect
from stretto.testing import Models
from stretto.workers.local_server.server import stop_server


async def main(options, folder):
    seeds = options.seeds or range(options.first, options.first + options.cases)
    with Models() as models:
        async with connect(home=folder / "home", settings=models.settings) as client:
            return await check_all(seeds, client, models, folder, options.at_once)


parser = argparse.ArgumentParser("scripts/oracle", description=__doc__)
parser.add_argument("seeds", nargs="*", type=int, help="replay only these cases")
parser.add_argument("--cases", type=int, default=2000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--at-once", type=int, default=8)
options, began = parser.parse_args(), time.monotonic()
sys.stdout.reconfigure(line_buffering=True)
for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "STRETTO_"))]:
    del os.environ[name]  # the cases must never reach a real cluster
os.environ.update(TEMPORAL_CONFIG_FILE=os.devnull, STRETTO_ALLOW_OPEN="1")
with tempfile.TemporaryDirectory() as temporary:
    try:
        found, counts = asyncio.run(main(options, Path(temporary)))
    finally:
        stop_server(Path(temporary) / "home")
print(", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
print(f"{len(found)} of {counts['cases']} cases disagree, in {time.monotonic() - began:.0f} s")
sys.exit(bool(found))
