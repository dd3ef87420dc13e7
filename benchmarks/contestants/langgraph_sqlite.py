"""LangGraph on SQLite. The variant `long` stores messages as deltas, and each checkpoint before the next step."""

import asyncio
import sys
from typing import Annotated, TypedDict

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer  # As the example in its docstring imports it.
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.contestants import compete, read_page, sqlite_bytes, task

IS_LONG = sys.argv[1] == "long"


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


@tool
async def page(number: int) -> str:
    """Return a page of source code."""
    return read_page(number)


model = ChatOpenAI(model="bench", use_responses_api=False).bind_tools([page])


async def reply(state):
    return {"messages": [await model.ainvoke(state["messages"])]}


async def main() -> None:
    builder = StateGraph(DeltaState if IS_LONG else MessagesState)
    builder.add_node("model", reply).add_node("tools", ToolNode([page]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    async with AsyncSqliteSaver.from_conn_string("langgraph.db") as saver:
        graph = builder.compile(checkpointer=saver)

        async def run(id: str, rounds: int) -> str:
            config = {"configurable": {"thread_id": id}, "recursion_limit": 2 * rounds + 10}
            given = {"messages": [("user", task(rounds))]}
            return (await graph.ainvoke(given, config, durability="sync" if IS_LONG else None))["messages"][-1].text

        await compete(run, lambda: sqlite_bytes("langgraph.db"))


if __name__ == "__main__":
    asyncio.run(main())
