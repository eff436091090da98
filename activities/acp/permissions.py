"""Answers an agent that asks whether it may use one of its tools."""

from stretto.core.data.plain import Json

READING = ("read", "search", "think")
"""The kinds of tool that the policy `read` allows."""

CANCELLED = {"outcome": {"outcome": "cancelled"}}


def pick(options: list[dict[str, Json]], policy: str, *, allowed: bool) -> dict[str, Json]:
    """The best option that says so, by its kind. Their ids differ from agent to agent."""
    # "Always" would cover later uses that a narrower policy has not seen.
    allowing = ["allow_once", "allow_always"] if policy == "allow" else ["allow_once"]
    for kind in allowing if allowed else ["reject_once", "reject_always"]:
        for option in options:
            if option.get("kind") == kind:
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return CANCELLED
