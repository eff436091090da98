"""Decides for each call of a resumed run: answer it from the journal, make it, or stop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from pydantic import BaseModel
from temporalio import workflow

from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json, digest
from stretto.core.data.results import Result
from stretto.core.data.usage import Account
from stretto.core.wire.calls import BlobLoad, CallKind, Outcome
from stretto.core.wire.plans import FunctionPlan, Plan
from stretto.core.wire.reuse import (
    BASE_URL,
    OWN_CODE,
    STEP,
    Action,
    Basis,
    Change,
    Choices,
    Needs,
    Place,
)
from stretto.core.wire.runs import Journal
from stretto.workflows.runtime.calls import Calls, value_of
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.open_work import OpenWork
from stretto.workflows.runtime.resume.course import Course
from stretto.workflows.runtime.resume.effects import Effect, Effects, standing
from stretto.workflows.runtime.resume.forecast import Forecast
from stretto.workflows.runtime.resume.motion import Motion
from stretto.workflows.runtime.resume.recall import Recall
from stretto.workflows.runtime.resume.rollover import Rollover
from stretto.workflows.runtime.resume.today import Today
from stretto.workflows.runtime.resume.versions import as_seen_by, in_trial
from stretto.workflows.runtime.run import Caller, Run

_DEFAULT_MODEL = Needs(subjects=["model:"])
"""A flow's agents may have no other."""
_CHOICES = "choices"


class Reuse:
    """A choice about a call or an agent is a decision under its key.

    `use` is the key that stands for it from then on, and `kept` what it was kept in spite of.
    """

    course: Course | None = None
    effects: Effects | None = None
    _recall: Recall

    def __init__(self, run: Run, calls: Calls) -> None:
        self._run, self._calls = run, calls
        self.today = Today(run, calls)
        self.choices = run.request.choices
        self.changes: list[Change] = []
        self.formerly: dict[str, list[str]] = {}
        """For a function's call, the keys that it would have had with other source in format 1."""
        self.rehearsal = Forecast(rehearser) if (rehearser := host().rehearsal) else None
        self.motion = Motion(OpenWork() if rehearser else run.open_work)  # no signal arrives there
        self.motion.holds.append(lambda: bool(self.today.waiting))
        self.rollover = Rollover(run, calls, self.motion.settles)
        self.main: asyncio.Task[Any] | None = None

    async def load(self) -> None:
        run = self._run
        if blob := run.request.journal:
            loaded = await self._calls.free_call("load", BlobLoad(blob=blob))
            run.journal = as_seen_by(run.request, Journal.model_validate(loaded))
            self._recall = Recall(run.journal, self._calls.pause, self.motion.is_held)
            self.motion.answering = lambda: self._recall.busy
            run.keep_running(self._recall.keep_answering())

    async def begin(self, outside: Caller, plan: Plan, label: str) -> None:
        """Once the plan is known, and before its first step."""
        run, request = self._run, self._run.request
        if run.journal.effects or request.passed_over or self.rehearsal:
            self.course = Course(outside.ambient.place.site + STEP + label, plan)
            self.effects = Effects(run.journal, self.course, request)
        if not request.journal or run.format == 1:
            return
        stamp = await self.today.stamp(plan, outside.ambient)  # one look-up for the whole plan
        if request.parent is None:
            stamp = self._of_run(stamp, await self.today.basis(_DEFAULT_MODEL))
            earlier = run.journal.decisions.get(_CHOICES)
            # What it came to has a decision of its own, so this is for what it didn't.
            steps = earlier["steps"] if earlier and earlier["stamp"] == stamp else {}
            self.choices = Choices(
                steps=steps | self.choices.steps, new=self.choices.new, stamp=stamp
            )
            if earlier or self.choices.steps:
                self._run.log.decide(_CHOICES, {"stamp": stamp, "steps": self.choices.steps})

    def stamp_to_record(self, outside: Caller, plan: Plan) -> str:
        """What a resume will have as its `choices.stamp`, unless something is edited."""
        stamp = self.today.stamp_to_record(plan, outside.ambient)
        return self._of_run(stamp, self.today.basis_to_record(_DEFAULT_MODEL))

    def _of_run(self, stamp: str, default: Basis) -> str:
        request = self._run.request
        rows = request.value.data["shards"] if request.value.form == "batch" else None
        return digest(stamp, default.depends, request.redo, rows, request.values, request.model)

    @contextmanager
    def running(self, place: Place, plan: Plan) -> Iterator[None]:
        self.motion.steps += 1
        if self.course is None or place.actor:
            yield
        else:
            with self.course.running(place.site, plan):
                yield

    def has(self, key: str) -> bool:
        return self._used(key) in self._run.journal.calls

    async def call(
        self,
        caller: Caller,
        kind: CallKind,
        request: BaseModel,
        own: str,
        needs: Needs,
        retries: int,
    ) -> Json:
        under = partial(self._outcome, caller, kind, request, needs=needs, retries=retries)
        if not caller.ambient.trial:
            return value_of(await under(own))
        call, today = (kind, request, self._used(own)), await self.today.basis(needs)
        return value_of(await in_trial(self._run, caller, call, today, under, self.stop))

    async def _outcome(
        self,
        caller: Caller,
        kind: CallKind,
        request: BaseModel,
        own: str,
        needs: Needs,
        retries: int,
    ) -> Outcome:
        journal, key, outcome, reason = self._run.journal, own, None, "it has not run"
        if self._run.request.journal or self.effects or caller.ambient.pinned:
            key, outcome, reason = await self._recorded(caller, own, needs)
        if wasted := journal.wasted.get(key):
            caller.tally.add(Account(total=wasted))
        if outcome:
            await self._recall.turn_of(key)
            own_call = key in journal.carried
            saved = 0 if own_call else outcome.spend.usage.cost_usd or 0
            caller.tally.add(
                Account(total=outcome.spend, reused=not own_call, made=own_call, reused_usd=saved)
            )
            if self.rehearsal and kind != "seat":
                self.rehearsal.note(caller.path, "reuse", reason)
            if not (own_call or self.rollover.catching_up or self.rehearsal or kind == "seat"):
                self._run.log.reused(caller.path, caller.span, {"key": key, "kind": kind})
            return outcome
        if self._run.old_keys and self._run.origin != self._run.lineage:
            await self._before_old_forks_call(caller, needs)
        if self.changes and not self.rehearsal:
            await self.stop()
        if self.rehearsal:
            await self.rehearsal.halt(caller.path, "run", reason)
        async with self.rollover.admitted():
            made = await self._calls.make(caller, kind, request, key, needs, retries)
        if made.stale:
            today = await self.today.basis(needs)
            reason = f"has acted, and {has_changed(today.differences(made.depends))}"
            if (again := await self.choose(caller, own, today, reason)) != key:
                made = await self._calls.make(caller, kind, request, again, needs, retries)
        return made

    async def _recorded(
        self, caller: Caller, own: str, needs: Needs
    ) -> tuple[str, Outcome | None, str]:
        """The key to use, the outcome if it is reused, and why."""
        journal, pinned = self._run.journal, caller.ambient.pinned
        key = self.claim(own)
        outcome = journal.calls.get(key)
        if outcome is None:
            if pinned:
                raise StepError(
                    "it had no result in the run before, and an effect has followed since."
                )
            old = None
            if key not in journal.acted:
                old = await self._before_call(caller, own, needs)
                old = old or await self._before_old_call(caller, own, needs)
            if old is None:
                return key, None, "it has no finished call for this input"
            return old, journal.calls[old], "it is kept"
        if key in journal.carried or pinned == "all" or (pinned and not outcome.effect):
            return key, outcome, "its agent has acted since"
        if not outcome.depends:
            return key, outcome, "nothing has changed"
        today = await self.today.basis(needs)
        if not (differences := self.differences(own, outcome.depends, today)):
            return key, outcome, "nothing has changed"
        if earlier := journal.earlier.get(version := digest(key, today.depends)):
            self._run.log.add("restored", caller.path, "", {"key": key, "version": version})
            return key, earlier, "an edit was undone"
        reason = has_changed(differences)
        if differences == [BASE_URL] or (outcome.effect and not needs.read_only):
            done = "has acted" if outcome.effect else "has answered"
            if (new := await self.choose(caller, own, today, f"{done}, and {reason}")) == key:
                return key, outcome, "it is kept"
            key = new
        return key, None, reason

    def recorded(self, key: str) -> Json:
        outcome = self._run.journal.calls.get(key)
        return outcome and outcome.value

    def claim(self, own: str) -> str:
        """The key that stands for this one. Whatever was done under it is accounted for."""
        key = self._used(own)
        if self.effects:
            self.effects.claim(key)
        return key

    def is_stand_in(self, own: str, key: str) -> bool:
        """Whether another input's record has just been kept in this one's place."""
        return key != self._used(own)

    def differences(self, own: str, then: dict[str, str], today: Basis) -> list[str]:
        kept = (self._run.journal.decisions.get(own) or {}).get("kept")
        return [] if kept and kept == digest(today.depends) else today.differences(then)

    async def choose(self, caller: Caller, own: str, today: Basis, reason: str) -> str:
        """The key to go on with, after a change: the same if it is kept. Stops without a choice."""
        key = self._used(own)
        match self.choices.about(caller.path)[0]:
            case "keep":
                self._run.log.decide(own, {"use": key, "kept": digest(today.depends)})
                return key
            case "redo":
                for place in self._run.journal.effects.get(key, ()):
                    self._run.log.decide(Effect(key, place).id, True)
                self._run.log.decide(own, {"use": digest(key, "again")})
                return digest(key, "again")
        return await self.stop(Change(path=caller.path, reason=reason))

    async def _before_old_forks_call(self, caller: Caller, needs: Needs) -> None:
        """Format 1 recorded no effects, so any new one in a fork may be a repeat."""
        has_leave = caller.ambient.trial or self.choices.about(caller.path)[0] == "redo"
        if not has_leave and (await self.today.basis(needs)).effect:
            reason = "would act, and the original is too old to say whether it has"
            await self.stop(Change(path=caller.path, reason=reason, can_keep=False))

    async def _before_old_call(self, caller: Caller, own: str, needs: Needs) -> str | None:
        """Format 1 made it with other source. Stops before an effect. If that is kept, its key."""
        if not self.formerly.get(own):
            return None
        today, action = await self.today.basis(needs), self.choices.about(caller.path)[0]
        # One that this run has asked for is a namesake's.
        unasked = (key for key in reversed(self.formerly[own]) if key not in self.formerly)
        old = next((key for key in unasked if key in self._run.journal.calls), None)
        if not (old and today.effect) or action == "redo":
            return None
        if action is None:
            reason = f"has acted, and {has_changed([OWN_CODE])}"
            await self.stop(Change(path=caller.path, reason=reason))
        self._run.log.decide(own, {"use": old, "kept": digest(today.depends)})
        return old

    async def _before_call(self, caller: Caller, own: str, needs: Needs) -> str | None:
        place = caller.ambient.place
        if not self.effects or not self.effects.passed_over(place):
            return None
        today = await self.today.basis(needs)
        if today.effect:
            return await self.before_effect(caller, own, today)
        if needs.read_only and not place.actor:  # it was taken for an effect, and now says not
            self.effects.drop_under(place.site)
        return None

    async def before_effect(
        self, caller: Caller, own: str, today: Basis, *, agent: Plan | None = None
    ) -> str | None:
        """Stops if something new might repeat what was passed over. If that is kept, its key."""
        journal, place = self._run.journal, caller.ambient.place
        for last in (False, True) if agent else (True,):
            passed = await self._passed_over(place, last=last)
            if agent:  # an effect that has become its tool is met when the model asks for it
                passed = [e for e in passed if e.place.site == place.site or self._is_agent(e)]
            if agent and passed and not await self.today.can_act(agent, caller.ambient):
                passed = [effect for effect in passed if effect.place.site == place.site]
            if not passed:
                return None

        def likeness(effect: Effect) -> tuple[bool, bool]:
            outcome, code = journal.calls.get(effect.key), today.depends.get(OWN_CODE)
            same_code = bool(outcome and code and outcome.depends.get(OWN_CODE) == code)
            return effect.place.path == caller.path, same_code

        old = max(
            passed,
            key=lambda each: (
                each.place.site == place.site,
                each.place.rows == place.rows,
                likeness(each),
            ),
        )
        at_hand = self._is_agent(old) if agent else old.key in journal.calls
        at_hand &= old.place.rows == place.rows
        action, step = self.choices.about(caller.path)
        alike = any(likeness(old)) or f"/{caller.path}".endswith(f"/{step}")
        by_old: Action | None = None if action else self.choices.about(old.place.path)[0]
        if "keep" in (action, by_old) and alike and at_hand and self.effects:
            self.effects.drop(old)
            self._run.log.decide(own, {"use": old.key, "kept": digest(today.depends)})
            return old.key
        if "redo" in (action, by_old) or (by_old and not alike):
            # Leave to act is no leave for whatever else may repeat the old one.
            has_acted = any(each.place.path == place.path for each in standing(journal))
            for_this = alike and not (place.actor or has_acted)
            if for_this or any(likeness(old)) or self.choices.about(old.place.path)[0]:
                self._retire(old)
            return None
        reason = "has acted, and now has another input"
        if old.place.path != caller.path:
            reason = f'would act, and "{old.place.path}", which has acted, is no longer run'
        return await self.stop(Change(path=caller.path, reason=reason, can_keep=at_hand))

    async def before_child(self, place: Place, key: str) -> tuple[str, list[Place]]:
        """The key of the child whose journal this one gets, and what it must not repeat."""
        if not self.effects:
            return key, []
        self.effects.claim(key)
        children, passed = self._run.journal.children, await self._passed_over(place)
        for effect in passed if key not in children else ():
            if effect.key in children and (effect.place.site + STEP).startswith(place.site + STEP):
                return await self.before_child(place, effect.key)  # it had another input
        redone = [each for each in passed if self.choices.about(each.place.path)[0] == "redo"]
        for effect in redone:
            self._retire(effect)
        return key, [effect.place for effect in passed if effect not in redone][:1]

    async def _passed_over(self, place: Place, *, last: bool = False) -> list[Effect]:
        """Another branch may be about to ask for one, so it waits until none can.

        What would be stopped goes `last`: an agent or a child that waits here may yet move on.
        """
        effects, motion, still = self.effects, self.motion, False
        motion.undecided += 1
        motion.came += not last
        try:
            while effects and (passed := effects.passed_over(place)):
                if afresh := [each for each in passed if each.place.redone < place.redone]:
                    for effect in afresh:
                        self._retire(effect)
                elif still:
                    return passed
                else:
                    left = motion.left
                    still = await motion.comes_to_rest(effects.claimed_since())
                    still &= not last or motion.came == left
            return []
        finally:
            motion.undecided -= 1
            motion.left += not last

    async def stop(self, *changes: Change) -> NoReturn:
        """Ends the run as `changed`, once the calls that are paid for have ended."""
        if self.rehearsal:
            await self.rehearsal.halt(changes[0].path, "changed", changes[0].reason)
        self.changes += changes
        work = self._run.open_work
        try:
            await workflow.wait_condition(
                lambda: self.motion.is_idle() and not self._calls.in_flight
            )
            if not work.closing:
                self.changes += [change async for change in self._changed_later()]
        finally:
            if not work.closing and self.main:
                work.closing = True  # even a flow that catches all can start nothing
                self.main.cancel()
        raise asyncio.CancelledError

    async def _changed_later(self) -> AsyncIterator[Change]:
        for effect in self.effects or ():
            plan = self.course and self.course.ahead(effect.place.site)
            outcome, path = self._run.journal.calls.get(effect.key), effect.place.path
            if outcome and isinstance(plan, FunctionPlan) and not plan.read_only:
                today = await self.today.basis(Needs(subjects=[f"code:{plan.code}"]))
                differences = self.differences(effect.key, outcome.depends, today)
                if differences and not self.choices.about(path)[0]:
                    yield Change(path=path, reason=f"has acted, and {has_changed(differences)}")

    async def rehearse(self, forecast: Forecast, run: asyncio.Task[Result[Any]]) -> None:
        """Reports once the run has gone as far as it can."""
        while not (run.done() or await self.motion.settles()):
            pass
        if run.done():
            return forecast.report(run.result(), [], [])
        later = [change async for change in self._changed_later()]
        return forecast.report(None, later, list(self.course.unreached()) if self.course else [])

    def _used(self, own: str) -> str:
        return str((self._run.journal.decisions.get(own) or {}).get("use", own))

    def _is_agent(self, effect: Effect) -> bool:
        return effect.key == effect.place.actor

    def _retire(self, effect: Effect) -> None:
        assert self.effects
        self.effects.drop(effect)
        self._run.log.decide(effect.id, True)


def has_changed(names: list[str]) -> str:
    some = names if len(names) <= 6 else [*names[:5], f"{len(names) - 5} more"]
    listed = f"{', '.join(some[:-1])} and {some[-1]}" if len(some) > 1 else some[0]
    return f"there is a change in {listed}"
