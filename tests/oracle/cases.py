"""One case: a random program, and a random history of runs, faults and edits, on the real thing."""

import asyncio
import json
import re
import shlex
from collections import Counter
from contextvars import ContextVar
from random import Random

from oracle.interpreter import Call, Interpreter, answer, tool_input
from oracle.programs import Program

from stretto import Budget, RunFailed
from stretto.project.modules import Package
from stretto.testing import Fail, Stall, Use

TOKENS_A_CALL = 15
FAULTS = {
    "outage": {"auth", "error", "exhausted"},
    "cancel": {"cancelled"},
    "denial": {"denied", "auth", "error", "exhausted"},
    "budget": {"budget", "exhausted"},
}
"""Each with the kinds of error that it may end a run in."""
_SETTLING = 0.1


class Disagreement(AssertionError):
    pass


class World:
    """The models and outside systems of one case. After a fault has struck, nothing finishes."""

    def __init__(self, program):
        self.program, self._loop = program, asyncio.get_running_loop()
        self.tokens, self.approved, self.keys, self.faults = 0, set(), {}, []
        self.begin(None, 0)

    def begin(self, fault, after):
        self.seen, self._fault, self._after = [], fault, after
        self.struck, self._stalled = False, asyncio.Event()
        self._nodes = {node.id: node for node in self.program.root.walk()}
        self._tools = {t.id for n in self._nodes.values() if n.kind == "agent" for t in n.parts}

    async def stalled(self):
        await self._stalled.wait()
        await asyncio.sleep(_SETTLING)

    async def _is_struck(self):
        self.struck |= self._fault in ("outage", "cancel") and len(self.seen) >= self._after
        if self.struck:
            self._loop.call_soon_threadsafe(self._stalled.set)
            await asyncio.sleep(_SETTLING)  # so that no answer is on its way as the run is stopped
        return self.struck

    async def function(self, id, input, says, idle, key):
        node, call = self._nodes[id], Call(id, input.partition("|")[0], (tuple(says), idle))
        if node.approval and (node.name, input) not in self.approved:
            self.faults.append(f"{node.name} ran on {input} without an approval")
        # A tool's failure would be part of its agent's transcript, as it isn't in a fresh run.
        if (id not in self._tools or self._fault == "cancel") and await self._is_struck():
            await asyncio.sleep(600 * (self._fault == "cancel"))
            raise OSError("the service is down")
        if node.kind == "effect" and key and self.keys.setdefault(key, call) is not call:
            self.faults.append(f"{node.name} acted twice under the key {key}")
        self.seen.append(call)
        return answer(call)

    async def model(self, request):
        _, id, *instructions = request.instructions.split()
        if id == "down":
            return Fail(500)
        if await self._is_struck():
            return Stall() if self._fault == "cancel" else Fail(401)
        node, prompt = self._nodes[int(id)], request.messages[0].text
        results = tuple(_text(text) for role, text in request.messages if role == "tool")
        call = Call(node.id, (prompt, results), ((int(instructions[0]), request.model),))
        self.seen.append(call)
        self.tokens += TOKENS_A_CALL
        tools = node.parts[len(results) :][: 2 if node.style == "at once" else 1]
        uses = [Use(tool.name, {"input": tool_input(node.id, prompt, tool.id)}) for tool in tools]
        return uses or answer(call)

    async def on_approval(self, request):
        node = next(node for node in self._nodes.values() if node.name == request.step)
        if self._fault == "denial" and node.id not in self._tools:
            self.struck = True
            await asyncio.sleep(_SETTLING)
            return False
        given = request.input
        self.approved.add((request.step, given["input"] if isinstance(given, dict) else given))
        return True


def _text(result):
    return json.loads(result).get("text", result) if result.startswith("{") else result


class Case:
    def __init__(self, seed, client, folder, id):
        self.seed, self._client, self._folder, self._id = seed, client, folder, id
        self._random = Random(seed)
        self.program = Program(seed, self._random)
        self.world, self._oracle = World(self.program), Interpreter(self.program)
        self.story, self.counts = [], Counter()
        self._given, self._budget, self._output = {}, None, None

    async def check(self):
        """Raises a `Disagreement` where Stretto and the interpreter part."""
        random, oracle, choices = self._random, self._oracle, {}
        self._load()
        planned = random.randint(2, 4)
        for number in range(40):
            lively = number < planned
            if number and lively and not oracle.choices:
                for _ in range(random.choice([0, 1, 1, 1, 2])):
                    self.story.append(f"edit: {(edit := self.program.edit(oracle.frozen))}")
                    self.counts[f"edit: {edit.partition(' of ')[0]}"] += 1
                self._load()
            fault = random.choice([None, None, "outage", *FAULTS]) if lively else None
            error = await self._run(number, fault, choices)
            choices = self._choose(error) if error and error.kind == "changed" else {}
            if not error and number >= planned - 1:
                await self._run(number + 1, None, {})  # with nothing changed, nothing is due
                return
        self._require(False, "it never completes")

    def _load(self):
        for name, text in self.program.files().items():
            (self._folder / name).write_text(text)
        package = Package(self._folder)
        module = package.new_module()
        module.WORLD = ContextVar("world", default=self.world)  # as opaque as a client
        package.run(module)
        self._step = module.s0

    def _options(self, fault):
        """An option is given only when it changes, since one that is left out is kept."""
        program = self.program
        if fault == "budget":
            self._budget = self.world.tokens + self._random.randint(1, 4 * TOKENS_A_CALL)
        elif self._budget:
            self._budget = 10**8
        today = {
            "context": {"user": program.user},
            "model": program.model and f"openai:{program.model}",
            "budget": self._budget and Budget(tokens=self._budget),
        }
        options = {name: value for name, value in today.items() if self._given.get(name) != value}
        self._given = today
        return options

    async def _run(self, number, fault, choices):
        client, world, random, id = self._client, self.world, self._random, self._id
        world.begin(fault, after := random.randint(0, 4))
        options = self._options(fault) | choices
        by_resume, dry = number and random.random() < 0.5, number and random.random() < 0.15
        plan = await client.plan_resume(id, self._step, **options) if dry else None
        self._require(not world.seen, "a dry run made calls")
        if by_resume:
            handle = await client.start_resume(id, self._step, **options)
        else:
            handle = await client.start(self._step, "x", id=id, **options)

        async def cancel():
            await world.stalled()
            await handle.cancel()

        cancelling = asyncio.create_task(cancel()) if fault == "cancel" else None
        gated = any(node.approval for node in self.program.root.walk())
        try:
            async with asyncio.timeout(90):
                result = await handle.result(on_approval=world.on_approval if gated else None)
        except RunFailed as failure:
            result = failure.result
        except TimeoutError:
            await handle.cancel()
            self._require(False, f"run {number} hangs, under the fault {fault}")
        finally:
            if cancelling:
                cancelling.cancel()
        ended = f"{result.error.kind}: {result.error.message}" if result.error else "completed"
        self.story.append(f"run: {options}, {fault and f'{fault} after {after}'} -> {ended}")
        self.story += [f"    {self._named(call)}" for call in world.seen]
        self.counts["runs"] += 1
        self.counts[f"ended: {result.error.kind if result.error else 'completed'}"] += 1
        self._judge(result, fault, plan)
        return result.error

    def _judge(self, result, fault, plan):
        world, oracle, error, require = self.world, self._oracle, result.error, self._require
        output = oracle.follow("x", world.seen)
        require(not (faults := world.faults + oracle.faults), "; ".join(faults))
        require(not oracle.unexpected, f"not due: {[*map(self._named, oracle.unexpected)]}")
        if error is None:
            stopping = [each.node.name for each in oracle.conflicts]
            require(not stopping, f"it completed, though {stopping} changed after acting")
            require(output, f"it completed without running {[n.name for n in oracle.next_calls]}")
            require(result.output == output, f"it gave {result.output}, not {output}")
            oracle.completed()
        elif error.kind == "changed":
            require(oracle.may_stop, "it stopped, though no effect has changed")
        else:
            struck = world.struck or fault == "budget"
            require(struck and error.kind in FAULTS[fault], "it failed for no reason")
        if self._budget:
            limit = self._budget + max(self._budget / 10, TOKENS_A_CALL)
            require(world.tokens <= limit, f"{world.tokens} tokens passed {self._budget}")
        actions = {step.action for step in plan or ()}
        require(actions != {"reuse"} or not world.seen, f"the dry run foresaw no call: {plan}")
        require("changed" not in actions or error, f"the dry run foresaw a stop: {plan}")

    def _choose(self, error):
        """Answers as a person would, from the commands in the message."""
        offered = {
            action: set(shlex.split(line)[4::2])
            for line, action in re.findall(r"(stretto resume \S+ --(redo|keep).*)", error.message)
        }
        named = {node.name: node for node in self.program.root.walk()}
        choices, oracle = {"redo": [], "keep": []}, self._oracle
        for path in sorted(offered["redo"]):
            node = next(named[part] for part in reversed(path.split("/")) if part in named)
            can_keep = path in offered.get("keep", ()) and oracle.can_keep(node)
            keeps = can_keep and node not in oracle.choices and self._random.random() < 0.5
            oracle.choices[node] = action = "keep" if keeps else "redo"
            choices[action].append(path)
            self.counts[action] += 1
        return choices

    def _named(self, call):
        name = next((n.name for n in self.program.root.walk() if n.id == call.node), call.node)
        return f"{name}({call.input}) as {call.meaning}"

    def _require(self, holds, otherwise):
        if not holds:
            shape = _outline(self.program.root)
            told = [f"seed {self.seed}: {otherwise}", f"program: {shape}", *self.story]
            raise Disagreement("\n  ".join(told))


def _outline(node):
    notes = " ".join(filter(None, [node.parts and node.style, "gated" * node.approval]))
    inside = f"({', '.join(map(_outline, node.parts))})" if node.parts else ""
    return f"{node.name}{notes and f'[{notes}]'}{inside}"


async def check_all(seeds, client, models, folder, at_once=8, report=print):
    """The disagreements, and how often each kind of edit and ending came up."""
    worlds, found, counts, seeds = {}, [], Counter(), iter(seeds)
    models.on("*", lambda request: worlds[int(request.instructions.split()[0])].model(request))

    async def work(own):
        own.mkdir()
        for seed in seeds:
            case = Case(seed, client, own, f"oracle-{folder.name}-{seed}")
            worlds[seed] = case.world
            try:
                await case.check()
            except Disagreement as disagreement:
                found.append(disagreement)
                report(disagreement)
            counts.update(case.counts, cases=1)
            models.requests.clear()
            worlds.pop(seed - 500, None)  # by now none of its calls can be on their way

    await asyncio.gather(*(work(folder / f"project-{n}") for n in range(at_once)))
    return found, counts
