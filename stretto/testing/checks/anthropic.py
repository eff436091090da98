"""What Anthropic's Messages API refuses."""

import re
from collections.abc import Iterator

from stretto.core.data.plain import Json, digest
from stretto.testing.billing import blocks_of
from stretto.testing.checks.refusals import parts_of, require, schema_fault

_FIELDS = """cache_control container diagnostics inference_geo max_tokens messages metadata model
    output_config service_tier speed stop_sequences stream system thinking tool_choice tools"""
FIELDS = _FIELDS.split()

_NEWER = re.compile(r"claude-((fable|mythos|opus|sonnet|haiku)-5|opus-4-[78])")
"""These take no sampling settings, and no budget for thinking."""
_BINDS = re.compile(r"claude-(fable-5-[12]|mythos-5-2|(opus|sonnet)-5-[56]|haiku-5-5)")
_SIGNED = "scripted."
_NOT_IN_OUTPUTS = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "oneOf"}


def check(body: Json, betas: str, foreign_signatures: bool) -> None:
    """A beta may add fields. `foreign_signatures` accepts those that this server didn't make."""
    newer, thinking = _NEWER.match(body["model"]), body.get("thinking") or {}
    sampling = [] if newer else ["temperature", "top_p", "top_k"]
    own = body["model"].startswith("claude-")  # a compatible server may have other fields
    for name in body if own else ():
        fault = f"`{name}` is deprecated for this model."
        require(name in sampling or name not in ("temperature", "top_p", "top_k"), fault)
        require(betas or name in FIELDS + sampling, f"{name}: Extra inputs are not permitted")
    require(not own or body.get("max_tokens") is not None, "max_tokens: Field required")
    require(0 <= body.get("temperature", 1) <= 1, "temperature: range: 0..1")
    require(
        body.get("temperature", 1) == 1 or thinking.get("type") in (None, "disabled"),
        "`temperature` may only be set to 1 when thinking is enabled.",
    )
    if budget := thinking.get("budget_tokens"):
        require(not newer, '"thinking.type.enabled" is not supported for this model.')
        fault = "`max_tokens` must be greater than `thinking.budget_tokens`."
        require(budget < body["max_tokens"], fault)
    _check_tools(body.get("tools") or [])
    for part in parts_of(((body.get("output_config") or {}).get("format") or {}).get("schema")):
        closed = "object" not in part.get("type", "") or part.get("additionalProperties") is False
        fault = f"output_config.format.schema: this schema is not supported: {part}"
        require(closed and not part.keys() & _NOT_IN_OUTPUTS, fault)
    _check_turns(body["messages"])
    ttls = [block.ttl for block in blocks_of(body, "anthropic") if block.ttl]
    fault = f"A maximum of 4 blocks with cache_control may be provided. Found {len(ttls)}."
    require(len(ttls) <= 4, fault)
    require(set(ttls) <= {"1h", "5m"}, "cache_control.ttl: Input should be '5m' or '1h'")
    fault = "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block."
    require(ttls == sorted(ttls), fault)
    drops = (thinking.get("block_binding") or {}).get("prefix_mismatch_behavior") == "drop_block"
    fault = "thinking.block_binding: Extra inputs are not permitted"
    require(not drops or "thinking-binding-controls" in betas, fault)
    for place, block, prefix in _thoughts(body):
        fault = f"{place}: Invalid `signature` in `thinking` block"
        if block["signature"].startswith(_SIGNED) or not foreign_signatures:
            require(block["signature"].startswith(_signed(block["thinking"], "")), fault)
            require(
                drops or not _BINDS.match(body["model"]) or block["signature"].endswith(prefix),
                f"{fault}. The block is bound to a different conversation. Remove the block, or "
                'set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".',
            )


def signature(thought: str, body: Json) -> str:
    """It holds all that is needed to check it, so it outlives the server that made it."""
    answer = {"role": "assistant", "content": [{"type": "thinking"}]}
    *_, (_, _, prefix) = _thoughts(body | {"messages": [*body["messages"], answer]})
    return _signed(thought, prefix)


def _signed(thought: str, prefix: str) -> str:
    return f"{_SIGNED}{digest(thought)}.{prefix}"


def _thoughts(body: Json) -> Iterator[tuple[str, Json, str]]:
    """Each thinking block, with its place and a digest of all before it but other thinking."""
    prefix, fresh = "", [*_blocks(body.get("system") or ""), *(body.get("tools") or ())]
    for number, message in enumerate(body["messages"]):
        for index, block in enumerate(_blocks(message["content"])):
            if block["type"] != "thinking":
                fresh.append(block)
                continue
            for earlier in fresh:
                prefix = digest(prefix, earlier | {"cache_control": None})
            fresh = []
            yield f"messages.{number}.content.{index}", block, prefix


def _blocks(content: Json) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _check_tools(tools: list[Json]) -> None:
    names = [tool.get("name") for tool in tools]
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    for number, tool in enumerate(tools):
        if tool.get("type") not in (None, "custom"):
            continue
        place, schema = f"tools.{number}.custom", tool["input_schema"]
        fault = f"{place}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), fault)
        place += ".input_schema"
        require(not schema_fault(schema), f"{place}: It must match JSON Schema draft 2020-12.")
        require(
            not schema.keys() & {"oneOf", "allOf", "anyOf"},
            f"{place}: input_schema does not support oneOf, allOf, or anyOf at the top level",
        )
        require(schema.get("type") == "object", f"{place}.type: Input should be 'object'")
        require(
            all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in schema.get("properties", ())),
            f"{place}.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{{1,64}}$'",
        )


def _check_turns(messages: list[Json]) -> None:
    require(messages, "messages: at least one message is required")
    asked: list[str] = []
    used: set[str] = set()
    for number, message in enumerate(messages):
        place, blocks = f"messages.{number}", _blocks(message["content"])
        require(blocks, f"{place}: all messages must have non-empty content")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        fault = f"{place}: unexpected `tool_use_id` found in `tool_result` blocks: {results}."
        require(len(results) <= len(asked) and set(results) <= set(asked), fault)
        fault = f"{place}: `tool_use` ids were found without `tool_result` blocks right after"
        first = {block.get("tool_use_id") for block in blocks[: len(asked)]}
        require(first == set(asked), f"{fault}: {asked}.")
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for id in asked:
            fault = f"{place}: `tool_use` ids must be unique, and match '^[a-zA-Z0-9_-]+$'"
            require(id not in used and re.fullmatch(r"[a-zA-Z0-9_-]+", id), fault)
            used.add(id)
        for block in blocks:
            fault = f"{place}: text content blocks must contain non-whitespace text"
            require(block["type"] != "text" or block["text"].strip(), fault)
            fault = f"{place}: `tool_result` content cannot be empty if `is_error` is true"
            require(block.get("content") or not block.get("is_error"), fault)
    require(not asked, f"`tool_use` ids were found without `tool_result` blocks: {asked}.")
