"""Reads the model server's log and the ledger for what went wrong, and for how long runs stood."""

import math
import re
from collections import defaultdict
from itertools import pairwise

from .answers import task_of

USAGE = 10, 10_000
"""Of each whole answer. So many output tokens that estimates for cut ones don't add up to it."""


def content_of(request):
    """The same for each try of a call, whatever key it carries and whatever else it says."""
    turn = sum(message.role == "assistant" for message in request.messages)
    return request.model, task_of(request), turn


def worker_of(request):
    """Each worker process has an API key of its own."""
    key = request.headers.get("Authorization") or request.headers["X-Api-Key"]
    return int(re.search(r"\d+$", key)[0])


def repeats(requests, killed_at):
    """Each whole answer that was asked for again, even if the second try didn't finish.

    An answer sent to a worker that was already killed reached nobody: that call was in flight.
    """
    found = {}
    for identity in (content_of, lambda request: request.headers["Idempotency-Key"]):
        for tries in _grouped(requests, identity):
            for request, again in pairwise(tries):
                if request.finished and not died_under(request, killed_at):
                    found[request] = again
    return [
        {
            "call": repr(content_of(request))[:200],
            "worker": worker_of(request),
            "asked_again_after_s": round(again.started_at - request.ended_at, 3),
            "same_key": request.headers["Idempotency-Key"] == again.headers["Idempotency-Key"],
            "answered_before_kill_ms": _lead(request, killed_at),
        }
        for request, again in found.items()
    ]


def at_a_kill(repeat, instant):
    lead = repeat["answered_before_kill_ms"]
    return lead is not None and lead <= instant * 1000 and repeat["same_key"]


def repeated_effects(effects, killed_at):
    """In the form of `repeats`."""
    found = []
    for tries in _grouped(effects, lambda effect: effect["about"]):
        for effect, again in pairwise(tries):
            death = killed_at.get(effect["worker"])
            found.append(
                {
                    "call": effect["about"],
                    "worker": effect["worker"],
                    "same_key": effect["key"] == again["key"],
                    "answered_before_kill_ms": death and round((death - effect["at"]) * 1000, 1),
                }
            )
    return found


def unapproved(requests, effects, approvals):
    """What needs an approval, and was done before it had one."""
    done = [(each["about"], each["at"]) for each in effects if each["about"].endswith(" pay")]
    done += [
        (f"{run_of(each)} gated", each.started_at) for each in requests if each.model == "gated"
    ]
    first = {each["about"]: each["at"] for each in reversed(approvals)}
    return [about for about, at in done if at < first.get(about, math.inf)]


def mischarged(requests, tokens):
    """Runs that were charged for fewer answers than they used, or for more than were given."""
    found = {}
    for tries in _grouped(requests, run_of):
        id, whole = run_of(tries[0]), [each for each in tries if each.finished]
        least = len({content_of(each) for each in whole})
        if id.startswith("race"):  # a loser may be stopped with its answer on the way
            least = 2
        if id in tokens and not least <= (charged := (tokens[id] or 0) // USAGE[1]) <= len(whole):
            found[id] = f"{charged} calls were charged, of {len(whole)} answered"
    return found


def run_of(request):
    return re.search(r"[a-z]+-\d+", task_of(request).lower())[0]


def takeovers(requests, killed_at, outages):
    """Seconds from a worker's death until each of its calls in flight was made by another.

    Waits that overlap an outage of the server, or a cut-off, are left out.
    """
    delays = []
    for tries in _grouped(requests, content_of):
        for request, again in pairwise(tries):
            death = killed_at.get(worker_of(request))
            cut_off = died_under(request, killed_at)
            if cut_off and not any(a < again.started_at and death < b for a, b in outages):
                delays.append(again.started_at - death)
    return sorted(delays)


def died_under(request, killed_at):
    return killed_at.get(worker_of(request), math.inf) < request.ended_at


def _grouped(requests, identity):
    groups = defaultdict(list)
    for request in requests:
        groups[identity(request)].append(request)
    return groups.values()


def _lead(request, killed_at):
    death = killed_at.get(worker_of(request))
    return None if death is None else round((death - request.ended_at) * 1000, 1)
