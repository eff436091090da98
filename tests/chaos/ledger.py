"""A file in which each process of a trial notes its approvals, its effects and its faults."""

import json
import os
import time
from pathlib import Path


def write(what, about, key=""):
    entry = {"what": what, "about": about, "key": key, "at": time.time()}
    with open(os.environ["CHAOS_LEDGER"], "a") as file:
        file.write(json.dumps(entry | {"worker": int(os.environ.get("CHAOS_WORKER", -1))}) + "\n")


def read(what):
    entries = map(json.loads, Path(os.environ["CHAOS_LEDGER"]).read_text().splitlines())
    return [entry for entry in entries if entry["what"] == what]
