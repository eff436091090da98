"""Seeded random compositions, their edits, and their source as a project's files."""

import hashlib
import inspect
from dataclasses import dataclass, field
from itertools import count

FUNCTIONS = ("pure", "read", "effect")
SHAPES = "chain chain parallel branch graph loop map flow failover race cascade agent agent"
KNOBS = {
    "body": "{value}",
    "constant": "RATE_{id}",
    "helper": "helper_{id}()",
    "module": "parts.part_{id}()",
    "type": "Note{id}().tag",
    "object": "CONF_{id}.get()",
}
"""The ways in which a function's answer can depend on a number in the project."""


def mix(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def passes(x, turn):
    return int(mix(x, turn), 16) % 3 > 0


@dataclass(eq=False)
class Node:
    """Every step takes text and gives text. Its `id` outlasts a new name."""

    id: int
    kind: str
    name: str
    parts: list = field(default_factory=list)
    knobs: dict = field(default_factory=dict)
    """What shapes its answer."""
    idle: int = 0
    """In its code, though the answer is the same."""
    prose: int = 0
    limits: int = 0
    style: str = ""
    context: bool = False
    approval: bool = False

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def can_act(self):
        return any(node.kind == "effect" for node in self.walk())


class Program:
    def __init__(self, seed, random):
        self.seed, self._random, self._ids = seed, random, count(1)
        self.user, self.model = "user0", None
        self.root = Node(0, "chain", "main")
        self.root.parts = [self._node(2) for _ in range(random.randint(2, 3))]

    def _node(self, depth, in_agent=False):
        random = self._random
        if depth and random.random() < (0.55 if depth == 2 else 0.3):
            kind, size = random.choice(SHAPES.split()), 2
        else:
            kind, size = random.choice(["pure", "read", "effect", "effect", "agent", "agent"]), 0
        node = Node(id := next(self._ids), kind, f"{kind}{id}")
        if kind in FUNCTIONS:
            node.knobs = dict.fromkeys(random.sample(list(KNOBS), 2), 0)
            node.context = not in_agent and random.random() < 0.4
            node.approval = kind == "effect" and random.random() < 0.15
        elif kind == "agent":
            node.knobs = {"instructions": 0, "model": 0}
            node.style, size = random.choice(["in turn", "at once"]), size and random.randint(1, 2)
        elif kind in ("branch", "cascade", "loop"):
            node.knobs = {"constant": 0}
        elif kind == "map":
            node.style = random.choice(["keyed", "plain"])
        elif kind == "flow":
            node.style = random.choice(["in turn", "at once", "twice"])
        if kind in ("loop", "map", "failover", "race") or node.style == "twice":
            size = 1
        node.parts = [self._node(depth - 1, in_agent or kind == "agent") for _ in range(size)]
        for inner in node.parts[0].walk() if kind == "cascade" else ():
            if inner.kind == "race":  # a cascade moves on from a lost race, so a fault would show
                inner.kind = "failover"
        return node

    def edit(self, frozen):
        """Makes one edit, which leaves the nodes in `frozen` alone, and says which."""
        random, fresh = self._random, next(self._ids)
        nodes = [node for node in self.root.walk() if node not in frozen]
        tools = {
            n
            for node in self.root.walk()
            if node.kind == "agent"
            for n in node.walk()
            if n is not node
        }
        rows = [n for n in nodes if n.kind == "chain" or (n.kind, n.style) == ("flow", "in turn")]
        rows = [node for node in rows if node not in tools]
        functions = [node for node in nodes if node.kind in FUNCTIONS]
        among = {
            "knob": [node for node in nodes if node.knobs],
            "idle": functions,
            "prose": functions,
            "limits": nodes,
            "rename": [node for node in nodes if node.id and node not in tools],
            "insert": rows,
            "remove": [node for node in rows if len(node.parts) > 1],
            "context": [self.root],
            "run's model": [] if any(n.kind not in FUNCTIONS for n in frozen) else [self.root],
        }
        kind = random.choice([each for each in ("knob", "knob", "knob", *among) if among[each]])
        node = random.choice(among[kind])
        if kind == "knob":
            kind = random.choice(list(node.knobs))
            node.knobs[kind] = fresh
        elif kind == "rename":
            node.name = f"{node.kind}{node.id}-{fresh}"
        elif kind == "insert":
            node.parts.insert(random.randint(0, len(node.parts)), self._node(0))
        elif kind == "remove":
            node.parts.remove(random.choice(node.parts))
        elif kind == "context":
            self.user = f"user{fresh}"
        elif kind == "run's model":
            self.model = f"all{fresh}"
        else:
            setattr(node, kind, fresh)
        return f"{kind} of {node.name}"

    def files(self):
        nodes = list(self.root.walk())[::-1]
        parts = (
            f"def part_{n.id}():\n    return {n.knobs['module']}\n"
            for n in nodes
            if "module" in n.knobs
        )
        steps = [_HEADER, *map(inspect.getsource, (mix, passes)), *map(self._source, nodes)]
        return {"steps.py": "\n".join(steps), "parts.py": "\n".join(parts)}

    def _source(self, node):
        id, parts = node.id, [f"s{part.id}" for part in node.parts]
        name, listed, (first, *_) = repr(node.name), ", ".join(parts), [*parts, ""]
        limits = f"timeout={600 + node.limits}, budget=Budget(tokens=10**8)" if node.limits else ""
        if node.kind in FUNCTIONS:
            return _function(node, limits)
        if node.kind == "flow":
            return _flow(node, limits)
        down = f"Agent('down', model='openai:down', instructions='{self.seed} down')"
        made = {
            "chain": lambda: f"compose({name}, {listed})",
            "parallel": lambda: f"pipeline({name}).parallel([{listed}], accumulate=join)",
            "branch": lambda: (
                f"pipeline({name}).branch("
                f"lambda x: passes(x, RATE_{id}), {{True: {first}}}, {parts[1]})"
            ),
            "graph": lambda: (
                f"graph({name}).node('start', lambda x: x)"
                + "".join(f".node({p.name!r}, s{p.id}, after='start')" for p in node.parts)
                + f".node('end', join_named, after={[p.name for p in node.parts]})"
            ),
            "loop": lambda: (
                f"loop({first}, until=lambda x: passes(x, RATE_{id}), "
                f"max_iterations=40, name={name})"
            ),
            "map": lambda: (
                f"compose({name}, split, {first}.map(name='rows', "
                f"key={'lambda row: row[-1]' if node.style == 'keyed' else None}), join)"
            ),
            "failover": lambda: f"failover({name}, [{down}, {first}])",
            "race": lambda: f"race({name}, [{down}, {first}])",
            "cascade": lambda: (
                f"cascade({name}, "
                f"[Stage({first}, accept=lambda r: passes(r.output, RATE_{id})), {parts[1]}])"
            ),
            "agent": lambda: (
                f"Agent({name}, model='openai:m{node.knobs['model']}', "
                f"instructions='{self.seed} {id} {node.knobs['instructions']}', tools=["
                + "".join(f"{p}.as_tool(description='A tool.', approval=False), " for p in parts)
                + "])"
            ),
        }[node.kind]()
        constant = f"RATE_{id} = {node.knobs['constant']}\n" if "constant" in node.knobs else ""
        return f"{constant}s{id} = {made}.using({limits})\n"


_HEADER = """
import asyncio, hashlib
from pydantic import BaseModel
from temporalio import workflow
from stretto import *
import parts

class Conf:
    def __init__(self, n):
        self.twice, self.asked = n * 2, 0

    def get(self):
        return self.twice // 2

def split(x):
    return [f"{x}{row}" for row in range(2)]

def join(xs):
    return mix(*xs)

def join_named(xs):
    return mix(*sorted(xs.values()))
"""


def _function(node, limits):
    id, knobs = node.id, node.knobs
    above = {
        "constant": "RATE_{id} = {value}",
        "helper": "def helper_{id}():\n    return {value}",
        "type": "class Note{id}(BaseModel):\n    tag: int = {value}",
        "object": "CONF_{id} = Conf({value})",
    }
    lines = [above[way].format(id=id, value=value) for way, value in knobs.items() if way in above]
    says = [KNOBS[way].format(id=id, value=value) for way, value in knobs.items()]
    says += ["ctx.values['user']"] * node.context
    options = f"read_only={node.kind == 'read'}, approval={node.approval}, {limits}"
    context, key = (", ctx: Context", "ctx.idempotency_key") if node.context else ("", None)
    answer = f"await WORLD.get().function({id}, input, says, idle, {key})"
    return "\n".join(
        [
            *lines,
            f"@step(name={node.name!r}, {options})",
            "async " * (node.kind != "pure") + f"def s{id}(input: str{context}):",
            f'    """Version {node.prose}."""' + "\n    # a comment\n" * (node.prose % 3),
            f"    says, idle = [{', '.join(says)}], {node.idle}",
            f"    return mix({id}, input, says)" if node.kind == "pure" else f"    return {answer}",
        ]
    )


def _flow(node, limits):
    """What it draws goes to its functions after a bar, where the world ignores it."""
    runs = [f"s{p.id}.run(x{' + drawn' * (p.kind in ('read', 'effect'))})" for p in node.parts]
    body = {
        "in turn": [*(f"x = (await {run}).output" for run in runs), "return x"],
        "at once": [f"return join(r.output for r in await asyncio.gather({', '.join(runs)}))"],
        "twice": [f"return join([(await {runs[0]}).output for _ in range(2)])"],
    }[node.style]
    head = f"@flow(name={node.name!r}, {limits})\nasync def s{node.id}(x: str):"
    return "\n    ".join([head, 'drawn = f"|{workflow.uuid4()} {workflow.now()}"', *body])
