"""What happens around every step: approval, timeout, budget, cost, events and its result."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from stretto.core.data.errors import ErrorInfo, StepError, cancelled, timed_out
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.plain import Json, Schema, digest
from stretto.core.data.results import Result, StageResult
from stretto.core.data.values import Value
from stretto.core.wire.calls import Answer, CallKind, Expected
from stretto.core.wire.plans import AgentPlan, AskPlan, FunctionPlan, Options, Plan, PoolPlan, parts
from stretto.core.wire.reuse import Needs, changed_error
from stretto.core.wire.turns import PoolRoom
from stretto.workflows.runtime.budgets.tallies import Tally
from stretto.workflows.runtime.calls import Calls
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.resume.reuse import Reuse
from stretto.workflows.runtime.run import Caller, Run

MAX_NESTING = 64
_TEXT_AND_DATA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "data": {}},
    "additionalProperties": False,
}
_NOTHING_NEEDED = Needs()


Shape = Callable[[Any, Value, "Scope"], Awaitable[Result[Any]]]


@dataclass(kw_only=True)
class Scope(Caller):
    """One run of one step. Its shape calls it to run a part: `await scope(plan, value)`."""

    run: Run
    calls: Calls
    reuse: Reuse
    shapes: Mapping[str, Shape]
    result: Result[Any] = field(default_factory=Result)
    """The draft that a shape adds its stages and attempts to, so that a failure has them too."""
    level: int = 0
    memory: str = ""
    """The key that its decisions go by, where that is not its own."""
    pool: PoolRoom | None = None
    """Set for an agent that a pool runs."""
    repeated: frozenset[str] = frozenset()
    """The agents' `prefixes` that the shapes around it will send more than once."""

    async def __call__(self, plan: Plan, value: Value, label: str | None = None) -> Result[Any]:
        """Run a step under this one. Raises `RunFailed`."""
        await self.calls.pace(spawns=plan.kind == "flow")
        return await self.enter(plan, value, label).perform(plan, value)

    def below(self, label: str) -> str:
        return f"{self.path}/{label}" if self.path else label

    def but(self, **ambient: Any) -> Scope:
        """This scope, with something else for its parts to inherit."""
        return replace(self, ambient=self.ambient.model_copy(update=ambient))

    def apart(self) -> Scope:
        """This scope, with an account of its own for what runs under it."""
        return replace(self, tally=Tally(self.tally))

    def redoing(self, part: str) -> Scope:
        """This scope, with new keys for all under it if a resume asked to run `part` afresh."""
        again = self.run.request.redo.get(self.below(part))
        if not again:
            return self
        place = self.ambient.place
        place = place.model_copy(update={"redone": place.redone + again})
        return self.but(salt=digest(self.ambient.salt, part, again), place=place, pinned="")

    def at(self, label: str, **ambient: Any) -> Scope:
        """This scope, for one of its rows or rounds."""
        return self.but(place=self.ambient.place.below(label), **ambient)

    def passing(self, key: str) -> str:
        """Gives `key`, which a fresh history won't need once the agent around here has moved on."""
        self.reuse.rollover.passing(self.ambient.place, key)
        return key

    def leave_out(self, label: str, *, as_before: bool = False) -> None:
        """This part won't run. Unless that is `as_before`, its effects are passed over."""
        course, effects, place = self.reuse.course, self.reuse.effects, self.ambient.place
        if course and effects and not place.actor:
            course.ended.add(site := place.below(label).site)
            if as_before:
                effects.drop_under(site)

    def enter(self, plan: Plan, value: Value, label: str | None = None) -> Scope:
        label = label or plan.name
        run, path, ambient = self.run, self.below(label), self.redoing(label).ambient
        key = run.key(ambient.salt, path.removeprefix(ambient.stem), value.key)
        ambient = ambient.model_copy(update={"place": ambient.place.below(label)})
        self.passing(key)
        tally = Tally(self.tally, plan.budget, f'"{path}"')
        shared: dict[str, Any] = {
            "run": run,
            "calls": self.calls,
            "reuse": self.reuse,
            "shapes": self.shapes,
            "repeated": self.repeated | {each for each, n in plan.prefixes.items() if n > 1},
        }
        scope = Scope(
            path, ambient, tally, key, result=Result(id=key), level=self.level + 1, **shared
        )
        scope.emit("step_started", kind=plan.kind, parent=self.span)
        return scope

    async def perform(self, plan: Plan, value: Value) -> Result[Any]:
        result, started = self.result, self.run.log.now()
        self.run.details.started(self.key, self.path, plan, result)
        try:
            if self.level > MAX_NESTING:
                raise StepError(
                    f"steps are nested {MAX_NESTING} deep. Look for a flow that runs itself.",
                    "depth",
                )
            with self.reuse.running(self.ambient.place, plan):
                if failure := self.reuse.rollover.carried(self.key):
                    await self._fail_again(plan, value, ErrorInfo.model_validate(failure))
                if plan.approval:
                    value = await self.approve(plan, value)
                with host().span(self.run.id, self.path, plan):
                    async with self.calls.batches.unless_hurried(
                        self, plan, bool(self._timer(plan))
                    ):
                        answer = await self._within_limits(plan, value)
            result.output, result.text, result.files = answer.output, answer.text, answer.files
            result.origin, result.tool_calls = answer.origin, result.tool_calls or answer.tool_calls
            return result
        except asyncio.CancelledError:
            result.status = "cancelled"
            result.error = describe(cancelled(), self.path)
            if any(f"{each.path}/".startswith(f"{self.path}/") for each in self.reuse.changes):
                result.status, result.error = (
                    "failed",
                    changed_error(self.run.id, self.reuse.changes),
                )
            raise
        except Exception as error:
            result.error = describe(error, self.path)
            result.status = "cancelled" if result.error.kind == "cancelled" else "failed"
            self.reuse.rollover.carry(self.key, result.error.model_dump())
            raise RunFailed(result) from None
        finally:
            result.usage = self.tally.spent.usage
            self.run.details.ended(self.key)
            if not self.ambient.place.repeats:
                self.run.inbox.ended.add(id(plan))
            if not isinstance(sys.exception(), GeneratorExit):  # its worker has stopped
                self._finished(started)

    async def approve(
        self, plan: Options, value: Value, path: str | None = None, parameters: Schema | None = None
    ) -> Value:
        """Wait for a person's yes. Gives `value` itself, or else the input that they put in."""
        expects = Expected(accepts=parameters or {}, code=getattr(plan, "code", None))
        if value.text:
            expects = Expected(accepts=_TEXT_AND_DATA)
        answer = await self.request(plan, value, path or self.path, expects)
        if answer is None or not answer.has_value:
            return value
        fields = answer.value if value.text else {"data": answer.value}
        return Value(**fields, files=value.files, form="arguments" if parameters else "plain")

    async def request(
        self, plan: Options, value: Value, path: str, expects: Expected, *, question: bool = False
    ) -> Answer | None:
        """What a person says, now or in an earlier run. None where it can't be asked or known.

        A no is a `StepError`.
        """
        run, choices = self.run, self.reuse.choices
        request = run.approvals.request(plan, value, self.ambient.salt, path, run.format)
        id, fields = request.id, dict[str, Any](expects=expects if run.format > 1 else None)
        if question:
            id = digest(id, expects.accepts)[:10]
            fields |= {"kind": "question", "covers": "", "timeout": plan.timeout}
        # It is kept here too, since a rehearsal can't reach the root.
        said = run.journal.decisions.get(key := self.passing(f"answer {self.passing(id)}"))
        if self.ambient.pinned or self.reuse.rehearsal:  # no call can be made
            return Answer(**said) if said else None
        may_act = (trial := self.ambient.trial) and trial.allow and not question
        if may_act or choices.about(path)[0] == "redo":  # a yes was for doing it once
            id = digest(id, choices.stamp)[:10]
        elif said:
            return Answer(**said)
        answer = await run.approvals.answer(request.model_copy(update={**fields, "id": id}))
        if not (answer.approved or answer.timed_out):
            what = "question of" if question else "approval for"
            reason = f": {answer.reason}" if answer.reason else "."
            raise StepError(f'the {what} "{plan.name}" was denied{reason}', "denied")
        by_default = answer.timed_out and getattr(plan, "optional", False)
        if said or answer.has_value or by_default or (trial and answer.approved):
            run.log.decide(key, dict(answer), path, self.span)
        return answer

    async def call(
        self,
        kind: CallKind,
        request: BaseModel,
        input: Json,
        retries: int = 0,
        needs: Needs = _NOTHING_NEEDED,
    ) -> Json:
        """Make one call, unless an earlier run did, and nothing that it `needs` has changed."""
        key = self.run.key(*self.key_parts(kind, input))
        return await self.reuse.call(self, kind, request, self.passing(key), needs, retries)

    def key_parts(self, kind: CallKind, input: Json) -> list[Json]:
        return [self.ambient.salt, self.path.removeprefix(self.ambient.stem), kind, input]

    def recall(self, *topic: Json) -> Json:
        """What an earlier run of this step decided on this topic, or None."""
        decisions = self.run.journal.decisions
        return decisions.get(self._topic(topic)) if decisions else None

    def has_decided(self, *topic: Json) -> bool:
        """Whether that decision is this very run's, from before its history was renewed."""
        return self._topic(topic) in self.run.journal.carried

    def decide(self, decision: Json, *topic: Json) -> None:
        """Record something that timing decided, for a resumed run to recall."""
        self.run.log.decide(self._topic(topic), decision, self.path, self.span)

    def _topic(self, topic: Json) -> str:
        return self.passing(digest(self.memory or self.key, topic))

    async def recall_about(self, plan: Plan, *topic: Json) -> Json:
        """Like `recall`, unless anything that could change that step's answer has changed."""
        topic += self.variant
        if self.run.old_keys:
            return self.recall(*topic, plan.fingerprint)
        decision, stamp = self.recall(*topic) or (None, None)
        if decision is None or self.ambient.pinned or self.has_decided(*topic):
            return decision
        return decision if stamp == await self.reuse.today.stamp(plan, self.ambient) else None

    def decide_about(self, plan: Plan, decision: Json, *topic: Json) -> None:
        topic += self.variant
        if self.run.old_keys:
            self.decide(decision, *topic, plan.fingerprint)
        else:
            self.decide([decision, self.reuse.today.stamp_to_record(plan, self.ambient)], *topic)

    @property
    def variant(self) -> tuple[Json, ...]:
        """In an evaluation, each model and sample keeps its own winners and failures."""
        trial, model = self.ambient.trial, self.ambient.run_model
        return (model, trial.draw) if trial and (model or trial.draw) else ()

    def emit(self, type: str, **data: Json) -> None:
        """Add an event to the run's stream."""
        if not (self.ambient.quiet or self.reuse.rollover.catching_up):
            self.run.log.add(type, self.path, self.span, data)

    @contextmanager
    def stage(self, **about: Any) -> Iterator[tuple[Scope, dict[str, Any]]]:
        """Times and counts one stage. What is put in the dict goes into its `StageResult`."""
        scope, started, index = self.apart(), self.run.log.now(), len(self.result.stages)
        self.emit("stage_started", index=index, stage=about["type"], name=about.get("name"))
        yield scope, about
        stage = StageResult(
            duration_ms=round((self.run.log.now() - started) * 1000),
            resumed=scope.tally.resumed,
            usage=scope.tally.spent.usage,
            **about,
        )
        self.result.stages.append(stage)
        shown = stage.model_dump(exclude={"type", "attempts", "usage"}, exclude_defaults=True)
        self.emit("stage_finished", index=index, stage=stage.type, **shown)

    async def require_prices(self, plan: Plan) -> None:
        """Under a budget in USD, refuse a model without a price before anything is spent."""
        if not self.ambient.priced:
            self.ambient = self.ambient.model_copy(update={"priced": True})
            models = (
                self.ambient.run_model or model
                for model in _models(plan, self.ambient.forced_model, self.ambient.model)
            )
            alone = self._is_root and plan.kind == "agent" and _is_one_call(plan)
            await self.run.budgets.price(
                list(dict.fromkeys(models)), self.calls.free_call, alone=alone
            )

    async def _fail_again(self, plan: Plan, value: Value, error: ErrorInfo) -> None:
        """It failed before the history was renewed. What it had finished is still counted."""
        self.ambient = self.ambient.model_copy(update={"pinned": "all"})
        with suppress(Exception):
            await self._within_limits(plan, value)
        raise RunFailed(Result(error=error))

    @property
    def _is_root(self) -> bool:
        return self.level <= 1 and not self.run.request.parent

    def _timer(self, plan: Plan) -> float | None:
        return None if not plan.timeout or self.pool or _is_one_call(plan) else plan.timeout

    async def _within_limits(self, plan: Plan, value: Value) -> Result[Any]:
        if plan.budget and plan.budget.usd is not None:
            await self.require_prices(plan)
        inherited: dict[str, Any] = {}
        if plan.budget:
            name = self.passing(digest(self.key, plan.outline)[:10])
            if not self._is_root:  # which has all that the run has spent, before any edit too
                self.tally.earlier = self.run.journal.charged.get(name, self.tally.earlier)
            inherited["budgets"] = [*self.ambient.budgets, name]
        if plan.kind == "agent":
            self.tally.model = self.ambient.model_for(plan.model)
        if plan.retries is not None:
            inherited["retries"] = plan.retries
        if plan.model and plan.kind != "agent" and not self.ambient.forced_model:
            inherited["forced_model"] = plan.model
        timer = self._timer(plan)
        rollover, overdue = self.reuse.rollover, False
        if timer:
            name = f"{self.key}/ends"
            if carried := rollover.carried(name):
                overdue = carried <= self.run.log.now()
                timer = max(0.001, carried - self.run.log.now())
            rollover.carry(name, ends := self.run.log.now() + timer)
            inherited["deadline"] = min(ends, self.ambient.deadline or ends)
        else:
            self.call_timeout = plan.timeout
        if inherited:
            self.ambient = self.ambient.model_copy(update=inherited)
        shape = self.shapes[plan.kind](plan, value, self)
        if not timer:
            return await shape
        rollover.overdue += overdue
        try:
            async with asyncio.timeout(timer) as clock:
                return await shape
        except TimeoutError:
            if not clock.expired():
                raise
            raise timed_out(plan.timeout or timer) from None
        finally:
            rollover.overdue -= overdue

    def _finished(self, started: float) -> None:
        result = self.result
        data: dict[str, Json] = {"duration_ms": round((self.run.log.now() - started) * 1000)}
        if result.error:
            data |= {"status": result.status, "error": result.error.model_dump()}
        if usage := result.usage.model_dump(exclude_defaults=True):
            data["usage"] = usage
        if self.tally.resumed:
            data["resumed"] = True
        if result.winner:
            data["winner"] = result.winner
        self.emit("step_finished", **data)


def _is_one_call(plan: Plan) -> bool:
    """Such a step is timed on the worker, so that waiting for a slot uses up none of it."""
    if isinstance(plan, AgentPlan):
        return not (plan.tools or plan.named_tools or plan.skills or plan.saga)
    return isinstance(plan, FunctionPlan | PoolPlan | AskPlan)


def _models(plan: Plan, forced: str | None, inherited: str | None) -> Iterator[str | None]:
    if isinstance(plan, AgentPlan):
        inherited, forced = forced or plan.model or inherited, None
        yield inherited
    else:
        forced = forced or plan.model
    for part in parts(plan):
        yield from _models(part, forced, inherited)
