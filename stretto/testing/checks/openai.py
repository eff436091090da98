"""What OpenAI's chat completions and Responses refuse."""

import re

from stretto.core.data.plain import Json
from stretto.testing.billing import BREAKPOINTS
from stretto.testing.checks.refusals import parts_of, require, schema_fault

_SHARED = """model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_options
    prompt_cache_retention safety_identifier service_tier store stream stream_options temperature
    tool_choice tools top_logprobs top_p user"""
CHAT_FIELDS = f"""{_SHARED} messages audio frequency_penalty function_call functions logit_bias
    logprobs max_completion_tokens max_tokens modalities n prediction presence_penalty
    reasoning_effort response_format seed stop verbosity web_search_options""".split()
RESPONSES_FIELDS = f"""{_SHARED} input access_programs background background_options
    context_management conversation image include instructions max_output_tokens max_tool_calls
    previous_response_id prompt reasoning storage_routing text truncation""".split()

_OWN = re.compile(r"(ft:|chat)?gpt-(?!oss)|o\d(-|$)")
"""Any other model is on a compatible server, which may have fields of its own."""
_CAN_REASON = re.compile(r"gpt-(5(?!-chat)|6)|o[134](-|$)")
_REASONS_UNASKED = re.compile(r"gpt-(5(?!-chat|\.[1-4])|6)|o[134](-|$)")
_NO_TOOLS_IN_CHAT = ("gpt-5.4", "gpt-5.6", "gpt-6")
"""While they reason."""


def check_chat(body: Json) -> None:
    model, effort = body["model"], body.get("reasoning_effort")
    _check_fields(body, CHAT_FIELDS)
    require(
        not (body.get("tools") and model.startswith(_NO_TOOLS_IN_CHAT) and _reasons(model, effort)),
        f"Function tools with reasoning_effort are not supported for {model} in "
        "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort "
        "to 'none'.",
        "reasoning_effort",
    )
    require(
        "max_tokens" not in body or not _CAN_REASON.match(model),
        "Unsupported parameter: 'max_tokens' is not supported with this model. "
        "Use 'max_completion_tokens' instead.",
        "max_tokens",
        "unsupported_parameter",
    )
    _check_sampling(body, effort)
    for number, tool in enumerate(body.get("tools") or ()):
        if tool["type"] == "function":
            _check_function(tool["function"], f"tools[{number}].function")
    if wanted := (body.get("response_format") or {}).get("json_schema"):
        _check_schema(wanted["schema"], wanted.get("strict"), "response_format", "response_format")
    unanswered: list[str] = []
    messages: list[Json] = [*body["messages"], {"role": "user", "content": ""}]
    for number, message in enumerate(messages):
        place = f"messages[{number}]"
        if message["role"] == "tool":
            fault = "messages with role 'tool' must respond to a preceding message's 'tool_calls'."
            require(message.get("tool_call_id") in unanswered, fault, place)
            unanswered.remove(message["tool_call_id"])
            continue
        fault = f"These tool_call_ids did not have response messages: {', '.join(unanswered)}"
        require(not unanswered, fault, place)
        unanswered = [call["id"] for call in message.get("tool_calls") or ()]
        fault = "Invalid value for 'content': expected a string, got null."
        require(unanswered or message.get("content") is not None, fault, f"{place}.content")
        for call in message.get("tool_calls") or ():
            _check_call(call["function"]["name"], call["id"], 40, f"{place}.tool_calls")


def check_responses(body: Json) -> None:
    _check_fields(body, RESPONSES_FIELDS)
    _check_sampling(body, (body.get("reasoning") or {}).get("effort"))
    require(
        (body.get("max_output_tokens") or 16) >= 16 or not _OWN.match(body["model"]),
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.",
        "max_output_tokens",
        "integer_below_min_value",
    )
    for number, tool in enumerate(body.get("tools") or ()):
        if tool["type"] == "function":
            _check_function(tool, f"tools[{number}]")
    if "schema" in (wanted := (body.get("text") or {}).get("format") or {}):
        _check_schema(wanted["schema"], wanted.get("strict"), "response_format", "text.format")
    unanswered: list[str] = []
    for number, item in enumerate(() if isinstance(body["input"], str) else body["input"]):
        match item.get("type"):
            case "function_call":
                _check_call(item["name"], item["call_id"], 64, f"input[{number}]")
                unanswered.append(item["call_id"])
            case "function_call_output" if not body.get("previous_response_id"):
                fault = f"No tool call found for function call output {item['call_id']}."
                require(item["call_id"] in unanswered, fault, "input")
                unanswered.remove(item["call_id"])
            case "reasoning" if body.get("store") is False:
                fault = f"Item with id '{item.get('id')}' not found: `store` is set to false."
                require(item.get("encrypted_content") or item.get("content"), fault, "input")
    require(not unanswered, f"No tool output found for function call {unanswered}.", "input")


def _check_fields(body: Json, known: list[str]) -> None:
    for name in body if _OWN.match(body["model"]) else ():
        require(name in known, f"Unknown parameter: '{name}'.", name, "unknown_parameter")
    if _OWN.match(body["model"]) and not BREAKPOINTS.match(body["model"]):
        for name in ("prompt_cache_options", "prompt_cache_breakpoint"):
            require(f"'{name}': " not in str(body), f"{name} is not supported on this model.", name)


def _reasons(model: str, effort: str | None) -> bool:
    return bool((_CAN_REASON if effort else _REASONS_UNASKED).match(model)) and effort != "none"


def _check_sampling(body: Json, effort: str | None) -> None:
    fault = "Invalid 'temperature': decimal above maximum value. Expected a value <= 2."
    require((body.get("temperature") or 0) <= 2, fault, "temperature", "decimal_above_max_value")
    for name in ("temperature", "top_p"):
        require(
            body.get(name) in (None, 1) or not _reasons(body["model"], effort),
            f"Unsupported value: '{name}' does not support {body.get(name)} with this model. "
            "Only the default (1) value is supported.",
            name,
            "unsupported_value",
        )


def _check_call(name: str, id: str, longest_id: int, place: str) -> None:
    fault = f"Invalid '{place}': a function's name must match the pattern '^[a-zA-Z0-9_-]+$'."
    require(re.fullmatch(r"[a-zA-Z0-9_-]+", name), fault, place, "invalid_value")
    fault = f"Invalid '{place}': the id is too long. Expected a maximum length of {longest_id}."
    require(len(id) <= longest_id, fault, place, "string_above_max_length")


def _check_function(function: Json, place: str) -> None:
    name = function["name"]
    fault = f"Invalid '{place}.name': it does not match the pattern '^[a-zA-Z0-9_-]{{1,64}}$'."
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), fault, f"{place}.name", "invalid_value")
    if schema := function.get("parameters"):
        _check_schema(schema, function.get("strict"), f"function '{name}'", f"{place}.parameters")


def _check_schema(schema: Json, strict: bool | None, owner: str, place: str) -> None:
    def need(met: object, fault: str | None) -> None:
        code = "invalid_function_parameters" if "tools" in place else "invalid_json_schema"
        require(met, f"Invalid schema for {owner}: {fault}.", place, code)

    need(not schema_fault(schema), schema_fault(schema))
    need(
        schema.get("type") == "object"
        and not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"},
        "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the "
        "top level",
    )
    need("properties" in schema, "object schema missing properties")
    for part in parts_of(schema):
        need("items" in part or "array" not in part.get("type", ""), "array schema missing items")
        if strict and "object" in part.get("type", ""):
            need(part.get("additionalProperties") is False, "'additionalProperties' must be false")
            required = set(part.get("required", ())) == set(part.get("properties", ()))
            need(required, "'required' must include every key in properties")
