"""Coding agents that speak the Agent Client Protocol, as the models `acp:<id>[/<model>]`."""

import asyncio

from stretto.activities.acp.catalog import command_for, in_real_workspace, reports_cost
from stretto.activities.runtime.call import Call
from stretto.core.wire.turns import Message, Reply, Setup, Turn

__all__ = ["command_for", "converse", "in_real_workspace", "reports_cost"]


async def converse(
    model: str, setup: Setup, messages: list[Message], turn: Turn, call: Call
) -> Reply:
    """The agent's checked answer to the conversation, from a session of its own."""
    # The protocol's library takes a second to import, which would hold up every heartbeat.
    await asyncio.to_thread(_import_library)
    from stretto.activities.acp import conversation

    return await conversation.converse(model, setup, messages, turn, call)


def _import_library() -> None:
    import acp  # noqa: F401
