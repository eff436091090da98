"""What a run asks of a person, read from its root's history, and what a person says to it."""

import asyncio
import inspect
import json
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from stretto.activities.functions.answers import checked
from stretto.activities.runtime.call import in_thread
from stretto.client.history.histories import LiveHistories, records
from stretto.client.history.records import Closed, Record
from stretto.core.data.errors import StepError
from stretto.core.data.values import to_json
from stretto.core.wire.approvals import mismatch
from stretto.core.wire.calls import Answer, AnswerCheck, Approval, LogEntry

OnApproval = Callable[[Approval], Any]
"""True approves, "always" approves this step for the whole run, False denies, and None leaves it
to others. For a question, it gives the answer. It may be async."""

_MOST_ANNOUNCED, _LONGEST = 5, 500


class Requests:
    """An answer counts from its signal on, even with no worker, unless the run then refuses it."""

    def __init__(self) -> None:
        self.open: dict[str, Approval] = {}
        self.settled: set[str] = set()
        """Those that the run itself is done with."""
        self.refused: list[tuple[Answer, str]] = []
        self._asked: dict[str, Approval] = {}
        self._offers: dict[str, list[Answer]] = {}

    def first(self, id: str) -> Answer | None:
        return next(iter(self._offers.get(id, ())), None)

    def take_in(self, record: Record) -> None:
        match record:
            case LogEntry(type="approval_requested", data={"id": id} as request):
                self.open[id] = self._asked[id] = Approval.model_validate(request)
            case Answer(id=id) if id in self._asked and not problem(self._asked[id], record):
                self._offers.setdefault(id, []).append(record)
                self.open.pop(id, None)
            case LogEntry(type="answer_refused", data={"id": id} as refusal):
                self.refused.append((answer := Answer(**refusal["answer"]), refusal["problem"]))
                self._offers[id] = [each for each in self._offers.get(id, ()) if each != answer]
                if id in self._asked and not self._offers[id]:
                    self.open[id] = self._asked[id]
            case LogEntry(type="approval_resolved" | "approval_withdrawn", data={"id": id} as end):
                given = self._offers.get(id) or [Answer(**end)] if "approved" in end else []
                self._offers[id] = given
                self._asked.pop(id, None)
                self.open.pop(id, None)
                self.settled.add(id)
            case Closed():
                self.open.clear()


def problem(request: Approval, answer: Answer) -> str | None:
    """What can be told here. Only a worker may have the Python types."""
    if wrong := mismatch(request, answer):
        return wrong
    try:
        if answer.has_value and request.expects:
            checked(AnswerCheck(**dict(request.expects), value=answer.value))
    except StepError as error:
        return str(error)
    return None


async def requests_of(source: LiveHistories, id: str, run_id: str | None) -> Requests:
    requests = Requests()
    async for record in records(source, id, run_id):
        requests.take_in(record)
    return requests


async def once_settled(
    source: LiveHistories, id: str, run_id: str | None, sent: Answer, patience: float
) -> Requests:
    """As they are when the request has had its first answer. A value takes a worker to check.

    Temporal holds back signals during a workflow task, so an unseen answer may precede a new one.
    """
    requests = Requests()
    with suppress(TimeoutError):
        async with aclosing(source.followed(id, run_id)) as history, asyncio.timeout(None) as clock:
            async for record in history:
                requests.take_in(record)
                first, refused = requests.first(sent.id), [each for each, _ in requests.refused]
                if (
                    sent.id in requests.settled
                    or sent in refused
                    or (first and not first.has_value)
                ):
                    break
                if first and clock.when() is None:
                    clock.reschedule(asyncio.get_running_loop().time() + patience)
    return requests


async def answer_each(
    source: LiveHistories,
    id: str,
    run_id: str | None,
    decide: OnApproval | None,
    send: Callable[[Answer], Awaitable[None]],
) -> None:
    """One at a time, as a person would. A sync callback runs in a thread, so it may block."""
    requests, news = Requests(), asyncio.Event()

    async def listen() -> None:
        async for record in source.followed(id, run_id):
            requests.take_in(record)
            news.set()

    listening = asyncio.create_task(listen())
    listening.add_done_callback(lambda _: news.set())
    seen, always, announced = set[str](), set[str](), 0
    try:
        while not listening.done():
            await news.wait()
            news.clear()
            for request in [each for each in requests.open.values() if each.id not in seen]:
                seen.add(request.id)
                if request.id not in requests.open or (request.covers or request.step) in always:
                    continue
                given = decide and await asyncio.wrap_future(in_thread(partial(decide, request)))
                given = await given if inspect.isawaitable(given) else given
                if answer := _answer(request, given):
                    always |= {request.covers or request.step} if answer.always else set()
                    await send(answer)
                elif (given is not None or not decide) and announced <= _MOST_ANNOUNCED:
                    _announce(id, request if announced < _MOST_ANNOUNCED else None)
                    announced += 1
        listening.result()
    finally:
        listening.cancel()


def _answer(request: Approval, given: Any) -> Answer | None:
    """A callback that says yes to everything has no answer to a question."""
    if given is None:
        return None
    always = isinstance(given, str) and given == "always"
    if request.kind == "approval":
        return Answer(id=request.id, approved=given is True or always, always=always)
    answer = Answer(id=request.id, approved=True, kind="question", value=to_json(given))
    if always or (isinstance(given, bool) and problem(request, answer)):
        return None if given else Answer(id=request.id, approved=False)
    return answer


def wording(request: Approval, *, indent: int | None = None) -> str:
    """In full: what is cut off can't be judged."""
    what = "asks" if request.kind == "question" else "needs an approval for"
    shown = json.dumps(request.input, ensure_ascii=False, indent=indent)
    return f"{request.path} {what}: {shown}{files_of(request)}"


def files_of(request: Approval) -> str:
    return "".join(f", with {file.path} ({file.size:,} bytes)" for file in request.files)


def commands(run: str, request: Approval) -> list[str]:
    """The ways to reply."""
    if request.kind == "question":
        return [shlex.join(["stretto", "answer", run, request.id, "VALUE"])]
    return [shlex.join(["stretto", verb, run, request.id]) for verb in ("approve", "deny")]


def _announce(run: str, request: Approval | None) -> None:
    lines = [f"To see all that run {run} waits for: {shlex.join(['stretto', 'approvals', run])}"]
    if request:
        said = wording(request)
        cut = [f"{said[:_LONGEST]}…", f"  {lines[0]}"] if len(said) > _LONGEST else [said]
        lines = [*cut, *(f"  {command}" for command in commands(run, request))]
    for line in lines:
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)
