"""What counts as a change to a function, and which functions plainly can't act."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from stretto.core.code.dependencies import dependencies
from stretto.project.modules import Package

HEADER = """
import collections, dataclasses, datetime, enum, functools, heapq, json, logging, math, os, random
import re, string, threading, time, typing, uuid
from decimal import Decimal
from pathlib import Path
from pydantic import BaseModel, Field, PrivateAttr, TypeAdapter, field_validator
from stretto import Agent, Context, compose, flow, step
"""


def write(folder, text, edited=False):
    """`<<old|>|new>>` is the edit, and `# file: name` starts another file."""
    first, *rest = textwrap.dedent(text).split("<<")
    for piece in rest:
        choice, after = piece.split(">>", 1)
        first += choice.split("|>|")[edited] + after
    steps, *others = first.split("# file: ")
    for name, content in [("steps.py", HEADER + steps), *(o.split("\n", 1) for o in others)]:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content)


def load(folder, text, edited=False):
    write(folder, text, edited)
    package = Package(folder)
    package.run(module := package.new_module())
    return module


def differing(before, after):
    names = {**before.parts, **after.parts}
    return [name for name in names if before.parts.get(name) != after.parts.get(name)]


def changed_by_edit(folder, text):
    before = dependencies(load(folder, text).f)
    return differing(before, dependencies(load(folder, text, True).f))


def cases(table):
    found = [block.partition("\n") for block in textwrap.dedent(table).split("\n== ")[1:]]
    return [
        pytest.param(text, *title.split(" -> ")[1:], id=title.split(" -> ")[0])
        for title, _, text in found
    ]


SEEN = r'''
== own code -> its code
def f(x): return x + <<1|>|2>>
== helper -> helper
def helper(x): return x + <<1|>|2>>
def f(x): return helper(x)
== helper of a helper, in a comprehension -> deep
def deep(x): return x + <<1|>|2>>
def helper(xs): return [deep(x) for x in xs]
f = lambda x: helper(x)
== helper's default -> helper
N = <<1|>|2>>
def helper(x, n=N): return x + n
def f(x): return helper(x)
== constant -> RATE
RATE = <<1|>|2>>
def f(x): return x * RATE
== constant that a comprehension's variable hides elsewhere -> n
n = <<1|>|2>>
def f(x): return [n for n in x], n
== derived constant -> B
A = <<1|>|2>>
B = {"a": [A]}
def f(x): return B
== order of a dict -> B
B = {<<"a": 1, "b": 2|>|"b": 2, "a": 1>>}
def f(x): return list(B)
== large table -> B
B = {str(n): n for n in range(5000)} | {"7": <<1|>|2>>}
def f(x): return B[x]
== constant from a file -> TEXT
TEXT = (Path(__file__).parent / "text.txt").read_text()
def f(x): return TEXT
# file: text.txt
<<one|>|two>>
== key that is no credential -> SORT_KEY
SORT_KEY = "<<price|>|name>>"
def f(x): return x[SORT_KEY]
== module -> rates.rate
import rates
def f(x): return x * rates.rate()
# file: rates.py
def rate(): return <<1|>|2>>
== name from a module -> RATE
from rates import RATE
def f(x): return x * RATE
# file: rates.py
RATE = <<1|>|2>>
== module imported in the body -> rates.rate
def f(x):
    import rates
    return x * rates.rate()
# file: rates.py
def rate(): return <<1|>|2>>
== module imported by a string -> rates.RATE
import importlib
def f(x): return importlib.import_module("rates").RATE
# file: rates.py
RATE = <<1|>|2>>
== plugin imported by its name -> plugins.b.run
from importlib import import_module
def f(x): return import_module(f"plugins.{x}").run()
# file: plugins/a.py
def run(): return 1
# file: plugins/b.py
def run(): return <<1|>|2>>
== name imported in the body -> rate
def f(x):
    from shop.rates import rate as r
    return x * r()
# file: shop/rates.py
def rate(): return <<1|>|2>>
== submodule imported in the body -> shop.rates.RATE
def f(x):
    import shop.rates
    return x * shop.rates.RATE
# file: shop/rates.py
RATE = <<1|>|2>>
== relative import in the body -> b.N
from shop.a import f
# file: shop/__init__.py
# file: shop/a.py
def f(x):
    from . import b
    return b.N
# file: shop/b.py
N = <<1|>|2>>
== module used by getattr -> rates.rate
import rates
def f(x): return getattr(rates, x)()
# file: rates.py
def rate(): return <<1|>|2>>
== table of functions -> TABLE
def a(x): return <<1|>|2>>
TABLE = {"a": a}
def f(x): return TABLE[x](x)
== table that a decorator fills -> TABLE
TABLE = {}
def register(g):
    TABLE[g.__name__] = g
    return g
@register
def a(x): return <<1|>|2>>
def f(x): return TABLE[x](x)
== bound method -> self
class Tax:
    def __init__(self, percent): self.rate = percent / 100
    def add(self, x): return x * (1 + self.rate)
f = Tax(<<100|>|200>>).add
== setting made by a helper of the constructor -> TAX
class Tax:
    def __init__(self, percent): self._set(percent)
    def _set(self, percent): self.__rate = percent / 100
    def add(self, x): return x * (1 + self.__rate)
TAX = Tax(<<100|>|200>>)
def f(x): return TAX.add(x)
== setting beside a counter -> self
class Tax:
    def __init__(self, rate): self.rate, self.calls = rate, 0
    def add(self, x):
        self.calls += 1
        return x * self.rate
f = Tax(<<1|>|2>>).add
== closure over an object -> conf
class Conf:
    __slots__ = ("n",)
    def __init__(self, n): self.n = n
def make(conf): return lambda x: x + conf.n
f = make(Conf(<<1|>|2>>))
== callable object -> its code
class F:
    def __init__(self, n): self.n = n
    def __call__(self, x): return x + self.n
f = F(<<1|>|2>>)
== callable object's code -> F.__call__
class F:
    def __call__(self, x): return x + <<1|>|2>>
f = F()
== inherited method -> Base.rate
class Base:
    def rate(self): return <<1|>|2>>
class Tax(Base):
    def add(self, x): return x * self.rate()
def f(x): return Tax().add(x)
== property -> Tax.rate
class Tax:
    @property
    def rate(self): return <<1|>|2>>
def f(x): return Tax().rate
== class attribute -> Tax.rate
class Tax:
    rate = <<1|>|2>>
    @classmethod
    def add(cls, x): return x * cls.rate
def f(x): return Tax.add(x)
== static method -> Tax.add
class Tax:
    @staticmethod
    def add(x): return <<1|>|2>>
def f(x): return Tax.add(x)
== method that a library calls -> Encoder.default
class Encoder(json.JSONEncoder):
    def default(self, o): return <<1|>|2>>
def f(x): return json.dumps(x, cls=Encoder)
== attribute that a template names -> CONF
class Conf:
    def __init__(self, n): self.n = n
CONF = Conf(<<1|>|2>>)
def f(x): return "{c.n}".format(c=CONF)
== model's default -> Quote
class Quote(BaseModel):
    n: int
    currency: str = "<<USD|>|EUR>>"
def f(x) -> Quote: return Quote(n=x)
== nested model in a quoted hint -> Line
class Line(BaseModel):
    n: int = Field(1, gt=<<0|>|-1>>)
class Quote(BaseModel):
    lines: list[Line] | None
def f(x: "dict[str, Quote]"): return x
== model's factory -> Quote
class Quote(BaseModel):
    tags: list = Field(default_factory=lambda: [<<1|>|2>>])
def f(x: Quote): return x
== model's config -> Quote
class Quote(BaseModel, str_to_upper=<<False|>|True>>):
    n: str
def f(x: Quote): return x
== validator -> Quote.check
class Quote(BaseModel):
    n: int
    @field_validator("n")
    @classmethod
    def check(cls, n): return n + <<1|>|2>>
def f(x: Quote): return x
== validator's field -> Quote.check
class Quote(BaseModel):
    n: int
    m: int
    @field_validator("<<n|>|m>>")
    @classmethod
    def check(cls, n): return n + 1
def f(x: Quote): return x
== a type itself -> positive
from pydantic import AfterValidator
def positive(n): return max(n, <<0|>|1>>)
def check(n): return positive(n)
f = list[typing.Annotated[int, AfterValidator(check)]]
== a type's adapter -> Quote
class Quote(BaseModel):
    n: int = <<1|>|2>>
f = TypeAdapter(list[Quote])
== dataclass -> Quote
@dataclasses.dataclass
class Quote:
    tags: list = dataclasses.field(default_factory=lambda: [<<1|>|2>>])
def f(x): return Quote()
== named tuple -> Quote
class Quote(typing.NamedTuple):
    n: int = <<1|>|2>>
def f(x): return Quote()
== typed dict -> Quote
class Quote(typing.TypedDict):
    n: typing.Literal[<<1|>|2>>]
def f(x: Quote): return x
== settings object -> CONF
class Conf(BaseModel):
    n: int
CONF = Conf(n=<<1|>|2>>)
def f(x): return CONF.model_dump()
== enum -> Size
class Size(enum.Enum):
    BIG = <<1|>|2>>
def f(x): return Size(x).name
== partial -> its decorators and arguments
def g(x, n): return x + n
f = functools.partial(g, n=<<1|>|2>>)
== decorator -> its decorators and arguments
def times(n):
    def decorate(g):
        @functools.wraps(g)
        def wrapper(x): return g(x) * n
        return wrapper
    return decorate
@times(<<1|>|2>>)
def f(x): return x
== code under a decorator -> its code
def logged(g):
    @functools.wraps(g)
    def wrapper(x): return g(x)
    return wrapper
@logged
def f(x): return <<1|>|2>>
== cached helper -> helper
@functools.cache
def helper(x): return <<1|>|2>>
def f(x): return helper(x)
== dispatched helper -> helper
@functools.singledispatch
def helper(x): return 0
@helper.register
def _(x: int): return <<1|>|2>>
def f(x): return helper(x)
== pattern -> WORD
WORD = re.compile("<<a|>|b>>")
def f(x): return WORD.findall(x)
== decimal and date -> TERMS
TERMS = (Decimal("1.<<1|>|2>>"), datetime.date(2020, 1, 1))
def f(x): return TERMS
== a library's object -> DICE
DICE = random.Random(<<1|>|2>>)
def f(x): return DICE.random()
== first content of a cache -> PRICES
PRICES = {"a": <<1|>|2>>}
def f(x): return PRICES.setdefault(x, 0)
== setting beside a counter in a dict -> state
def make(state):
    def f(x):
        state["calls"] += 1
        return state["rate"]
    return f
f = make({"calls": 0, "rate": <<1|>|2>>})
== constant beside the time -> PREFIX
PREFIX = "<<a|>|b>>"
NAME = f"{PREFIX}{time.time()}"
def f(x): return NAME
== step that is called -> other
@step
def other(x): return <<1|>|2>>
def f(x): return other(x)
== helper of a step that a flow names -> helper
def helper(x): return <<1|>|2>>
both = compose("both", step(lambda x: helper(x), name="a"))
async def f(x): return await both.run(x)
== agent that a flow names -> writer
writer = Agent("writer", instructions="<<a|>|b>>")
async def f(x): return await writer.run(x)
== text at the margin -> its code
class A:
    def g(self, x):
        text = """
one
"""
# a comment at the margin
        return text + "<<a|>|b>>"
f = A().g
== second lambda of a line -> its code
g, f = (lambda x: 1), (lambda x: <<2|>|3>>)
== constant whose name a function uses for the time -> limit
if True:
    limit = <<1|>|2>>
def other():
    limit = time.time()
def f(x): return limit
== constant that replaces a drawn one -> SEED
SEED = time.time()
if True:
    SEED = int((Path(__file__).parent / "seed").read_text())
def f(x): return SEED
# file: seed
<<1|>|2>>
== settings from a file, with the time of reading -> CONF
def settings():
    text = (Path(__file__).parent / "conf").read_text()
    return {"text": text, "at": AT, "t": time.time() * 0}
AT = 0
CONF = settings()
def f(x): return CONF
# file: conf
<<1|>|2>>
== web of objects -> WEB
class Knot:
    def __init__(self, n): self.n, self.others = n, []
WEB = [Knot(n) for n in (*range(15), <<1|>|2>>)]
for knot in WEB: knot.others = list(WEB)
def f(x): return WEB[0].others[x].n
== constant beside an object that can't be looked at -> BOTH
class Proxy(collections.abc.Mapping):
    __iter__ = __getitem__ = None
    def __len__(self): raise RuntimeError("outside a request")
BOTH = [Proxy(), <<1|>|2>>]
def f(x): return BOTH
== function's attribute -> helper
def helper(x): return helper.rate
helper.rate = <<1|>|2>>
def f(x): return helper(x)
== docstring that the code reads -> Quote
class Quote(BaseModel):
    "<<One.|>|Two.>>"
def f(x): return Quote.model_json_schema()
== version of the module -> __version__
__version__ = "<<1|>|2>>"
def f(x): return __version__
== helper inside a library's object -> helper
@functools.partial(threading.Thread, None)
def helper(): return <<1|>|2>>
def f(x): return helper.run()
== function without a source -> RATE
RATE = <<1|>|2>>
exec("def f(x): return x * RATE")
== function without a source, with two locals side by side -> RATE
RATE = <<1|>|2>>
exec("def f(x, y): a = x + y; return a * RATE")
== lazy module -> rates.rate
lazy import rates
def f(x): return x * rates.rate()
# file: rates.py
def rate(): return <<1|>|2>>
== lazy name -> RATE
lazy from rates import RATE
def f(x): return x * RATE
# file: rates.py
RATE = <<1|>|2>>
== lazy name in another module -> rates.RATE
import rates
def f(x): return x * rates.RATE
# file: rates.py
lazy from table import RATE
# file: table.py
RATE = <<1|>|2>>
== first of two lazy submodules -> shop.rates.RATE
lazy import shop.rates
lazy import shop.other
def f(x): return x * shop.rates.RATE
# file: shop/__init__.py
# file: shop/other.py
# file: shop/rates.py
RATE = <<1|>|2>>
== lazy submodule by its name -> rates.RATE
lazy from shop import rates
def f(x): return x * rates.RATE
# file: shop/__init__.py
# file: shop/rates.py
RATE = <<1|>|2>>
== lazy modules that import each other -> LOW
__lazy_modules__ = ["a"]
from a import high
def f(x): return high()
# file: a.py
lazy from b import LOW
def high(): return LOW + 1
# file: b.py
from a import high
LOW = <<1|>|2>>
== frozendict -> B
B = frozendict(a=<<1|>|2>>)
def f(x): return B[x]
== template string -> B
N = <<1|>|2>>
B = t"at most {N}"
def f(x): return B.values
== text of a template string -> B
B = t"<<at most|>|at least>> {1}"
def f(x): return B.strings
== generic function -> first
def first[T](xs: list[T]) -> T: return xs[<<0|>|1>>]
def f[T](x: list[T]) -> T: return first(x)
== alias -> Quote
type Quotes = list[Quote]
class Quote(BaseModel):
    n: int = <<1|>|2>>
def f(x: Quotes): return x
== generic alias -> Quote
type Quotes[T] = dict[T, Quote]
class Quote(BaseModel):
    n: int = <<1|>|2>>
def f(x: Quotes[str]): return x
== hint beside one that only a type checker knows -> Quote
class Quote(BaseModel):
    n: int = <<1|>|2>>
def f(x: Quote, db: Unknown = None): return x
'''

UNSEEN = r'''
== docstrings, comments and layout
class A:
    "<<One.|>|Two.>>"
    def m(self):
        "<<One.|>|Two.>>"
        return 1
def f(x):
    <<pass|>|"""New."""; pass>>
    def inner():
        "<<One.|>|Two.>>"
    return <<A().m()+1|>|(  # why
        A().m() + 1
    )>>
== an import that becomes lazy
<<|>|lazy >>import rates
<<|>|lazy >>from rates import RATE
<<|>|lazy >>from fractions import Fraction
def f(x): return rates.RATE + Fraction(RATE)
# file: rates.py
RATE = 1
== its name
def <<old|>|new>>(x): return x
f = <<old|>|new>>
== code that it doesn't reach
OTHER = <<1|>|2>>
import rates
def other(): return <<1|>|2>>
def f(x):
    OTHER = x.OTHER
    return rates.rate() + OTHER
# file: rates.py
def rate(): return 1
def unused(): return <<1|>|2>>
== method that it doesn't reach
class Shop:
    def charge(self, x): return x
    def report(self): return <<1|>|2>>
f = Shop().charge
== helper that moves to another module
<<def helper(x): return x|>|from rates import helper>>
def f(x): return helper(x)
# file: rates.py
def helper(x): return x
== a step's options
@step(timeout=<<1|>|2>>, retries=<<1|>|2>>)
def other(x):
    "<<One.|>|Two.>>"
async def f(x): return await other.run(x)
== credentials
API_KEY = <<None|>|"two">>
HEADERS = {"Authorization": "Bearer <<one|>|two>>"}
DB = "postgres://me:<<one|>|two>>@db/shop"
class Api:
    def __init__(self, password): self.password = password
API = Api("<<one|>|two>>")
def f(x, secret="<<one|>|two>>"):
    return API_KEY, HEADERS, DB, API.password, dict(api_key="<<one|>|two>>")
== clients
import sqlite3
db = sqlite3.connect(":memory:", timeout=<<1|>|2>>)
log = logging.getLogger("<<a|>|b>>")
def f(x): return db, log
'''

MUTATED = r"""
== list
calls = []
def f(x): calls.append(x)
== list imported lazily
lazy from logs import calls
def f(x): calls.append(x)
# file: logs.py
calls = []
== counter
count = 0
def f(x):
    global count
    count += 1
== variable made by the first call
def f(x):
    global made
    made = x
== cache that holds objects
class Entry:
    def size(self): return 1
CACHE = {}
def remember(x): CACHE[x] = Entry()
def f(x):
    size = len(CACHE)
    remember(x)
== nested
STATE = {"seen": collections.defaultdict(list), "n": 0}
def f(x):
    STATE["seen"][x].append(x)
    STATE["n"] += 1
== through get
STATE = {"seen": []}
def f(x): STATE.get("seen").append(x)
== through a local name
CALLS = []
def f(x):
    mine = CALLS
    mine.append(x)
== through a loop
LISTS = [[], []]
def f(x):
    for each in LISTS: each.append(x)
== through a parameter
CALLS = []
def note(x, log): log.append(x)
def relay(log, x): note(x, log=log)
def f(x): relay(CALLS, x)
== mapping of another kind
CACHE = collections.UserDict()
def f(x): CACHE[x] = 1
== mock
from unittest.mock import Mock
send = Mock()
def f(x): send(x)
== heap
HEAP = []
def f(x): heapq.heappush(HEAP, x)
== closure
def make():
    n, seen = 0, set()
    def f(x):
        nonlocal n
        n += 1
        seen.add(x)
    return f
f = make()
== default
def f(x, seen=[]): seen.append(x)
== partial
def g(seen, x): seen.append(x)
f = functools.partial(g, [])
== bound method of a list
calls = []
note = calls.append
def f(x): note(x), len(calls)
== self
class Shop:
    total = 0
    def __init__(self): self.orders, self.n = [], 0
    def _count(self): self.n += 1
    def charge(self, x):
        self._count()
        self.orders.append(x)
        Shop.total += 1
f = Shop().charge
== object's method
@dataclasses.dataclass
class Ledger:
    rows: list
    def add(self, x): self.rows.append(x)
class Shop:
    def __init__(self): self.ledger = Ledger([])
SHOP = Shop()
def f(x): SHOP.ledger.add(x)
== model's attribute
class Stats(BaseModel):
    n: int = 0
    _seen: list = PrivateAttr(default_factory=list)
STATS = Stats()
def f(x):
    STATS.n += 1
    STATS._seen.append(x)
== another module's
import state
from state import calls
def f(x):
    state.count += 1
    state.note(x)
    return len(calls)
# file: state.py
count, calls = 0, []
def note(x): calls.append(x)
== without a source
calls, cache = [], {}
exec("def f(x): calls.append(x); cache[x] = 1")
"""

READ_ONLY = r"""
== arithmetic
RATE = 2
def helper(x): return round(x * RATE)
f = lambda x: helper(x) + math.floor(x)
== text
WORD = re.compile("a")
def f(x: list[str]) -> str: return json.dumps("\n".join(sorted(WORD.findall(x[0].upper()))))
== collections of its own
RATES = {"a": 1}
def f(x):
    out, seen = [], collections.Counter()
    for each in x:
        out.append(RATES.get(each))
        seen[each] += 1
    return out
== its input
def f(x):
    x["n"] = 1
    return x
== models
class Size(enum.StrEnum):
    BIG = "big"
class Quote(BaseModel):
    n: int = Field(1, gt=0)
    size: Size | None = None
    def twice(self): return self.n * 2
def f(x: Quote, ctx: Context) -> Quote:
    if not x.n: raise ValueError("no")
    return Quote(n=x.twice() + ctx.values["n"])
== settings object
class Conf(BaseModel):
    n: int
CONF = Conf(n=1)
def f(x): return CONF.model_dump()
== objects
class Tax:
    def __init__(self, percent): self.rate = percent / 100
    def add(self, x): return x * (1 + self.rate)
f = Tax(1).add
== dataclass
@dataclasses.dataclass
class Quote:
    n: int = 1
async def f(x): return dataclasses.asdict(Quote(x))
== imports in the body
def f(x):
    import math, rates
    from decimal import Decimal
    return math.floor(Decimal(rates.rate()))
# file: rates.py
import functools
@functools.cache
def rate(): return 1
== lazy imports, a frozendict and a sentinel
lazy import fractions
lazy from rates import rate
RATES, NOTHING = frozendict(a=1), sentinel("NOTHING")
def f(x): return RATES.get(x, NOTHING), fractions.Fraction(rate())
# file: rates.py
def rate(): return 1
== builtin
f = str.upper
"""

ACTING = r"""
== open
def f(x): open(x, "w")
== print
f = print
== helper that acts
def helper(x): os.remove(x)
def f(x): return helper(x)
== function from a library
from os import remove
def f(x): remove(x)
== lazy function from a library
lazy from os import remove
def f(x): remove(x)
== lazy library that is not installed
lazy import not_installed
def f(x): not_installed.send(x)
== library imported in the body
def f(x):
    from smtplib import SMTP
    SMTP(x)
== path
LOG = Path("log")
def f(x): LOG.replace(x)
== path as input
def f(x: Path): x.replace("b")
== unknown method
def f(x): x.save()
== client
import sqlite3
db = sqlite3.connect(":memory:")
def f(x): return db
== the run's own objects
def f(x, ctx: Context): ctx.deps.orders.append(x)
== list from a helper
CALLS = []
def calls(): return CALLS
def f(x): calls().append(x)
== list inside a new one
CALLS = []
def f(x):
    both = [CALLS]
    both[0].append(x)
== validator that acts
class Quote(BaseModel):
    n: int
    @field_validator("n")
    @classmethod
    def check(cls, n): os.remove(n)
def f(x): return Quote(n=x)
== constructor that acts
MADE = []
class Order:
    def __init__(self): MADE.append(1)
def f(x): Order()
== class from a library
class Worker(threading.Thread): pass
def f(x): Worker()
== environment
def f(x): os.environ["A"] = x
== environment by name
from os import environ
def f(x): environ.update(x)
== by name
def f(x): getattr(x, "save")()
== running a step
other = Agent("other")
async def f(x): return await other.run(x)
"""


@pytest.mark.parametrize(("text", "part"), cases(SEEN))
def test_an_edit_to_what_it_reaches_changes_that_part_alone(tmp_path, text, part):
    assert changed_by_edit(tmp_path, text) == [part]


@pytest.mark.parametrize("text", cases(UNSEEN))
def test_an_edit_that_cannot_change_its_answer_changes_nothing(tmp_path, text):
    assert changed_by_edit(tmp_path, text) == []


@pytest.mark.parametrize("text", cases(MUTATED))
def test_what_it_mutates_does_not_count_and_makes_it_an_effect(tmp_path, text):
    f = load(tmp_path, text).f
    before = dependencies(f)
    f(1), f(2)
    assert differing(before, dependencies(f)) == []
    assert not before.read_only


@pytest.mark.parametrize("text", cases(READ_ONLY))
def test_a_function_that_reaches_only_data_is_read_only(tmp_path, text):
    assert dependencies(load(tmp_path, text).f).read_only


@pytest.mark.parametrize("text", cases(ACTING))
def test_a_function_that_might_act_is_not_read_only(tmp_path, text):
    assert not dependencies(load(tmp_path, text).f).read_only


def test_parts_come_nearest_first_and_the_version_is_part_of_its_code(tmp_path):
    text = "RATE = 1\ndef helper(x): return RATE\ndef f(x): return helper(x)"
    f = load(tmp_path, text).f
    assert list(dependencies(f).parts) == ["its code", "helper", "RATE"]
    assert {len(each) for each in dependencies(f).parts.values()} == {8}
    assert differing(dependencies(f), dependencies(f, "2")) == ["its code"]


def test_a_constant_counts_with_the_value_that_it_has_today(tmp_path):
    module = load(tmp_path, "RATE = 1\ndef f(x): return RATE")
    before = dependencies(module.f)
    module.RATE = 2
    assert differing(before, dependencies(module.f)) == ["RATE"]


def test_code_that_was_edited_after_loading_does_not_pass_for_the_new_code(tmp_path):
    text = "<<|>|\n\n>>def kept(x): return 0\n"
    text += "def helper(x): return <<1|>|2>>\nf = lambda x: kept(helper(x))"
    old = load(tmp_path, text).f
    write(tmp_path, text, edited=True)
    assert differing(dependencies(old), dependencies(load(tmp_path, text, True).f)) == ["helper"]


def test_an_edit_at_the_end_of_a_very_long_chain_of_cases_is_seen(tmp_path):
    branches = "".join(f"    elif x == {n}: return {n}\n" for n in range(600))
    text = f"def f(x):\n    if not x: return 0\n{branches}    else: return <<-1|>|-2>>"
    assert changed_by_edit(tmp_path, text) == ["its code"]


def test_cycles_and_long_chains_end(tmp_path):
    chain = "".join(f"def g{n}(x): return g{n + 1}(x)\n" for n in range(1500))
    text = f"{chain}LOOP = []\nLOOP.append(LOOP)\ndef g1500(x): return f(LOOP)\nf = g0"
    assert "LOOP" in dependencies(load(tmp_path, text).f).parts


UNTOUCHED = """
import tempfile, clock
from clock import STARTED
lazy from clock import ENDS
HERE = Path(__file__).parent
DATA = str(HERE / "data")
PID, WORDS = 1, {"a", "b", "c", "d", "e"}
PID = os.getpid()
def new_id(): return uuid.uuid4().hex
RUN = new_id()
LOG = f"{STARTED}.log"
LATER = clock.STARTED + 1
LISTED = list(WORDS)
UNIQUE = ", ".join(set("abcdef"))
NOTHING, LOCK = object(), threading.Lock()
class Session:
    def __init__(self):
        self.since = datetime.datetime.now()
class Job(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    at: float = Field(default_factory=time.time)
SESSION, JOB, KINDS = Session(), Job(), {Session, Job, new_id, NOTHING}
def f(x):
    return (HERE, DATA, PID, WORDS, RUN, LOG, LATER, LISTED, UNIQUE, NOTHING, LOCK, SESSION.since,
        JOB, KINDS, ENDS, STARTED, clock.STARTED, __file__, x in {"a", "b", "c"})
# file: clock.py
import time
STARTED = time.time()
ENDS = time.time() + 1
"""
AS_A_SCRIPT = """
from stretto.core.code.dependencies import dependencies
print(json.dumps(dependencies(f).parts))
"""
AS_A_PROJECT = """
import json, pathlib
from stretto.core.code.dependencies import dependencies
from stretto.project.modules import Package
package = Package(pathlib.Path.cwd())
package.run(steps := package.new_module())
print(json.dumps(dependencies(steps.f).parts))
"""


def test_an_untouched_project_is_the_same_in_another_process_and_folder(tmp_path):
    write(tmp_path / "one", UNTOUCHED)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    with (tmp_path / "two" / "steps.py").open("a") as script:
        script.write(AS_A_SCRIPT)
    seeds = itertools.count(1)

    def parts(folder, *arguments):
        env = {**os.environ, "PYTHONHASHSEED": str(next(seeds))}
        command = [sys.executable, *arguments]
        return json.loads(subprocess.check_output(command, cwd=tmp_path / folder, env=env))

    assert parts("one", "-c", AS_A_PROJECT) == parts("two", "steps.py")
