"""Where a round's time goes. The Outlast contestant wraps a few functions with timers when it is asked to."""

import functools
import re
import threading
import time
from collections import Counter
from contextlib import aclosing, contextmanager

import psutil

from outlast.activities import temporal_activities
from outlast.models.remote import RemoteModel
from outlast.store.journal import Journal
from outlast.store.sqlite import SqliteStore

_seconds, _counts, _cpu_before = Counter(), Counter(), Counter()


@contextmanager
def _timing(name: str):
    started = time.perf_counter()
    try:
        yield
    finally:
        _seconds[name] += time.perf_counter() - started
        _counts[name] += 1


def _timed(name: str, function):
    async def timed(*args, **options):
        with _timing(name):
            return await function(*args, **options)

    return timed


def _cpu_by_thread() -> Counter:
    names, cpu = {each.native_id: each.name for each in threading.enumerate()}, Counter()
    for thread in psutil.Process().threads():
        cpu[re.sub(r"[-_\d]+$", "", names.get(thread.id, "Temporal's core"))] += thread.user_time + thread.system_time
    return cpu


@functools.cache
def _wrap() -> None:
    stream = RemoteModel.stream

    async def timed_stream(*args):
        with _timing("model"):
            async with aclosing(stream(*args)) as items:
                async for item in items:
                    yield item

    RemoteModel.stream = timed_stream
    temporal_activities.run_steps = _timed("activities", temporal_activities.run_steps)
    Journal.transact = _timed("changes", Journal.transact)
    SqliteStore.create = _timing("writes")(SqliteStore.create)


async def start_profile() -> None:
    _wrap()
    for counter in (_seconds, _counts, _cpu_before):
        counter.clear()
    _cpu_before.update(_cpu_by_thread())


async def read_profile() -> dict:
    return {"seconds": _seconds, "counts": _counts, "cpu_s": _cpu_by_thread() - _cpu_before}


REQUESTS = {"start_profile": start_profile, "read_profile": read_profile}


def table(profile: dict, trial: dict, floor: dict) -> str:
    """In ms a round. With runs at once, the times of their steps overlap, so only CPU time is given."""
    rounds, took, counts = trial["calls"], profile["seconds"], profile["counts"]
    timed = {
        "**A round**": trial["seconds"],
        f"Between activities: the server, the SDK and the workflow (the floor takes {floor['ms']:.1f})": (
            trial["seconds"] - took["activities"]
        ),
        f"The store's {counts['writes'] / rounds:.1f} durable writes": took["writes"],
        "The rules, encoding their changes, and the hops to the store's threads": took["changes"] - took["writes"],
        "The request to the model, from its body to its reply": took["model"],
        "The rest of the two steps": took["activities"] - took["changes"] - took["model"],
    }
    rows = timed if len(trial["ids"]) == 1 else {}
    for name, cpu_s in trial["cpu_s"].items():
        rows[f"CPU of the {name} (the floor's: {floor['cpu_s'][name] * 1000 / rounds:.1f})"] = cpu_s
    for name, cpu_s in Counter(profile["cpu_s"]).most_common(5):
        rows[f"CPU of the worker's threads: {name}"] = cpu_s
    lines = [f"| {name} | {seconds * 1000 / rounds:.1f} |" for name, seconds in rows.items()]
    return "\n".join(["| | ms a round |", "|---|---|", *lines])
