"""Whose a run is. Projects share a server, so one's id or default queue may be another's too."""

import fcntl
import os
import sys
import tempfile
import tomllib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, narrowed_to
from stretto.core.data.errors import RunNotFound, UsageError
from stretto.core.data.plain import Data, digest
from stretto.core.data.settings import Settings
from stretto.core.wire.runs import OWNER, PROJECT
from stretto.workers.home import private_home, reported
from stretto.workers.private_queue import is_private

_RUNS_LOOKED_AT = 50


class Owner(Data):
    """A project: its `name`, or else its folder."""

    folder: str
    name: str | None = None
    program: str | None = None
    """The script of a client without a project, whose folder is only where it was started."""

    @staticmethod
    def of(settings: Settings) -> Owner:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        script = script and os.path.realpath(script)
        shared = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))  # such as uvicorn
        own = script and not _has_project(settings) and not script.startswith(shared)
        folder = str(settings.folder.resolve())
        return Owner(folder=folder, name=settings.name, program=script if own else None)

    @property
    def queue(self) -> str:
        """Where `stretto worker` serves it unless told otherwise."""
        return self.name or Path(self.folder).name or "stretto"

    def includes(self, now: Owner, moved: bool = False) -> bool:
        """Whether `now` is this recorded project, which may have been named since.

        A folder that is gone may as well have been deleted, so only the user can say it `moved`.
        """
        if self.name and now.name:
            return self.name == now.name
        folder = os.path.realpath(self.folder)
        if folder == now.folder or (self.program and self.program == now.program):
            return True
        if self.name:
            return False
        return (moved and self._is_gone) or bool(now.name and now.name == self._name_today())

    @property
    def _is_gone(self) -> bool:
        return not os.path.isdir(self.folder)

    @property
    def if_moved(self) -> str:
        """For the end of a refusal."""
        advice = " That folder is gone. If it was moved, name its new place with --project."
        return advice if self._is_gone and not self.name else ""

    def _name_today(self) -> object:
        with suppress(OSError, ValueError):
            text = Path(self.folder, "stretto.toml").read_text("utf-8-sig")
            return tomllib.loads(text).get("name")
        return None

    def __str__(self) -> str:
        return f"the project {f'{self.name!r} ' if self.name else ''}in {self.folder}"


async def owner_of(run: WorkflowExecution) -> Owner | None:
    """None for a run that was sent to a task queue from outside any project."""
    if recorded := await run.memo_value(OWNER, None):
        return Owner.model_validate(recorded)
    folder = await run.memo_value(PROJECT, None)
    return Owner(folder=folder) if folder else None


class Ownership:
    """Keeps one client to its own project's runs and default queue."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._has_project = _has_project(settings)
        self._checked: set[str] = set()
        self.owner = Owner.of(settings)
        self.moved = False
        """The user has named the folder, so it takes over the runs of one that is gone."""

    async def check_id(
        self, run: WorkflowExecution, task_queue: str | None, conversation: str | None = None
    ) -> None:
        """Raises if this client's choice of an id, or of a conversation, met another's run."""
        what = ("conversation", conversation) if conversation else ("run", run.id)
        self.check(await owner_of(run), run.task_queue, task_queue, *what)

    def check(
        self, owner: Owner | None, queue: str, task_queue: str | None, kind: str, name: str
    ) -> None:
        if queue == task_queue and not self._has_project:
            return
        other: object = None
        if owner := owner or next(self._workers(queue), None):
            other = None if owner.includes(self.owner, self.moved) else owner
        elif task_queue not in (None, queue) and not is_private(queue):
            other = f'the task queue "{queue}"'
        if other:
            raise UsageError(
                f'{kind} "{name}" belongs to {other}. '
                f"Choose another {'id' if kind == 'run' else 'name'}, "
                "or use it from there. Folders that are one project need the same `name` in "
                f"stretto.toml.{owner.if_moved if owner else ''}"
            )

    async def check_resume(self, run: WorkflowExecution) -> None:
        """A client without a project may resume any run, since it asks for that very one."""
        if self._has_project and await owner_of(run):
            await self.check_id(run, None)

    async def of_new_run(self, id: str, task_queue: str | None, again: bool) -> Owner | None:
        """Whom to record. Raises if the run would go to another project's workers."""
        owner = self.owner if self._has_project or task_queue is None else None
        if again and not self._has_project:
            with suppress(RunNotFound):
                earlier = await LiveHistories(self._connection.temporal).describe(id)
                owner = await owner_of(earlier) or owner
        if owner and task_queue == owner.queue:
            await self._check_queue(owner)
        return owner

    @asynccontextmanager
    async def serving(self, task_queue: str | None) -> AsyncIterator[str]:
        """Makes it known that this project serves that queue, or else its default one."""
        queue, home = task_queue or self.owner.queue, private_home(self._connection.home)
        with reported(home):
            (home / "queues").mkdir(exist_ok=True)
            notice = tempfile.NamedTemporaryFile(  # noqa: SIM115
                "w", dir=home / "queues", prefix=self._notices(queue)
            )
        with notice:
            fcntl.flock(notice, fcntl.LOCK_EX)  # which ends with the process, however that ends
            print(self.owner.model_dump_json(), file=notice, flush=True)
            if task_queue is None:
                await self._check_queue(self.owner)
            yield queue

    async def _check_queue(self, owner: Owner) -> None:
        queue = owner.queue
        others = [(each, "a worker") for each in self._workers(queue)]
        if queue not in self._checked:
            others += [(each, "open runs") async for each in self._waiting(queue)]
        for other, has in others:
            if not (other.includes(owner, self.moved) or owner.includes(other)):
                raise UsageError(
                    f'{other} has {has} on the queue "{queue}", which is also the default of '
                    f"{owner}. Give one of them another `name` in its stretto.toml, or both the "
                    f"same if they are one project.{other.if_moved}"
                )
        self._checked.add(queue)

    def _notices(self, queue: str) -> str:
        temporal = self._connection.temporal
        host = temporal.service_client.config.target_host.replace("localhost", "127.0.0.1")
        return f"worker-{digest(host, temporal.namespace, queue)[:16]}-"

    def _workers(self, queue: str) -> Iterator[Owner]:
        for path in (self._connection.home / "queues").glob(f"{self._notices(queue)}*"):
            with suppress(OSError, ValueError), path.open() as notice:
                owner = Owner.model_validate_json(notice.read())  # it is written once it is locked
                try:
                    fcntl.flock(notice, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield owner
                else:
                    path.unlink()

    async def _waiting(self, queue: str) -> AsyncIterator[Owner]:
        temporal = self._connection.temporal
        roots = "ExecutionStatus = 'Running' AND ParentWorkflowId IS NULL"
        query = f"{roots} AND {narrowed_to('TaskQueue', queue)}"
        with suppress(RPCError):  # not every account may list
            async for run in temporal.list_workflows(query, limit=_RUNS_LOOKED_AT):
                owner = await owner_of(run) if run.task_queue == queue else None
                if owner and owner != self.owner and await self._is_open(run):
                    yield owner

    async def _is_open(self, listed: WorkflowExecution) -> bool:
        """The list lags."""
        handle = self._connection.temporal.get_workflow_handle(listed.id, run_id=listed.run_id)
        return (await handle.describe()).status == WorkflowExecutionStatus.RUNNING


def _has_project(settings: Settings) -> bool:
    return bool(settings.model_fields_set & {"folder", "name"})
