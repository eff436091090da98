"""One running agent, and the JSON-RPC connection to it."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

import acp
from acp.connection import Connection

from stretto.activities.acp.catalog import Choice, command_for
from stretto.activities.runtime.processes import guarded
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import Json
from stretto.core.data.secrets import scrub_logs_of

scrub_logs_of("acp")

MAX_LINE_BYTES = 64 * 2**20
_LOG_BYTES = 16_384
_KEYS = {"openai": ("CODEX_API_KEY", "OPENAI_API_KEY"), "google": ("GEMINI_API_KEY",)}
"""What a way to log in reads, if it names only the provider of its key."""

Listener = Callable[[str, dict[str, Json]], Awaitable[Json]]


class AgentProcess:
    """Serves one session at a time. It is also the transport under its own connection."""

    def __init__(self, choice: Choice, services: Services) -> None:
        self.choice = choice
        self.services = services
        self.scratch = Path(tempfile.mkdtemp(prefix="stretto-")).resolve()
        self.folder = self.scratch / "workspace"
        """Emptied for each session but never renamed: opencode takes long over a new path."""
        self.folder.mkdir()
        self.about: dict[str, Json] = {}
        """The agent's answer to `initialize`."""
        self.listeners: dict[str, Listener] = {}
        self.sessions = 0
        self.heard = monotonic()
        self.lost = False
        """It went away, or never answered."""
        self._log = b""
        self._fault = ""
        self._child: asyncio.subprocess.Process | None = None
        self._changing = asyncio.Lock()

    async def start(self) -> None:
        """Does nothing to a process that runs already."""
        if self._child:
            return
        # Cancelled half way, asyncio would kill the guard and leave the agent.
        await asyncio.shield(self._spawn())
        # Without `notices`, agents send their warnings as part of the answer.
        able: Json = {"session": {"notices": {}}}
        hello = {"protocolVersion": acp.PROTOCOL_VERSION, "clientCapabilities": able}
        self.about = await self.set_up("initialize", hello)
        if self.about.get("protocolVersion") != acp.PROTOCOL_VERSION:
            raise StepError(
                f"{self.choice.name} speaks version {self.about.get('protocolVersion')} of the "
                f"protocol. Install a release of it that speaks version {acp.PROTOCOL_VERSION}.",
                "config",
            )

    def offers(self, group: str, capability: str) -> bool:
        listed = (self.about.get("agentCapabilities") or {}).get(group) or {}
        return listed.get(capability) not in (None, False)

    async def log_in(self) -> bool:
        """Tells the agent to use a key from its environment, if it can and has one."""
        for method in self.about.get("authMethods") or []:
            if _needs_no_person(method, self._env):
                await self.set_up("authenticate", {"methodId": method["id"]})
                return True
        return False

    async def request(self, method: str, params: dict[str, Json]) -> dict[str, Json]:
        """Raises `acp.RequestError` for an error that the agent answers with."""
        try:
            answer = await self._connection.send_request(method, params)
        except ConnectionError:
            raise await self._ended() from None
        return answer if isinstance(answer, dict) else {}

    async def set_up(self, method: str, params: dict[str, Json]) -> dict[str, Json]:
        """A request that involves no model, so that it has a short time limit."""
        limit = self.choice.settings.start_timeout
        try:
            async with asyncio.timeout(limit):
                return await self.request(method, params)
        except TimeoutError:
            self.lost = True
            raise TransientError(
                f"{self.choice.name} did not answer `{method}` within {limit:g} s. Check that its "
                f"command speaks ACP, or raise `start_timeout` under {self.choice.section}."
                f"{self.last_words()}",
                "timeout",
            ) from None

    async def notify(self, method: str, params: dict[str, Json]) -> None:
        with suppress(ConnectionError):
            await self._connection.send_notification(method, params)

    def last_words(self) -> str:
        """The end of what it wrote outside the protocol, to close an error message with."""
        log = self.services.secrets.scrub_error(self._log.decode(errors="replace")).strip()
        return f" Its output ended with:\n{log[-1000:]}" if log else ""

    async def stop(self) -> None:
        """Ends the agent and all that it started, and removes its folder."""
        async with self._changing:
            if self._child:
                with suppress(ProcessLookupError):
                    self._child.terminate()
                await self._connection.close()
                with suppress(TimeoutError):
                    # `wait` waits for the pipes too, which unread output would keep open.
                    ends = self._read_log(self._output), self._logging, self._child.wait()
                    await asyncio.wait_for(asyncio.gather(*ends), 10)
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)

    async def _spawn(self) -> None:
        settings, secrets = self.services.settings, self.services.secrets
        self._env = self.choice.environment(secrets)
        async with self._changing:
            self._child = await asyncio.create_subprocess_exec(
                *guarded(command_for(self.choice.name, settings, secrets), self.scratch),
                # A built-in agent started in the project would load the project's .env file.
                cwd=settings.folder if self.choice.settings.command else self.folder,
                env=self._env,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=MAX_LINE_BYTES,
            )
            assert self._child.stdin and self._child.stdout and self._child.stderr
            self._input, self._output = self._child.stdin, self._child.stdout
            self._logging = asyncio.create_task(self._read_log(self._child.stderr))
            self._connection = Connection(self._dispatch, self)

    async def _ended(self) -> StepError:
        assert self._child
        if self._fault:
            return StepError(self._fault, "limit")
        self.lost = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._child.wait(), 2)
        status = self._child.returncode
        how = "closed its connection" if status is None else f"exited with status {status}"
        return TransientError(
            f"{self.choice.name} {how} before it answered.{self.last_words()}", "connection"
        )

    async def _dispatch(self, method: str, params: Json, is_notification: bool) -> Json:
        if method not in ("session/update", "session/request_permission"):
            if is_notification:
                return None
            raise acp.RequestError.method_not_found(method)
        match params.get("update"):
            case {"sessionUpdate": "notice", "title": title} as notice:
                self._note(f"{title} {notice.get('description') or ''}\n".encode(errors="replace"))
        if listener := self.listeners.get(params.get("sessionId")):
            return await listener(method, params)
        return {"outcome": {"outcome": "cancelled"}}  # of a session that is over

    async def _read_log(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(_LOG_BYTES):
            self._note(chunk)

    def _note(self, output: bytes) -> None:
        self._log = (self._log + output)[-_LOG_BYTES:]

    # The library's own transport has no limit on a line, and answers log lines with errors.

    async def send(self, message: dict[str, Json]) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")
        await self._input.drain()

    async def receive(self) -> dict[str, Json] | None:
        try:
            while line := await self._output.readline():
                with suppress(ValueError, RecursionError):
                    message = json.loads(line)
                    if isinstance(message, dict) and "jsonrpc" in message:
                        self.heard = monotonic()
                        return message
                self._note(line)
        except ValueError:
            self._fault = (
                f"{self.choice.name} sent a message of over {MAX_LINE_BYTES:,} bytes. "
                "Have it deliver large results as `outputs`."
            )
        self.lost = True
        return None

    async def close(self) -> None:
        self._input.close()


def _needs_no_person(method: dict[str, Json], env: dict[str, str]) -> bool:
    match method:
        case {"type": "terminal"}:
            return False
        case {"vars": [*variables]} if variables:
            return all(env.get(one["name"]) or one.get("optional") for one in variables)
        case {"_meta": {"api-key": {"provider": str(provider)}}}:
            return any(map(env.get, _KEYS.get(provider, [f"{provider.upper()}_API_KEY"])))
    return False
