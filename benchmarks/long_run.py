"""One turn of many rounds, each a model call and a tool call that returns 2 KB of source code."""

import argparse
import asyncio
import sqlite3
import time
from contextlib import closing

from benchmarks.bench import report, scratch_world
from benchmarks.floor import floor_ms
from outlast import Agent, local, tool
from outlast.core.content import ToolCall
from outlast.models.base import ModelRequest
from outlast.models.scripted import ScriptedModel, call
from tests.support.histories import histories
from tests.support.pages import source_pages
from tests.support.world import World


async def measure(world: World, rounds: int) -> None:
    pages, called_at = source_pages(rounds), []

    @tool(effect="write")
    async def page(number: int) -> str:
        """Return a page of source code."""
        return pages[number]

    async def script(request: ModelRequest) -> ToolCall | str:
        called_at.append(time.perf_counter())
        return call("page", number=request.replies) if request.replies < rounds else "Done."

    model = ScriptedModel(script)
    model.window = 10**7  # Nothing is compacted, so the conversation holds every round.
    agent = Agent(name="bench", model=model, tools=[page], limits={"max_steps": rounds + 1})
    async with local(agent) as client:
        temporal = (await client._backend.connection()).temporal
        floor = await floor_ms(temporal, 100)
        turn = await client.send(agent, "Read it all.")
        await turn.result()
        await temporal.get_workflow_handle(turn.run.id).result()
        floor = (floor + await floor_ms(temporal, 100)) / 2
        executions = await histories(temporal, turn.run.id)
    world.check(turn.run)

    history_at_round, history_bytes = [], 0
    for event in (event for each in executions for event in each.events):
        if event.activity_task_scheduled_event_attributes.activity_type.name.endswith("model_call"):
            history_at_round.append(history_bytes)
        history_bytes += event.ByteSize()
    with closing(sqlite3.connect(world.home / "store.db")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    store_bytes, raw_bytes = (world.home / "store.db").stat().st_size, sum(len(each.encode()) for each in pages)
    fifth = rounds // 5

    def per_round(series: list[float]) -> tuple[float, float]:
        return (series[fifth] - series[0]) / fifth, (series[rounds] - series[rounds - fifth]) / fifth

    early, late = per_round(history_at_round)
    early_s, late_s = per_round(called_at)
    round_ms = (called_at[-1] - called_at[0]) * 1000 / rounds
    report(
        ("Rounds, and workflow executions", f"{rounds:,} in {len(executions)}"),
        (
            "History a round (at most 3,000 bytes)",
            f"{history_bytes / rounds:,.0f} bytes",
            history_bytes <= 3000 * rounds,
        ),
        ("  in the first and the last fifth", f"{early:,.0f} and {late:,.0f} bytes", late <= 1.1 * early),
        ("Raw text of the results", f"{raw_bytes / 1e6:.2f} MB"),
        (
            "The store's file (at most 2 times that)",
            f"{store_bytes / 1e6:.2f} MB, {store_bytes / raw_bytes:.2f} times",
            store_bytes <= 2 * raw_bytes,
        ),
        ("Time a round", f"{round_ms:.0f} ms, {round_ms / floor:.2f} times two empty activities ({floor:.0f} ms)"),
        ("  the last fifth against the first", f"{late_s / early_s:.2f} times"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    rounds = max(parser.parse_args().rounds, 5)
    with scratch_world() as world:
        asyncio.run(measure(world, rounds))
