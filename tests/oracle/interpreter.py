"""What the manual promises of a run and its resumes, with no Temporal and none of Stretto's code.

It walks today's program after each run. A call is either one that must be reused, or among those
that the world saw in this run, or the place where the run ended. What is left over was not due.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oracle.programs import FUNCTIONS, Node, mix, passes


class Call(NamedTuple):
    node: int
    input: object
    meaning: object
    """All that it depends on."""


class Ended(Exception):
    """The run can't have come further on this branch."""


class At(NamedTuple):
    path: tuple = ()
    """Names, rounds and rows: all that a call's identity has of its place."""
    slot: tuple = ()
    """Only the numbers of its rounds and rows, which outlast edits."""
    nodes: tuple = ()
    agent: Acted | None = None
    drawn: tuple = (None, None)


@dataclass(eq=False)
class Acted:
    """An effect, or an agent with all that its tools did."""

    node: Node
    at: At
    call: Call
    output: str | None = None
    sure: bool = False
    """False for one that may have begun unseen, or that a `redo` may have let go of."""
    calls: dict = field(default_factory=dict)
    pinned: bool = False
    redone: int = 0


def answer(call):
    return mix(call.node, call.input, list(call.meaning[0]))


def tool_input(agent, prompt, tool):
    return mix(agent, prompt, tool)


class Interpreter:
    def __init__(self, program):
        self.program = program
        self.acted = {}
        self.choices = {}
        """By node, until the run completes."""
        self._finished = set()

    def follow(self, input, seen):
        """The output, or None if the run can't have completed."""
        self.unexpected, self._allowed, self.faults = Counter(seen), Counter(), []
        self.conflicts, self.next_calls, self._claimed, self._new = [], [], set(), []
        try:
            output = self._run(self.program.root, input, At())
        except Ended:
            output = None
        self.unexpected -= self._allowed
        self._check_passed_over()
        return output

    def completed(self):
        for each in self.unclaimed if "redo" in self.choices.values() else ():
            each.sure = False
        self.choices = {}

    @property
    def unclaimed(self):
        return [each for each in self.acted.values() if each not in self._claimed]

    @property
    def may_stop(self):
        """Whether `changed` is due, or allowed."""
        about_to_act = any(node.can_act for node in self.next_calls)
        return bool(self.conflicts or (about_to_act and self.unclaimed))

    @property
    def frozen(self):
        """The tools of unfinished agents that have acted. Their results are in a transcript."""
        agents = (each.node for each in self.acted.values() if each.output is None)
        return {node for agent in agents for tool in agent.parts for node in tool.walk()}

    def can_keep(self, node):
        """Only where it is plain which recorded result would stand."""
        mine = [each for each in self.acted.values() if each.node is node]
        alike = any(n.style in ("plain", "twice") for each in mine for n in each.at.nodes)
        done = all(each.sure and each.output for each in mine)
        return done and not alike and any(each.node is node for each in self.conflicts)

    def _check_passed_over(self):
        today = set(self.program.root.walk())
        gone = [each for each in self.unclaimed if each.sure and each.node not in today]
        for new in self._new if not self.choices else ():
            for old in gone:
                if all(a == b for a, b in zip(old.at.slot, new.at.slot, strict=False)):
                    self.faults.append(f"{new.node.name} acted, though {old.node.name} is gone")

    def _run(self, node, x, at):
        at = at._replace(path=(*at.path, node.name), nodes=(*at.nodes, node))
        if node.kind in FUNCTIONS:
            if at.drawn[0] is at.nodes[-2]:
                at = at._replace(path=(*at.path, at.drawn[1]))
            says = (*node.knobs.values(), *[self.program.user] * node.context)
            call = Call(node.id, x, (says, node.idle))
            if node.kind == "pure":
                return answer(call)
            if node.kind == "effect" and not at.agent:
                return self._effect(node, call, at)
            self._call(node, call, at)
            return answer(call)
        if node.kind == "agent":
            outermost = node.can_act and not at.agent
            return (self._acting_agent if outermost else self._agent)(node, x, at)
        return self._shape(node, x, at)

    def _shape(self, node, x, at):
        first, turn = node.parts[0], node.knobs.get("constant")

        if node.kind == "flow":  # another input makes it draw other values for its functions
            at = at._replace(drawn=(node, x))

        def within(number, name):
            return at._replace(path=(*at.path, name), slot=(*at.slot, (node.id, number)))

        match node.kind, node.style:
            case ("chain" | "failover" | "race", _) | ("flow", "in turn"):
                for part in node.parts:
                    x = self._run(part, x, at)
                return x
            case ("parallel", _) | ("flow", "at once"):
                return mix(*self._all((part, x, at) for part in node.parts))
            case "flow", "twice":
                return mix(*[self._run(first, x, within(n, n)) for n in range(2)])
            case "graph", _:
                return mix(*sorted(self._all((part, x, at) for part in node.parts)))
            case "branch", _:
                return self._run(node.parts[not passes(x, turn)], x, at)
            case "cascade", _:
                tried = self._run(first, x, at)
                return tried if passes(tried, turn) else self._run(node.parts[1], x, at)
            case "map", _:
                names = range(2) if node.style == "keyed" else [f"{x}0", f"{x}1"]
                return mix(*self._all((first, f"{x}{n}", within(n, names[n])) for n in range(2)))
        for round in range(40):
            if passes(x := self._run(first, x, within(round, round)), turn):
                return x
        raise AssertionError("the loop doesn't end")

    def _all(self, runs):
        outputs = []
        for run in runs:
            try:
                outputs.append(self._run(*run))
            except Ended:
                outputs.append(None)
        if None in outputs:
            raise Ended
        return outputs

    def _take(self, call):
        if self.unexpected[call] <= 0:
            return False
        self.unexpected[call] -= 1
        return True

    def _call(self, node, call, at):
        """A model call, a read-only function, or any call under an agent that can act."""
        agent, place = at.agent, (call.node, call.input, at.slot)
        if agent and agent.pinned and place in agent.calls:
            unchanged = agent.calls[place] == call and (at.path, call) in self._finished
            if not agent.sure and not unchanged:
                self._allowed[call] += 1  # due if the agent's effect had not begun after all
            return
        if (at.path, call) not in self._finished or node.kind == "effect":
            if not self._take(call):
                self.next_calls.append(agent.node if agent else node)
                raise Ended
            if agent and node.kind == "effect":
                agent.sure = True
                self._new.append(agent)
        self._finished.add((at.path, call))
        if agent:
            agent.calls[place] = call

    def _agent(self, node, x, at):
        meaning = ((node.knobs["instructions"], self.program.model or f"m{node.knobs['model']}"),)
        turns = [node.parts] if node.style == "at once" else [[part] for part in node.parts]
        results = ()
        for tools in filter(None, turns):
            self._call(node, call := Call(node.id, (x, results), meaning), at)
            asked = at._replace(path=(*at.path, call))  # a result belongs to the turn that asked
            results += (*self._all((t, tool_input(node.id, x, t.id), asked) for t in tools),)
        self._call(node, call := Call(node.id, (x, results), meaning), at)
        return answer(call)

    def _choice(self, node, at):
        """A choice covers what is inside its step. Under an agent, it is about that agent."""
        about = [*at.nodes, *node.walk()]
        return next((self.choices[each] for each in about if each in self.choices), None)

    def _settle(self, old, new):
        """The record that stands for `new`: the old one, or None if it is to run."""
        if (old.at.path, old.call) == (new.at.path, new.call):
            return old
        choice = self._choice(new.node, new.at)
        if choice == "keep" and old.output:
            old.at, old.call = new.at, new.call
            return old
        if choice == "redo" or not old.sure:
            return None
        self.conflicts.append(old)
        raise Ended

    def _effect(self, node, call, at):
        slot, new = (node.id, at.slot), Acted(node, at, call)
        old = self.acted.get(slot)
        kept = old and self._settle(old, new)
        if not (kept and kept.output and kept.sure) and self._take(call):
            new.output, new.sure = answer(call), True
            self._new.append(new)
        elif kept and kept.output:
            new = kept
        else:
            self.next_calls.append(node)
            self._doubt(slot, new)
            raise Ended
        self.acted[slot] = new
        self._claimed.add(new)
        return new.output

    def _doubt(self, slot, new):
        """It may have been started, unseen. An older record stays until it is replaced."""
        self.acted[(*slot, new.call, new.at.path)] = new
        self._claimed.add(new)

    def _acting_agent(self, node, x, at):
        slot, old = (node.id, at.slot), self.acted.get((node.id, at.slot))
        new = Acted(node, at, Call(node.id, x, self._definition(node)))
        if old and not old.output:  # it carries on from its transcript, under any definition
            old.call = old.call._replace(meaning=new.call.meaning)
        kept = old and self._settle(old, new)
        if kept and kept.output and kept.sure:
            self._claimed.add(kept)
            return kept.output
        agent = kept or new
        agent.pinned = bool(kept)
        if old and not kept:  # all of it is done afresh
            agent.redone = old.redone + old.sure
            self.acted[(*slot, old.call, old.at.path)] = replace(old, sure=False, output="gone")
        self.acted[slot] = agent
        self._claimed.add(agent)
        inside = at._replace(path=(*at.path, agent.redone), agent=agent)
        agent.output = self._agent(node, x, inside)
        return agent.output

    def _definition(self, agent):
        model = self.program.model
        return tuple(
            (
                n.id,
                n.idle,
                *{**n.knobs, **({"model": model} if model and n.kind == "agent" else {})}.values(),
            )
            for n in agent.walk()
        )
