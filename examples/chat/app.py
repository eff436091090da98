"""A support chat that streams its events, and waits for a person before it refunds an order.

    uvicorn app:app
    curl localhost:8000/chats/a --json '{"text": "Refund order A-2"}'    # gives the run: a/1
    curl -N localhost:8000/events/a/1
    curl localhost:8000/approvals/a/1 --json '{"id": "ID", "approved": true}'

ID is that of the `approval_requested` event. There is no login: add yours before you expose it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from stretto import Agent, Client, Context, RunNotFound, UsageError, connect, step

ORDERS = {"A-1": "a kettle, delivered", "A-2": "a lamp, lost in transit"}


def look_up(order: str) -> str:
    """What was ordered, and where it is."""
    return ORDERS.get(order, "no such order")


@step(approval=True)
def refund(order: str, ctx: Context) -> str:
    """Give the customer their money back."""
    # Pass this key to your payment API, and no retry can refund twice.
    return f"refunded {order}, reference {ctx.idempotency_key[:8]}"


support = Agent(
    "support",
    model="openai:gpt-6.1-terra",
    instructions="Help with orders. Look one up before you refund it.",
    tools=[look_up, refund],
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with connect() as client:
        yield {"stretto": client}


app = FastAPI(lifespan=lifespan)


@app.post("/chats/{chat}")
async def say(request: Request, chat: str, text: Annotated[str, Body(embed=True)]) -> dict:
    handle = await request.state.stretto.start(support, text, conversation=chat, budget=0.10)
    return {"run": handle.id}


@app.get("/events/{run:path}")
async def events(
    request: Request, run: str, last_event_id: Annotated[str | None, Header()] = None
) -> StreamingResponse:
    """A browser's EventSource sends Last-Event-ID when it reconnects, and so misses nothing."""
    handle = request.state.stretto.handle(run)
    await handle.status()  # an unknown run is refused before the stream begins
    lines = (
        f"id: {event.cursor}\nevent: {event.type}\ndata: {event.model_dump_json()}\n\n"
        async for event in handle.events(last_event_id)
    )
    return StreamingResponse(lines, media_type="text/event-stream")


@app.post("/approvals/{run:path}", status_code=204)
async def answer(
    request: Request, run: str, id: Annotated[str, Body()], approved: Annotated[bool, Body()]
) -> None:
    handle = request.state.stretto.handle(run)
    await (handle.approve(id) if approved else handle.deny(id))


@app.exception_handler(UsageError)
async def refuse(request: Request, error: UsageError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, RunNotFound) else 400)
