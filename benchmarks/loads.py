"""The rows that load one Outlast worker. It has a process to itself, and this one is its client."""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from itertools import pairwise, product

from benchmarks.arena import Arena, Contestant
from benchmarks.arena import arena as new_arena
from benchmarks.contestants import sqlite_bytes, task
from outlast import Client
from outlast.store.runs import StoredRun
from tests.support.checker import check_run, read_events

THINK_S = 1.5
CROWD_ROUNDS = 2
_SENDS_AT_ONCE = 8
_MOST_UNDER_WAY = 200
_LOOKS_A_SECOND = 20
_WAKING_RUNS = 20
_SETTLE_S, _REST_S = 3, 10
_PAGE, _LOOKS_AT_PAGES = 50, 9


@asynccontextmanager
async def _warm_worker(arena: Arena) -> AsyncIterator[tuple[Contestant, Client]]:
    worker = arena.enter("outlast")
    await worker.warm_up()
    async with await Client.connect(arena.server.address, store=f"sqlite:///{arena.home / 'store.db'}") as client:
        yield worker, client


async def _send(client: Client, agent: str, message: str, numbers: range) -> list[str]:
    async def some(share: range) -> None:
        for number in share:
            await client.send(agent, message, run=f"{agent}-{number}")

    await asyncio.gather(*(some(numbers[start::_SENDS_AT_ONCE]) for start in range(_SENDS_AT_ONCE)))
    return [f"{agent}-{number}" for number in numbers]


def _stored(client: Client, run: str) -> StoredRun:
    return StoredRun.open(client._backend.store, run)


def _summary(client: Client, run: str):
    return (newest := _stored(client, run).checkpoints.newest()) and newest.header.summary


def _is_moving(client: Client, run: str) -> bool:
    return (summary := _summary(client, run)) is None or summary.state in ("starting", "running")


async def slow_model(arena: Arena, rounds: int) -> dict:
    """Every activity of the run counts, those that begin and end its turn too."""
    async with _warm_worker(arena) as (_, client):
        turn = await client.send("racing", task(rounds, THINK_S))
        await turn.result()
        check_run(_stored(client, turn.run.id))
    return {"rounds": rounds, "activities": await arena.activities(turn.run.id)}


async def long_turn(arena: Arena, rounds: int) -> dict:
    async with _warm_worker(arena) as (worker, client):
        await worker.ask("serve", name="compacting")
        before_bytes, cpu_before = sqlite_bytes(arena.home / "store.db"), arena.cpu_s(worker)
        (run,), samples = await _send(client, "compacting", task(rounds), range(1)), []
        while _is_moving(client, run):
            samples.append((time.time(), worker.memory_mb(), arena.cpu_s(worker, cpu_before)["worker"]))
            await asyncio.sleep(0.2)
        cpu_s, stored = arena.cpu_s(worker, cpu_before), _stored(client, run)
        check_run(stored)
        ends = [event for event in read_events(stored) if event.type == "step.ended"]
    at_s = [datetime.fromisoformat(end.at).timestamp() for end in ends if end.kind == "model_call"]
    tenths = [(at_s[(len(at_s) - 1) * n // 10], at_s[(len(at_s) - 1) * (n + 1) // 10]) for n in range(10)]
    at_ends = [min(samples, key=lambda each: abs(each[0] - end)) for _, end in tenths]
    history_events, history_bytes = await arena.history(run)
    return {
        "rounds": rounds,
        "rounds_done": sum(end.kind == "tool_call" and end.status == "completed" for end in ends),
        "compactions": sum(end.kind == "compaction" for end in ends),
        "ms_by_tenth": [(end - start) * 1000 / (rounds / 10) for start, end in tenths],
        "memory_mb_by_tenth": [memory_mb for _, memory_mb, _ in at_ends],
        "worker_cpu_s_by_tenth": [after - before for before, after in pairwise([0, *(cpu for _, _, cpu in at_ends)])],
        "cpu_s": cpu_s,
        "store_bytes": sqlite_bytes(arena.home / "store.db") - before_bytes,
        "history_events": history_events,
        "history_bytes": history_bytes,
    }


async def crowd(arena: Arena, count: int) -> dict:
    """Every run is sent before the worker takes on their agent, so that all are open at once."""
    async with _warm_worker(arena) as (worker, client):
        moving = runs = await _send(client, "crowded", task(CROWD_ROUNDS, THINK_S), range(count))
        before_mb, cpu_before, started = worker.memory_mb(), arena.cpu_s(worker), time.monotonic()
        await worker.ask("serve", name="crowded")
        peak_mb, seen, pick = before_mb, Counter(), random.Random(0)
        while moving := [run for run in moving[:50] if _is_moving(client, run)] + moving[50:]:
            for run in pick.sample(moving, min(len(moving), _LOOKS_A_SECOND // 4)):
                seen.update(each.state for each in (await client.run(run).status()).operations)
            peak_mb = max(peak_mb, worker.memory_mb())
            await asyncio.sleep(0.25)
        seconds, cpu_s = time.monotonic() - started, arena.cpu_s(worker, cpu_before)
        for run in runs:
            check_run(_stored(client, run))
        events = [event for run in runs for event in read_events(_stored(client, run))]
    calls = [event for event in events if event.type == "step.ended" and event.kind == "model_call"]
    return {
        "runs": count,
        "seconds": seconds,
        "turns": Counter(event.status for event in events if event.type == "turn.ended"),
        "steps": Counter(event.status for event in events if event.type == "step.ended"),
        "operations_seen": seen,
        "model_call_ms": statistics.median(event.duration_ms for event in calls),
        "memory_mb": [before_mb, peak_mb],
        "cpu_s": cpu_s,
    }


async def waiting(arena: Arena, count: int) -> dict:
    """Runs that wait for a person, and then as many that sleep, each kind on a new worker."""
    async with _warm_worker(arena) as (worker, client):
        result = await _fill(arena, worker, client, "asking", task(1), count)
        result["first_pages"] = await _first_pages(client, few=max(count // 100, 10))
        result["approval_after_restart_s"] = await _approval_after_restart_s(arena, worker, client, count)
    async with _warm_worker(arena) as (worker, client):
        asleep = await _fill(arena, worker, client, "sleeping", "Sleep for 30d.", count)
        return result | {"sleeping": asleep | {"late_s": await _lateness_s(client, count)}}


async def _fill(arena: Arena, worker: Contestant, client: Client, agent: str, message: str, count: int) -> dict:
    """Start runs until `count` of them wait, and measure the worker at rest."""
    await worker.ask("serve", name=agent)
    started, cpu_before, memory_mb = time.monotonic(), arena.cpu_s(worker), [worker.memory_mb()]
    for tenth in range(10):
        numbers, moving = range(count * tenth // 10, count * (tenth + 1) // 10), []
        for at in range(0, len(numbers) + 1, _MOST_UNDER_WAY // 2):
            moving += await _send(client, agent, message, numbers[at : at + _MOST_UNDER_WAY // 2])
            allowed = 0 if at + _MOST_UNDER_WAY // 2 > len(numbers) else _MOST_UNDER_WAY // 2
            while len(moving) > allowed:
                if _is_moving(client, moving[0]):
                    await asyncio.sleep(0.1)
                else:
                    del moving[0]
        memory_mb.append(worker.memory_mb())
        print(f"  {numbers.stop} runs are {agent}: {memory_mb[-1]:.0f} MB", file=sys.stderr)
    seconds, cpu_s = time.monotonic() - started, arena.cpu_s(worker, cpu_before)
    rest_s = min(_REST_S, count / 20)
    await asyncio.sleep(min(_SETTLE_S, rest_s))
    cpu_before = arena.cpu_s(worker)
    await asyncio.sleep(rest_s)
    at_rest = {name: each / rest_s for name, each in arena.cpu_s(worker, cpu_before).items()}
    runs, activities = [f"{agent}-{number}" for number in range(count)], 0
    for run in runs:
        activities += len((await client._backend.describe(run)).raw_description.pending_activities)
    return {
        "runs": count,
        "states": Counter(_summary(client, run).state for run in runs),
        "activities": activities,
        "seconds": seconds,
        "cpu_s": cpu_s,
        "memory_mb_by_tenth": memory_mb,
        "cores_at_rest": at_rest,
    }


async def _first_pages(many: Client, few: int) -> dict:
    """Time the first page of `ps` and of the inbox, by turns here and on a server and a store with `few` runs."""
    async with new_arena() as small, _warm_worker(small) as (worker, client):
        await worker.ask("serve", name="asking")
        for run in await _send(client, "asking", task(1), range(few)):
            await client.run(run).wait()
        seconds = {page: {"few": [], "many": []} for page in ("ps", "inbox")}
        for _, page, size in product(range(_LOOKS_AT_PAGES), seconds, ("few", "many")):
            started = time.monotonic()
            await (client if size == "few" else many).runs(pending=page == "inbox", limit=_PAGE)
            seconds[page][size].append(time.monotonic() - started)
    return {"few": few, "seconds": seconds}


async def _lateness_s(client: Client, count: int) -> list[float]:
    """For a few more runs, which wake one at a time: from each one's deadline until its next model call starts."""
    runs = []
    for number in range(min(_WAKING_RUNS, count // 5)):
        runs += await _send(client, "sleeping", f"Sleep for {2 + number}s.", range(count + number, count + number + 1))
    late_s = []
    for run in runs:
        await client.run(run).wait("ended")
        events = read_events(_stored(client, run))
        (deadline,) = [event.deadline for event in events if event.type == "wait.started"]
        called_at = [event.at for event in events if event.type == "step.started"][-1]
        late_s.append((datetime.fromisoformat(called_at) - datetime.fromisoformat(deadline)).total_seconds())
    return late_s


async def _approval_after_restart_s(arena: Arena, worker: Contestant, client: Client, count: int) -> float:
    """From the start of a new worker, after a SIGKILL, until the oldest and the newest run are approved and done."""
    worker.kill()
    started, runs = time.monotonic(), [client.run(f"asking-{number}") for number in (0, count - 1)]
    successor = arena.enter("outlast")
    await successor.ask("serve", name="asking")
    for run in runs:
        await run.approve((await run.status()).pending[0].call)
    for run in runs:
        if (status := await run.wait()).state != "complete":
            raise RuntimeError(f"Run {run.id} is {status.state} after its approval.")
    seconds = time.monotonic() - started
    successor.kill()
    return seconds
