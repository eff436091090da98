"""In an evaluation, each version of a call has a key of its own, so none replaces another.

Nothing counts as passed over there. Instead, no effect at all is made without leave.
"""

from stretto.core.data.plain import digest
from stretto.core.wire.plans import MapPlan
from stretto.core.wire.reuse import Basis, Change
from stretto.core.wire.runs import Journal, RunRequest


def as_seen_by(request: RunRequest, journal: Journal) -> Journal:
    """A trial has no use for what other variants have done or wasted."""
    of_trials = isinstance(request.plan, MapPlan) and request.plan.step.kind == "trial"
    if request.continued or not (request.parent and (of_trials or request.parent.ambient.trial)):
        return journal
    return journal.model_copy(
        update={name: {} for name in ("effects", "acted", "wasted", "charged")}
    )


def unallowed(path: str) -> Change:
    return Change(path=path, reason="would act, and the evaluation has no leave", can_keep=False)


def version_key(key: str, today: Basis, journal: Journal) -> str:
    """The first version has the key that the call would have in any run."""
    first, own = journal.calls.get(key), digest(key, today.depends)
    return own if own in journal.calls or (first and today.differences(first.depends)) else key
