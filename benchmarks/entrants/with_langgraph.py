"""LangGraph in one process, with SQLite checkpoints written before each next step."""

import asyncio
import operator
from typing import Annotated, Any, TypedDict

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send
from protocol import REVIEWERS, Job, page, rows, take_orders

MODELS = {name: ChatOpenAI(model=name) for name in ("quick", "slow", "tools")}


class State(TypedDict):
    text: str
    parts: Annotated[list[str], operator.add]
    output: str


@tool
async def read_page(number: int) -> str:
    """Read a page."""
    return page(number)


def node(
    name: str, model: str, prompt: Any = lambda state: state["text"], part: bool = False
) -> Any:
    async def ask(state: State) -> dict[str, Any]:
        answer = await MODELS[model].ainvoke([("system", name), ("user", prompt(state))])
        return {"parts": [answer.content]} if part else {"output": answer.content}

    return ask


def call() -> StateGraph:
    return StateGraph(State).add_node("ask", node("assistant", "quick")).add_edge(START, "ask")


def review(model: str) -> StateGraph:
    graph = StateGraph(State)
    for name in REVIEWERS:
        graph.add_node(name, node(name, model, part=True)).add_edge(START, name)
    graph.add_node("join", node("synthesiser", model, lambda state: "\n".join(state["parts"])))
    graph.add_node("edit", node("editor", model, "{text}\n{output}".format_map))
    return graph.add_edge(list(REVIEWERS), "join").add_edge("join", "edit")


def tools() -> StateGraph:
    model = MODELS["tools"].bind_tools([read_page])

    async def ask(state: MessagesState) -> dict[str, Any]:
        return {"messages": [await model.ainvoke([("system", "reader"), *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode([read_page]))
    graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition)
    return graph.add_edge("tools", "ask")


def fan_out() -> StateGraph:
    graph = StateGraph(State).add_node("ask", node("assistant", "slow", part=True))
    return graph.add_conditional_edges(
        START, lambda state: [Send("ask", {"text": row}) for row in rows(state["text"])]
    )


async def main() -> None:
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:

        def job(graph: StateGraph, field: str = "output") -> Job:
            compiled = graph.compile(checkpointer=saver)

            async def run(text: str) -> Any:
                config = {"configurable": {"thread_id": text}, "recursion_limit": 100}
                given = {"messages": [("user", text)]} if field == "messages" else {"text": text}
                found = (await compiled.ainvoke(given, config, durability="sync"))[field]
                return found[-1].content if field == "messages" else found

            return run

        await take_orders(
            {
                "call": job(call()),
                "review": job(review("quick")),
                "slow_review": job(review("slow")),
                "tools": job(tools(), "messages"),
                "fan_out": job(fan_out(), "parts"),
            }
        )


if __name__ == "__main__":
    asyncio.run(main())
