"""Pydantic AI on DBOS: on SQLite, or in the variant `long` on PostgreSQL, which its docs recommend for production."""

import asyncio
import os
import sys

import psycopg
from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.contestants import compete, read_page, sqlite_bytes, task

POSTGRES = os.environ["BENCH_POSTGRES"] if sys.argv[1] == "long" else None
DBOS(config={"name": "bench", "system_database_url": POSTGRES or "sqlite:///dbos.db", "enable_otlp": False})
agent = Agent("openai-chat:bench", name="bench", capabilities=[DBOSDurability()])


@agent.tool_plain
@DBOS.step()
async def page(number: int) -> str:
    """Return a page of source code."""
    return read_page(number)


@DBOS.workflow()
async def reading(prompt: str) -> str:
    return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output


async def run(id: str, rounds: int) -> str:
    with SetWorkflowID(id):
        return await reading(task(rounds))


def stored_bytes() -> int:
    if not POSTGRES:
        return sqlite_bytes("dbos.db")
    with psycopg.connect(POSTGRES) as db:
        return db.execute("SELECT pg_database_size(current_database())").fetchone()[0]


async def main() -> None:
    DBOS.launch()
    await compete(run, stored_bytes)


if __name__ == "__main__":
    asyncio.run(main())
