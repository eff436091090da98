"""A support chat that streams, asks the customer, waits for an approval, and survives a restart.

    uvicorn app:app
    curl localhost:8000/chats/a --json '{"text": "I want a refund"}'    # gives the run: a/1
    curl -N localhost:8000/events/a/1                                   # it asks which order
    curl localhost:8000/chats/a --json '{"text": "A-2"}'                # which answers that
    # Kill uvicorn here, and start it again.
    curl localhost:8000/chats/a                                         # shows what waits
    curl localhost:8000/approvals/a/1 --json '{"id": "ID", "approved": true}'

ID is that of the request that waits. There is no login: add yours before you expose it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from stretto import Agent, Client, Context, RunNotFound, UsageError, ask, connect, step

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
    instructions="Help with orders. Ask which one is meant, and look it up before you refund it.",
    tools=[look_up, refund, ask()],
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with connect(steps=[support]) as client:
        yield {"stretto": client}


app = FastAPI(lifespan=lifespan)


@app.get("/chats/{chat}")
async def show(request: Request, chat: str) -> dict:
    """After a restart, `resume` carries the open turns on from where they stood."""
    conversation = request.state.stretto.conversation(chat)
    turns = await conversation.resume()
    messages = await conversation.messages()
    return {
        "messages": [[m.role, m.text] for m in messages if m.text and m.role != "tool"],
        "waiting": {turn.id: await turn.approvals() for turn in turns},
    }


@app.post("/chats/{chat}")
async def say(request: Request, chat: str, text: Annotated[str, Body(embed=True)]) -> dict:
    """Text answers an open question. Any other is stored, and runs when its turn comes."""
    client = request.state.stretto
    for turn in await client.conversation(chat).resume():
        for waiting in await turn.approvals():
            if waiting.kind == "question":
                await turn.answer(waiting, text)
                return {"run": turn.id}
    return {"run": (await client.start(support, text, conversation=chat, budget=0.10)).id}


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
