"""Answers an agent that asks whether it may use one of its tools."""

from stretto.core.data.plain import Json

READING = ("read", "search", "think")
"""The kinds of tool that the policy `read` allows."""

CANCELLED = {"outcome": {"outcome": "cancelled"}}


def acceptable(policy: str, *, allowed: bool) -> tuple[str, ...]:
    """The kinds of option that say so, best first. Their ids differ from agent to agent."""
    if not allowed:
        return "reject_once", "reject_always"
    # "Always" would cover later uses that a narrower policy has not seen.
    return ("allow_once", "allow_always") if policy == "allow" else ("allow_once",)


def pick(options: list[dict[str, Json]], kinds: tuple[str, ...]) -> dict[str, Json]:
    for kind in kinds:
        for option in options:
            if option.get("kind") == kind:
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return CANCELLED
