"""What became of a message that was sent to a run."""

import asyncio
from contextlib import aclosing, suppress

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, final_key
from stretto.client.history.records import Closed, Planned, Started
from stretto.core.data.errors import UsageError
from stretto.core.wire.calls import LogEntry, UserMessage

_UNTIL_TAKEN = 2


async def delivered(
    connection: Connection, id: str, run_id: str, sent: UserMessage, patience: float
) -> bool:
    """False if it is kept: for an agent that has yet to start, a worker, or a resume."""
    number, now = None, asyncio.get_running_loop().time
    source, lineage = LiveHistories(connection.temporal), run_id
    whom = f'no agent "{sent.to}"' if sent.to else "no agent"
    refusal = UsageError(f'run "{id}" has {whom} at work or still to come. Nobody got the message.')
    with suppress(TimeoutError):
        async with aclosing(source.followed(id, run_id)) as history, asyncio.timeout(None) as clock:
            async for record in history:
                match record:
                    case Started(request) | Planned(request) if request.stretto == 1:
                        raise UsageError(
                            f'an earlier release opened run "{id}", so it reads the message '
                            f"only after: stretto resume {id}"
                        )
                    case Started():
                        lineage = record.lineage
                    case UserMessage(id=sent.id):
                        clock.reschedule(now() + patience)
                    case LogEntry(type="message_received", data={"id": sent.id} as verdict):
                        if not verdict["accepted"]:
                            raise refusal
                        number = verdict["number"]
                        clock.reschedule(now() + _UNTIL_TAKEN)
                    case LogEntry(type="message_taken", data=taken) if taken["number"] == number:
                        return True
                    case Closed(result) if result.status == "completed":
                        raise refusal
    if number is None and await connection.blobs.noted(final_key(lineage, run_id)):
        raise refusal
    return False
