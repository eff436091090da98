"""An agent file that was written for Claude Code, put in Stretto's own fields."""

import re
from fnmatch import fnmatchcase
from typing import Any

from stretto.core.wire.turns import CLAUDE_CODE
from stretto.project.fields import Fields
from stretto.project.namespace import Namespace
from stretto.project.yaml_tree import Text

_MODELS = {
    "haiku": "claude-haiku-5-5",
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-6",
    "fable": "claude-fable-5-2",
}
_COSMETIC = (
    *("color", "emoji", "icon", "displayName", "category", "tags", "version", "author", "license"),
    *("background", "initialPrompt", "omitClaudeMd", "autoCompactWindow", "experimental"),
)
_UNMAPPED = {
    "hooks": "Stretto runs no hooks, and these may guard its tools. Give those `approval: true`",
    "isolation": 'only the worker isolates. Set isolate = "worktree" under [acp.claude]',
    "memory": "an agent keeps nothing between runs. Use a conversation",
}
_OWN_TOOL = re.compile(
    r"(Read|Write|(Multi)?Edit|Bash\w*|Glob|Grep|LS|LSP|Web(Fetch|Search)|Todo(Read|Write)|Agent"
    r"|Task\w*|Notebook\w+|Skill|AskUserQuestion|SendMessage|\w+PlanMode|Kill(Bash|Shell))(\(.*)?"
)
_DELEGATES = re.compile(r"(?:Agent|Task)\((.*)\)")


FIELDS = ("maxTurns", "disallowedTools", "permissionMode", "mcpServers", "effort")


def translate(fields: Fields, names: Namespace) -> dict[str, Any]:
    """Rewrites `fields`, unless all are Stretto's own. Returns what to add to `options`."""
    foreign = bool(fields.split(_COSMETIC).table)
    if fields.get("mode") == "subagent":
        del fields.table["mode"]
    for name, remedy in _UNMAPPED.items():
        if (value := fields.split([name]).get(name)) is not None:
            raise fields.place.at(value).error(f"`{name}`: {remedy}, and remove this field.")
    model, written = _model(fields), fields.text("model")
    fields.table["model"] = model
    theirs = fields.split(FIELDS)
    coding = bool(re.match(r"acp:claude(/|$)", model or ""))
    limits: dict[str, Any] = {}
    if (turns := theirs.get("maxTurns")) is not None:
        if not str(turns).isdecimal() or fields.get("max_turns"):
            raise fields.place.at(turns).error("give `maxTurns` or `max_turns` one whole number.")
        fields.table["max_turns"], limits["maxTurns"] = turns, int(turns)
    if denied := _tools(theirs, "disallowedTools"):
        limits["disallowedTools"] = [str(name) for name in denied]
    if (foreign or theirs.table or model != written or coding) and fields.get("tools") == []:
        limits["tools"] = []
    tools = _tools(fields, "tools") or ([] if "tools" in limits else _servers(theirs))
    tools = [name for tool in tools for name in _allowed(tool, denied, fields)]
    own = [tool for tool in tools if isinstance(tool, str) and ":" not in tool.partition("(")[0]]
    if any(map(_OWN_TOOL.fullmatch, own := [tool for tool in own if tool not in names])):
        if not coding or any("(" in tool for tool in own):
            raise fields.place.at(own[0]).error(_about_own_tools(own, written, coding))
        limits["tools"], tools = [str(t) for t in own], [t for t in tools if t not in own]
    elif denied and not tools and _tools(fields, "tools"):
        limits["tools"] = []
    if (mode := theirs.text("permissionMode")) not in (None, "bypassPermissions"):
        limits["permissionMode"] = mode
        tools = [_gated(tool, mode, fields) for tool in tools]
    fields.table["tools"] = tools
    options: dict[str, Any] = {CLAUDE_CODE: limits} if limits else {}
    if effort := theirs.text("effort"):
        if not coding and not (model or "").startswith("anthropic:"):
            raise fields.place.at(theirs.get("effort")).error(
                "`effort` needs a Claude `model`. Name one, or use `options` for another."
            )
        options |= {"effort": effort} if coding else {"output_config": {"effort": effort}}
    return options


def _model(fields: Fields) -> str | None:
    written = fields.text("model")
    name = (written or "inherit").lower().removesuffix("[1m]")
    if name in _MODELS or (name.startswith("claude-") and ":" not in name):
        return f"anthropic:{_MODELS.get(name, name)}"
    return None if name == "inherit" else fields.get("model")


def _tools(fields: Fields, name: str) -> list[Any]:
    """`*` is Claude Code's default, so it says as little as no list does."""
    return [tool for tool in fields.listed(name) if tool not in ("*", "All tools")]


def _servers(theirs: Fields) -> list[Any]:
    servers = theirs.get("mcpServers")
    if isinstance(servers, dict) or not all(type(s) is Text for s in theirs.listed("mcpServers")):
        raise theirs.place.at(servers).error(
            "`mcpServers` can only name servers. Move their definitions to .mcp.json."
        )
    return [server.part(f"mcp:{server}") for server in theirs.listed("mcpServers")]


def _ours(tool: Any) -> list[Any]:
    """Stretto's names for one entry of a list of tools."""
    if isinstance(tool, Text) and tool.startswith("mcp__"):
        server, _, name = tool.removeprefix("mcp__").partition("__")
        return [tool.part(f"mcp:{server}" if name in ("", "*") else f"mcp:{server}/{name}")]
    if isinstance(tool, Text) and (delegates := _DELEGATES.fullmatch(tool)):
        return [tool.part(name.strip()) for name in delegates[1].split(",") if name.strip()]
    return [tool]


def _allowed(tool: Any, denied: list[Any], fields: Fields) -> list[Any]:
    if _DELEGATES.fullmatch(str(tool)) and ("Agent" in denied or "Task" in denied):
        return []
    kept = []
    for one in _ours(tool):
        name = _step(one)
        bans = [str(ban).partition("(")[0] for entry in denied for ban in _ours(entry)]
        if any(fnmatchcase(name, ban) or fnmatchcase(name, f"{ban}/*") for ban in bans):
            continue
        if partly := [ban for ban in bans if "/" in ban and fnmatchcase(name, ban.split("/")[0])]:
            raise fields.place.at(one).error(
                f"`disallowedTools` can't take {partly[0]} out of {name}. "
                f"List the tools that it may use in `tools`, as {name}/<tool>."
            )
        kept.append(one)
    return kept


def _gated(tool: Any, mode: str, fields: Fields) -> Any:
    """In these modes Claude Code asks before it uses an MCP tool. In the others it may refuse."""
    if mode not in ("default", "manual", "acceptEdits", "auto"):
        raise fields.place.at(tool).error(
            f"`permissionMode: {mode}` can't be applied to {_step(tool)}. List only the tools "
            "that it may use, or give them `approval: true`, and remove `permissionMode`."
        )
    if not _step(tool).startswith("mcp:"):
        return tool
    return {"approval": True} | (tool if isinstance(tool, dict) else {"step": tool})


def _step(tool: Any) -> str:
    if isinstance(tool, dict):
        return str(tool.get("step") or f"mcp:{tool.get('mcp')}")
    return str(tool)


def _about_own_tools(own: list[str], model: str | None, coding: bool) -> str:
    if coding:
        pattern = next(tool for tool in own if "(" in tool)
        return f"`tools` can't narrow a tool, as {pattern} does. Name it whole, or remove it."
    alias = f"/{model}" if model in _MODELS else ""
    return (
        f"`tools` names {', '.join(own)}, which a model has only inside Claude Code. To run this "
        f"agent there, write `model: acp:claude{alias}`. Or replace them with steps or MCP tools."
    )
