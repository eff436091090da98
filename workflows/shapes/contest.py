"""What failover, race and cascade share: trying one candidate, and keeping the score."""

from dataclasses import replace
from typing import Any, Self

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import RunFailed
from stretto.core.data.results import Attempt, Result
from stretto.core.data.usage import Account, Spend
from stretto.core.data.values import Value
from stretto.core.steps.prompts import pick
from stretto.core.wire.plans import ContestPlan, Labels
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.verdict import as_number, for_judge, holds, rating

_OUT_OF_MEANS = ("budget", "limit")


def _salt(scope: Scope) -> str:
    """Its calls are numbered apart, since a resumed contest makes fewer than it first did.

    One with a new input takes over from the one that stood in its place, so that a call whose own
    input is as it was is still reused.
    """
    if scope.run.old_keys:
        return scope.key
    path = scope.path.removeprefix(scope.ambient.stem)
    place = replace(scope, key=scope.run.key("contest", scope.ambient.salt, path))
    salt: str = scope.recall("salt") or place.recall("salt") or scope.key
    for each in (scope, place):
        if each.recall("salt") != salt:
            each.decide(salt, "salt")
    return salt


class Contest:
    """Remembers failed tries, so that a resumed run passes over them, unless nobody won."""

    def __init__(self, plan: ContestPlan, value: Value, scope: Scope) -> None:
        self._plan, self._value = plan, value
        self._scope = scope.but(salt=_salt(scope))
        self._first = trial.stage if (trial := scope.ambient.trial) else 0
        if trial and trial.stage:  # it says nothing of the contests inside this one
            self._scope = self._scope.but(trial=trial.model_copy(update={"stage": 0}))
        self._draft = scope.result
        self._racing = plan.kind == "race"
        labels = Labels()
        self.labels = [labels(candidate.step) for candidate in plan.candidates]
        self.earlier: dict[int, Attempt] = {}
        self.results: dict[int, Result[Any]] = {}

    async def __aenter__(self) -> Self:
        for each in map(Attempt.model_validate, await self._scope.recall_about(self._plan) or []):
            self.earlier[each.index] = each
            if each.outcome in ("failed", "cancelled") or (self._racing and each.outcome != "won"):
                self._scope.leave_out(each.step, as_before=True)
                if self._scope.ambient.trial:  # whose cost is that of a run from scratch
                    self._scope.tally.add(Account(total=Spend(usage=each.usage)))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            self._scope.decide_about(self._plan, None)

    async def attempt(self, index: int, **ambient: Any) -> Attempt:
        """A candidate's own failure is part of the attempt. Its judge's failure is raised."""
        if (earlier := self.earlier.get(index)) and earlier.outcome in ("failed", "cancelled"):
            return self.note(earlier)
        candidate, label = self._plan.candidates[index], self.labels[index]
        scope = self._scope.but(**ambient).apart()
        attempt = Attempt(step=label, index=index, outcome="cancelled")

        def charged() -> None:  # a loser's cost arrives after the contest has ended
            attempt.usage = scope.tally.spent.usage
            if self._racing and self._draft.winner and scope.ambient.trial:
                self._remember()

        scope.tally.on_change = charged
        self._draft.attempts.append(attempt)
        try:
            result = self.results[index] = await scope(candidate.step, self._value, label)
        except RunFailed as failure:
            self.results[index] = failure.result
            attempt.outcome, attempt.error = "failed", failure.error
            attempt.skipped = failure.error.transient and self._plan.kind != "race"
            return self._scored(attempt)
        if result.origin == {"blank": True} and not scope.run.old_keys:
            attempt.outcome, attempt.text = "rejected", result.text
            return self._scored(attempt)
        if not await self._accepts(attempt, result):
            attempt.outcome, attempt.text = "rejected", result.text
        elif self._draft.winner is None:
            attempt.outcome, self._draft.winner = "won", label
        return self._scored(attempt)

    async def _accepts(self, attempt: Attempt, result: Result[Any]) -> bool:
        """Until a score has a threshold, it is enough only where no candidate follows."""
        candidate = self._plan.candidates[attempt.index]
        if candidate.score is None and candidate.accept is None:
            return True
        value = for_judge(self._value, result)
        judging = self._scope.but(salt=f"{self._scope.key}/{self._first + attempt.index}")
        if (by := candidate.score) is not None:
            attempt.score = score = (
                as_number(by, pick(result, by, "score").data)
                if isinstance(by, str)
                else await rating(by, value, judging)
            )
            bar, is_last = candidate.threshold, attempt.index == len(self.labels) - 1
            if not (is_last if bar is None else score >= bar):
                return False
        return candidate.accept is None or await holds(candidate.accept, value, judging)

    def note(self, attempt: Attempt) -> Attempt:
        self._draft.attempts.append(attempt)
        return attempt

    def hurried(self, index: int) -> dict[str, Any]:
        """While another candidate is left, moving on beats retrying."""
        return {"retries": 0, "hurried": True} if index < len(self.labels) - 1 else {}

    def failure(self, attempt: Attempt) -> Exception:
        """The candidate's own error, as the contest's."""
        return RunFailed(self.results.get(attempt.index) or Result(error=attempt.error))

    def exhausted(self) -> StepError:
        attempts = self._draft.attempts
        errors: list[ErrorInfo] = [attempt.error for attempt in attempts if attempt.error]
        for error in errors:
            if error.kind in _OUT_OF_MEANS:
                return StepError(error.message, error.kind)
        told = "; ".join(f"{a.step}: {a.error.message if a.error else a.outcome}" for a in attempts)
        transient = len(errors) == len(attempts) and all(error.transient for error in errors)
        return StepError(f"no candidate won. {told}", "exhausted", transient=transient)

    def _scored(self, attempt: Attempt) -> Attempt:
        self._draft.attempts.sort(key=lambda each: each.index)
        self._scope.emit("attempt_finished", step=attempt.step, outcome=attempt.outcome)
        if attempt.outcome == ("won" if self._racing else "failed"):
            self._remember()
        return attempt

    def _remember(self) -> None:
        kept = [a.model_dump() for a in self._draft.attempts if self._racing or a.error]
        self._scope.decide_about(self._plan, kept)
