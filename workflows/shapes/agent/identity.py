"""Which recorded turns an agent goes on from. One that has acted never starts over unasked."""

from typing import Any

from stretto.core.data.plain import Json, digest
from stretto.core.wire.plans import AgentPlan, ToolPlan
from stretto.core.wire.reuse import Basis, Depends, Needs, short
from stretto.core.wire.turns import Setup, Turn
from stretto.workflows.runtime.resume.reuse import has_changed
from stretto.workflows.runtime.resume.today import agent_subjects
from stretto.workflows.runtime.scope import Scope

_NOT_ASKED = ("service_tier", "cache_control", "prompt_cache_", "max_")
"""Options that change what an answer costs, or may cut it off, but not what it says."""


class Identity:
    """A turn is known by its agent and the transcript before it, and a tool call by its turn."""

    def __init__(self, plan: AgentPlan, scope: Scope, setup: Setup) -> None:
        self._plan = plan
        self._scope, self._old = scope, scope.run.old_keys
        self._subjects = agent_subjects(plan, setup.model)
        options = {k: v for k, v in setup.options.items() if not k.startswith(_NOT_ASKED)}
        fields = setup.model_dump(exclude_defaults=True, exclude={"model", "options"})
        fields |= {"options": options} if options else {}
        self._setup = {f"its {name}": short(value) for name, value in fields.items()}
        self._key, self._acted, self._finished = scope.key, False, False

    async def settle(self, tools: dict[str, ToolPlan]) -> None:
        """Before the first turn. Stops the run if this agent has acted, and has changed since."""
        scope, reuse = self._scope, self._scope.reuse
        if self._old:
            return
        key = reuse.claim(scope.key)
        if key not in scope.run.journal.acted and not scope.ambient.pinned:
            kept = await reuse.before_effect(scope, scope.key, Basis(), agent=self._plan)
            key = kept or key
        scope.memory = key
        if key in scope.run.journal.acted and (then := scope.recall("finished")):
            self._finished = True
            settled = scope.ambient.pinned or scope.has_decided("finished")
            if not settled and not reuse.is_stand_in(scope.key, key):
                key = await self._after_edits(then, tools)
        self._key = scope.memory = key
        self._acted = key in scope.run.journal.acted
        place = scope.ambient.place
        around = {"actor": place.actor or key, "within": {**place.within, key: 1}}
        inherited = {"place": place.model_copy(update=around), "stem": scope.path}
        scope.ambient = scope.ambient.model_copy(update=inherited)

    async def _after_edits(self, then: Depends, tools: dict[str, ToolPlan]) -> str:
        scope, today = self._scope, self._scope.reuse.today
        used = {
            _tool(name): await today.stamp(tool.step, scope.ambient)
            for name, tool in tools.items()
            if _tool(name) in then
        }
        basis = await today.basis(self._needs(used))
        if not (differences := scope.reuse.differences(scope.key, then, basis)):
            return scope.memory
        reason = f"has acted, and {has_changed(differences)}"
        return await scope.reuse.choose(scope, scope.key, basis, reason)

    def finish(self, tools: dict[str, ToolPlan], names: set[str]) -> None:
        """Records all that its answer depended on, if it has used a tool."""
        scope, today = self._scope, self._scope.reuse.today
        if scope.result.tool_calls and not self._old:
            used = {
                _tool(name): today.stamp_to_record(tool.step, scope.ambient)
                for name, tool in tools.items()
                if name in names
            }
            scope.decide(today.basis_to_record(self._needs(used)).depends, "finished")

    @property
    def outlasting(self) -> str:
        """What is pinned for background work, whose result may not have been told yet."""
        return "all" if self._acted and self._finished else self._scope.ambient.pinned

    def scope_after(self, prior: str | None) -> Scope:
        """For the turn after this transcript, and for the tools whose results that turn carries."""
        scope = self._scope
        if self._acted and (self._finished or scope.reuse.has(self._turn_key(prior))):
            return scope.but(pinned="all" if self._finished else scope.ambient.pinned or "answers")
        return scope

    def is_live(self, prior: str | None) -> bool:
        """Whether no earlier run has recorded the turn after this transcript."""
        scope = self._scope
        if self._old:  # its key is known only with its messages
            return scope.tally.account.made > 0
        return not (self.outlasting or scope.reuse.has(self._turn_key(prior)))

    def tool_key(self, prior: str | None, number: int, name: str, arguments: Json) -> str:
        scope = self._scope
        if self._old:
            return scope.run.key("tool", scope.ambient.salt, scope.path, name, arguments)
        return digest(self._key, prior, number, name, arguments)

    async def ask(self, turn: Turn, retries: int) -> Json:
        said = [
            [m.text, m.tool_id, m.is_error, [(file.path, file.blob) for file in m.files]]
            for m in turn.messages
        ]
        scope = self.scope_after(turn.prior)
        if self._old:
            setup: Any = turn.setup and turn.setup.model_dump(exclude_defaults=True)
            input = [turn.prior, setup, said, turn.keep]
            return await scope.call("model", turn, input, retries, self._needs({}, setup={}))
        key = scope.passing(self._turn_key(turn.prior))
        # A conversation's turn kept its transcript, so the same call in a fork or a trial does too.
        then = scope.run.journal.calls.get(key)
        if then and then.depends.get("its input") == short(said, True):
            turn = turn.model_copy(update={"keep": True})
        needs = self._needs({"its input": short(said, turn.keep)})
        return await scope.reuse.call(scope, "model", turn, key, needs, retries)

    def _turn_key(self, prior: str | None) -> str:
        return digest(self._key, "turn", prior)

    def _needs(self, more: Depends, setup: Depends | None = None) -> Needs:
        depends = (self._setup if setup is None else setup) | more
        context = self._scope.reuse.today.context
        return Needs(depends=depends, subjects=self._subjects, context=context, read_only=False)


def _tool(name: str) -> str:
    return f"its tool {name}"
