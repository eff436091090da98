"""One conversation with a running agent: its prompts, and all that it sends back."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from time import monotonic

from acp import RequestError

from stretto.activities.acp import permissions
from stretto.activities.acp.failures import AUTH_REQUIRED
from stretto.activities.acp.meter import Meter
from stretto.activities.acp.options import configure, for_claude_code
from stretto.activities.acp.process import AgentProcess
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.model_text import parse_json, whole_characters
from stretto.core.data.errors import ErrorKind, StepError, TransientError
from stretto.core.data.plain import Json, as_text
from stretto.core.data.results import ToolCall
from stretto.core.wire.turns import CLAUDE_CODE

CANCEL_GRACE = 0.2
"""How long a cancelled agent has to end its turn, before it is stopped."""
_RESULT_CHARS = 500
_STOPS: dict[str, tuple[ErrorKind, str]] = {
    "max_tokens": ("truncated", "was cut off by its token limit. Ask for less at a time."),
    "max_turn_requests": ("max_turns", "reached its own limit of turns. Give it a smaller job."),
    "refusal": ("refused", "refused to answer. Reword the prompt, or use another model."),
}


class Session:
    def __init__(self, process: AgentProcess, call: Call) -> None:
        self._process, self._call, self.choice = process, call, process.choice
        self.meter = Meter(process.choice, call.services.settings)
        self._id: dict[str, str] = {}
        self._tools: dict[str, dict[str, Json]] = {}
        self._messages: list[list[str]] = [[]]
        """The chunks of the current turn's messages. Using a tool starts a new one."""
        self._message_id: Json = None
        self._failure: list[str] | None = None
        """What codex says once its turn has failed. It then ends the turn like any other."""
        self._spoken = False
        self._denied: str | None = None
        """The tool that it was refused, until it says more."""
        self._requests = 0
        self._asking: set[asyncio.Task[bool]] = set()

    async def open(self, folder: Path, options: dict[str, Json]) -> None:
        process, options = self._process, dict(options)
        new: dict[str, Json] = {"cwd": str(folder), "mcpServers": []}
        if limits := options.pop(CLAUDE_CODE, None):
            new["_meta"] = {"claudeCode": {"options": for_claude_code(limits, self.choice)}}
        try:
            opened = await process.set_up("session/new", new)
        except RequestError as error:
            if error.code != AUTH_REQUIRED or not await process.log_in():
                raise
            opened = await process.set_up("session/new", new)
        if not isinstance(opened.get("sessionId"), str):
            raise StepError(
                f"{self.choice.name} opened a session without an id. Check that its command "
                f"speaks ACP.{process.last_words()}",
                "config",
            )
        process.sessions += 1
        self._id = {"sessionId": opened["sessionId"]}
        await configure(process, opened, options)
        if process.offers("sessionCapabilities", "title"):  # or it pays a model to think of one
            with suppress(RequestError):
                await process.set_up(
                    "session/set_title", self._id | {"title": self._call.note.path}
                )

    async def close(self) -> None:
        """Frees what the agent holds for it. The answer is in, so a failure here loses nothing."""
        self._process.listeners.clear()
        if self._process.offers("sessionCapabilities", "close"):
            try:
                await asyncio.wait_for(self._process.request("session/close", self._id), 2)
            except RequestError, StepError, TimeoutError:
                self._process.lost = True

    async def prompt(self, text: str, images: list[Json] | None = None) -> list[str]:
        """The messages of the agent's turn. Those before the last came between its tools."""
        self._messages, self._denied, self._failure = [[]], None, None
        self._process.listeners[self._id["sessionId"]] = self._hear
        self._process.heard = monotonic()
        self.meter.sent(text)
        content = [{"type": "text", "text": text}, *(images or [])]
        turn = asyncio.create_task(self._turn({**self._id, "prompt": content}))
        try:
            await self._watch(turn)
        finally:
            for asking in self._asking:
                asking.cancel()
            if not turn.done():
                await self._cancel(turn)
        stop = turn.result()
        await self._settle()
        said = [whole_characters(t) for chunks in self._messages if (t := "".join(chunks)).strip()]
        self._check(stop, silent=not said and len(self._messages) == 1)
        return said

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [self._tool_call(tool) for tool in self._tools.values()]

    async def _turn(self, params: dict[str, Json]) -> str:
        answer = await self._process.request("session/prompt", params)
        release = str((self._process.about.get("agentInfo") or {}).get("version"))
        counts_last = release.startswith(self.choice.maker.counts_last_request)
        self.meter.ended(answer, partial=counts_last and len(self._messages) > 1)
        return str(answer.get("stopReason"))

    async def _watch(self, turn: asyncio.Task[str]) -> None:
        limit = self.choice.settings.stall_timeout
        while not turn.done():
            left = limit if self._asking else self._process.heard + limit - monotonic()
            if left <= 0:
                raise TransientError(
                    f"{self.choice.name} sent nothing for {limit:g} s. If its tools take longer, "
                    f"raise `stall_timeout` under {self.choice.section}."
                    f"{self._process.last_words()}",
                    "stall",
                )
            await asyncio.wait([turn], timeout=left)

    async def _cancel(self, turn: asyncio.Task[str]) -> None:
        with suppress(TimeoutError, RequestError, StepError):
            try:
                async with asyncio.timeout(CANCEL_GRACE):
                    await self._process.notify("session/cancel", self._id)
                    await turn
            finally:
                turn.cancel()

    async def _settle(self) -> None:
        """Waits for text that trails the end of the turn: longer if there is none yet."""
        process, quiet = self._process, self.choice.maker.settle
        process.heard = monotonic()
        latest = process.heard + 50 * quiet
        while not process.lost:
            ends = min(latest, process.heard + (quiet if self._messages[-1] else 5 * quiet))
            if (left := ends - monotonic()) <= 0:
                return
            await asyncio.sleep(min(left, quiet))

    def _check(self, stop: str, *, silent: bool) -> None:
        choice = self.choice
        if self._failure is not None:
            raise RequestError(-32603, "".join(self._failure) or "its turn failed")
        if stop in _STOPS:
            kind, what = _STOPS[stop]
            raise StepError(f"{choice.name} {what}", kind)
        if self._denied:
            raise StepError(
                f'{choice.name} gave up when it was not allowed "{self._denied}". Its `permission` '
                f'under {choice.section} is "{choice.settings.permission}".',
                "denied",
            )
        if stop == "cancelled" or silent:
            what = "gave no answer" if stop != "cancelled" else "cancelled its own turn"
            raise TransientError(f"{choice.name} {what}.{self._process.last_words()}")
        if stop != "end_turn":
            raise StepError(
                f'{choice.name} stopped for the unknown reason "{stop[:80]}", so its answer may '
                f"not be whole. Update it and Stretto.{self._process.last_words()}"
            )

    async def _hear(self, method: str, params: dict[str, Json]) -> Json:
        if method == "session/request_permission":
            return await self._permit(params)
        match update := params.get("update", {}):
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                self._say(text, update.get("messageId"))
            case {
                "_meta": {"codex": {"threadStatus": {"type": "systemError" | "active" as state}}}
            }:
                self._failure = None if state == "active" else self._failure or []
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                self.meter.received(text)
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": _}:
                self._track(update)
            case {"sessionUpdate": "usage_update"}:
                self.meter.update(update)
        return None

    def _say(self, text: str, message_id: Json) -> None:
        if not text or text.startswith(self.choice.maker.notices):
            return
        if self._failure is not None:
            self._failure.append(text)
            return
        if self._messages[-1] and message_id and self._message_id not in (None, message_id):
            self._messages.append([])
        self._message_id = message_id
        if self._spoken and not self._messages[-1]:
            self._call.stream.text("\n\n")
        self._spoken, self._denied = True, None
        self._messages[-1].append(text)
        self.meter.received(text)
        self._call.stream.text(text)

    def _track(self, update: dict[str, Json]) -> dict[str, Json]:
        """An update has only the fields that changed."""
        update = {name: _storable(value) for name, value in update.items()}
        tool = self._tools.setdefault(str(update.get("toolCallId")), {})
        is_new, was = not tool, tool.get("status")
        tool.setdefault("name", update.get("name") or update.get("title") or update.get("kind"))
        tool.update({name: value for name, value in update.items() if value is not None})
        if is_new:
            self._messages.append([])
        if is_new or was != tool.get("status") in ("completed", "failed"):
            self._call.stream.tool(self._tool_call(tool))
        return tool

    def _tool_call(self, tool: dict[str, Json]) -> ToolCall:
        blocks = [item.get("content") or {} for item in tool.get("content") or []]
        result = "\n".join(b["text"] for b in blocks if "text" in b) or tool.get("rawOutput", "")
        return ToolCall(
            id=str(tool.get("toolCallId")),
            name=tool["name"] or "tool",
            arguments=tool.get("rawInput"),
            result=self._call.services.secrets.scrub(as_text(result))[:_RESULT_CHARS],
            is_error=tool.get("status") == "failed",
        )

    async def _permit(self, params: dict[str, Json]) -> Json:
        tool = self._track(params.get("toolCall") or {})
        title = str(tool.get("title") or tool["name"] or "a tool")
        policy = self.choice.settings.permission
        if policy == "ask":
            allowed = await self._ask(title, tool.get("rawInput"))
        else:
            allowed = policy == "allow" or (
                policy == "read" and tool.get("kind") in permissions.READING
            )
        answer = permissions.pick(params.get("options") or [], policy, allowed=allowed)
        if allowed and answer is not permissions.CANCELLED:
            self._denied = None
        else:
            self._denied = title[:200]
            self._track({"toolCallId": tool.get("toolCallId"), "status": "failed"})
        return answer

    async def _ask(self, title: str, arguments: Json) -> bool:
        self._requests += 1
        asking = asyncio.create_task(self._call.ask(self._requests, title, arguments))
        self._asking.add(asking)
        try:
            await asyncio.wait([asking])
        finally:
            asking.cancel()
            self._asking.discard(asking)
            self._process.heard = monotonic()
        return not asking.cancelled() and asking.result()


def _storable(value: Json) -> Json:
    """Agents cut a tool's output in the middle of a character. That must not cost the answer."""
    try:
        return parse_json(json.dumps(value))
    except ValueError:
        return None
