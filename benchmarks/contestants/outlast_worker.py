"""Outlast with its defaults, but for a window that holds the whole conversation, as the peers send it."""

import asyncio
from contextlib import AsyncExitStack

from benchmarks import profile
from benchmarks.contestants import compete, read_page, sqlite_bytes, task
from outlast import Agent, Client, Worker, tool
from outlast.home import home


@tool(effect="write")
async def page(number: int) -> str:
    """Return a page of source code."""
    return read_page(number)


def agent(name: str, **fields) -> Agent:
    usual = {"tools": [page], "model": {"name": "openai:bench", "window": 10**7}, "limits": {"max_steps": 10**6}}
    return Agent(name=name, **usual | fields)


AGENTS = {
    "racing": agent("racing"),
    "compacting": agent("compacting", model="openai:bench"),
    "crowded": agent("crowded"),
    "asking": agent("asking", approvals={"page": "ask"}),
    "sleeping": agent("sleeping", tools=[page, "sleep"]),
}


async def main() -> None:
    async with AsyncExitStack() as workers, await Client.connect() as client:

        async def serve(name: str) -> None:
            await workers.enter_async_context(Worker(AGENTS[name]))

        async def run(id: str, rounds: int) -> str:
            return await (await client.send("racing", task(rounds), run=id)).result()

        await serve("racing")
        await compete(run, lambda: sqlite_bytes(home() / "store.db"), serve=serve, **profile.REQUESTS)


if __name__ == "__main__":
    asyncio.run(main())
