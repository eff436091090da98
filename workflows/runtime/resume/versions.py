"""In an evaluation, each version of a call has a key of its own, so none replaces another.

Nothing counts as passed over there. Instead, no effect at all is made without leave.
"""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel

from stretto.core.data.plain import digest
from stretto.core.data.usage import Account
from stretto.core.wire.calls import CallKind, Outcome
from stretto.core.wire.plans import MapPlan
from stretto.core.wire.reuse import Basis, Change
from stretto.core.wire.runs import Journal, RunRequest
from stretto.workflows.runtime.run import Caller, Run

_BAD_ANSWERS = ("invalid_output", "missing_output", "truncated", "refused")
"""These stand. Asking again each time would let a score creep up."""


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


async def in_trial(
    run: Run,
    caller: Caller,
    call: tuple[CallKind, BaseModel, str],
    today: Basis,
    under: Callable[[str], Awaitable[Outcome]],
    stop: Callable[[Change], Awaitable[object]],
) -> Outcome:
    """`call` is its kind, request and usual key. `under` reuses or makes it under a key."""
    (kind, request, key), journal, trial = call, run.journal, caller.ambient.trial
    assert trial
    if kind == "model" or not today.effect:
        # Its latest draw goes by the model that really answers, whoever has chosen that.
        draw = digest("draw", key, trial.sample, today.depends.get("its model"))
        if trial.fresh:
            run.log.decide(draw, trial.fresh)
        if (fresh := trial.fresh or journal.decisions.get(draw)) or trial.sample:
            key = digest(key, fresh, trial.sample)
    # The request has the limits, which a bad answer may be due to.
    asked = digest(key, today.depends, request.model_dump(mode="json", exclude={"cache"}))
    if stands := journal.decisions.get(asked):
        caller.tally.add(Account(total=(outcome := Outcome.model_validate(stands)).spend))
        return outcome
    first, own = journal.calls.get(key), digest(key, today.depends)
    if own in journal.calls or (first and today.differences(first.depends)):
        key = own  # the first version has the key that the call would have in any run
    if today.effect and key not in journal.calls and not trial.allows(caller.path):
        await stop(unallowed(caller.path))
    outcome = await under(key)
    if (error := outcome.error) and error.kind in _BAD_ANSWERS and not error.transient:
        run.log.decide(asked, outcome.model_dump(mode="json", include={"error", "spend"}))
    caller.tally.waited_until(caller.tally.clock + outcome.ms / 1000)
    return outcome
