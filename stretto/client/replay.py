"""Runs today's workflow code against recorded histories. No model or function is called."""

import os
import re
from collections.abc import AsyncIterator
from typing import Any

from temporalio import worker, workflow
from temporalio.client import WorkflowHistory
from temporalio.exceptions import ApplicationError

from stretto.activities.storage.blobs import Blobs
from stretto.client.archive.export_file import reading
from stretto.client.connection import quiet_runtime
from stretto.client.history.family import Workflow, family
from stretto.client.history.histories import Histories, start_of
from stretto.client.history.records import CallStarted, ChildStarted, Closed, Reader, Started
from stretto.core.data.errors import DefinitionError
from stretto.core.data.plain import Data
from stretto.core.data.results import Result
from stretto.core.steps.catalog import Catalog, Steps
from stretto.core.wire.calls import CallNote
from stretto.core.wire.payloads import unpack
from stretto.workers.plugin import StrettoPlugin

_LINE = re.compile(r" \([^ ()]+:\d+\)")


class Divergence(Data):
    """`path` is that of the step at which today's code leaves the history of `workflow`."""

    workflow: str
    path: str
    message: str

    def __str__(self) -> str:
        return f"at {self.path}: {self.message}"


class Replay(Data):
    """`skipped` are the workflows whose code isn't here, such as another worker's saved steps."""

    id: str
    replayed: int
    skipped: list[str]
    divergences: list[Divergence]


async def replay_export(path: str | os.PathLike[str], steps: Steps = ()) -> Replay:
    """Needs no server. Flows are found among those that this process has defined."""
    with reading(path) as export:
        id, run_id = export.manifest.id, export.manifest.run_ids[-1]
        return await replay_run(export, export.blobs, id, run_id, steps)


async def replay_run(
    source: Histories, blobs: Blobs, id: str, run_id: str, steps: Steps = ()
) -> Replay:
    """One run and its children. Runs before a resume had the code of their day."""
    await start_of(source, id, run_id)  # a run that can't be read must not pass as skipped
    catalog, witness = Catalog(steps).steps, _Witness()
    replayer = worker.Replayer(
        workflows=[],
        plugins=[StrettoPlugin(catalog, blobs=blobs, dynamic=True)],
        interceptors=[witness],
        data_converter=source.converter,
        build_id="stretto",
        runtime=quiet_runtime(),
    )
    skipped: list[str] = []
    courses: list[_Course] = []

    async def histories() -> AsyncIterator[WorkflowHistory]:
        queues: set[str] = set()
        async for each in family(source, id, [run_id]):
            course = await _recorded(source, each)
            if course and (each.id == id or course.step in catalog):
                queues.add(each.task_queue)
            if not course or each.task_queue not in queues or (each.id != id and course.is_root):
                skipped.append(each.id)
            elif any(e.HasField("workflow_task_completed_event_attributes") for e in each.events):
                witness.course = _Course()
                courses.append(course)
                yield WorkflowHistory(each.id, each.events)

    divergences, replayed = [], 0
    async with replayer.workflow_replay_iterator(histories()) as replays:
        async for replay in replays:
            replayed += 1
            if found := _compare(courses.pop(), witness.course, replay.replay_failure):
                name = replay.history.workflow_id
                divergences.append(Divergence(workflow=name, path=found[0], message=found[1]))
    return Replay(id=id, replayed=replayed, skipped=skipped, divergences=divergences)


class _Course:
    """What one workflow did: its calls and children in order, each by key with its path."""

    def __init__(self) -> None:
        self.step = self.path = ""
        self.is_root = False
        self.moves: list[tuple[str, str]] = []
        self.result: Result[Any] | None = None
        self.asked: dict[str, object] = {}
        """Of each model call, which format 1 had in its key."""

    def called(self, note: CallNote) -> None:
        self.moves.append((note.key, note.path))
        if note.needs.depends:
            self.asked[note.key] = note.needs.depends, note.needs.subjects[:1]


async def _recorded(source: Histories, each: Workflow) -> _Course | None:
    course, reader = _Course(), Reader(each.id, source.converter)
    try:
        for record in [found for event in each.events for found in await reader.read(event)]:
            match record:
                case Started(request):
                    parent, course.step = request.parent, request.name
                    course.path = f"{parent.path}/{parent.label}" if parent else request.name
                    course.is_root = parent is None
                    if course.is_root and _parent_of(each) and request.plan is None:
                        return None  # a workflow of the user's own, which a flow started
                case CallStarted(_, note):
                    course.called(note)
                case ChildStarted(child, None):
                    course.moves.append((child, _child_name(child)))
                case Closed(result) if _ended_by_itself(each):
                    course.result = result
    except DefinitionError:
        return None
    return course


def _parent_of(each: Workflow) -> str:
    started = each.events[0].workflow_execution_started_event_attributes
    return started.parent_workflow_execution.workflow_id


def _ended_by_itself(each: Workflow) -> bool:
    return each.events[-1].WhichOneof("attributes") in (
        "workflow_execution_completed_event_attributes",
        "workflow_execution_failed_event_attributes",
    )


def _child_name(id: str) -> str:
    return id.rpartition("-")[0] or id


def _compare(then: _Course, now: _Course, failure: Exception | None) -> tuple[str, str] | None:
    """Temporal checks the order of commands. It neither names steps nor looks at results."""
    edited = {key for key, asked in then.asked.items() if now.asked.get(key, asked) != asked}
    if not (failure or edited) and (
        not then.result or not now.result or _same(then.result, now.result)
    ):
        return None
    for (key, path), (new_key, new_path) in zip(then.moves, now.moves, strict=False):
        if key != new_key or key in edited:
            other = "it with another definition or input" if path == new_path else new_path
            return (
                path or then.path,
                f"the history has a call here, and today's code calls {other}.",
            )
    error = now.result and now.result.error
    if error and now.result and not (then.result and _same(then.result, now.result)):
        return error.step or then.path, f"today's code fails here: {error.message}"
    if len(now.moves) > len(then.moves):
        path = now.moves[len(then.moves)][1]
        return path or then.path, "today's code makes a call here, and the history has none."
    if now.result and len(now.moves) < len(then.moves):
        path = then.moves[len(now.moves)][1]
        return path or then.path, "the history has a call here, and today's code ends without it."
    if not then.result or not now.result or _same(then.result, now.result):
        said = re.search(r"\[TMPRL1100\] ([^\"]*)", str(failure))
        return then.path, f"Temporal says: {said[1] if said else failure}"
    if then.result.error:
        return (
            then.result.error.step,
            f"it failed then, and doesn't today: {then.result.error.message}",
        )
    return then.path, f"it gave {then.result.output!r:.200}, and gives {now.result.output!r:.200}."


def _same(a: Result[Any], b: Result[Any]) -> bool:
    def gist(result: Result[Any]) -> object:
        error = result.error  # whose line number moves with any edit
        output = result.output["rows"] if _is_report(result.output) else result.output
        return output, error and (error.kind, error.step, _LINE.sub("", error.message))

    return gist(a) == gist(b)


def _is_report(output: Any) -> bool:
    """A shard's, whose other fields are Stretto's own and differ between releases."""
    return isinstance(output, dict) and {"rows", "first_failure"} <= output.keys()


class _Witness(worker.Interceptor):
    course = _Course()

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        witness = self

        class Outbound(worker.WorkflowOutboundInterceptor):
            local = "", 0

            def start_activity(self, input: worker.StartActivityInput) -> Any:
                if input.activity.startswith("stretto."):
                    note = unpack(CallNote, input.args[1])
                    if (note.key, note.attempt) != self.local:  # else it took too long for that
                        witness.course.called(note)
                return super().start_activity(input)

            def start_local_activity(self, input: worker.StartLocalActivityInput) -> Any:
                if input.activity == "stretto.function":
                    witness.course.called(note := unpack(CallNote, input.args[1]))
                    self.local = note.key, note.attempt
                return super().start_local_activity(input)

            async def start_child_workflow(self, input: worker.StartChildWorkflowInput) -> Any:
                witness.course.moves.append((input.id, _child_name(input.id)))
                return await super().start_child_workflow(input)

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

            async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
                def ended(packed: Any) -> None:
                    if workflow.unsafe.is_replaying_history_events():  # not as it is evicted
                        witness.course.result = unpack(Result, packed)

                try:
                    ended(packed := await super().execute_workflow(input))
                except ApplicationError as error:
                    ended(error.details[0])
                    raise
                return packed

        return Inbound
