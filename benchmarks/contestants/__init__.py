"""The same agent on each runtime. A contestant is a process: `python -m benchmarks.contestants.NAME VARIANT`.

It reads one JSON request a line and writes one JSON answer. Peers run in an environment of their own, so this file
imports only the standard library.
"""

import asyncio
import functools
import json
import os
import secrets
import sqlite3
import sys
import sysconfig
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

PAGE_BYTES = 2048
calls = [0]


@functools.cache
def _source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def read_page(number: int) -> str:
    """Pages of the standard library, distinct for some 2,000, so that compression has no repeats to find."""
    calls[0] += 1
    at = number % (len(_source()) // PAGE_BYTES) * PAGE_BYTES
    return f"[page number {number}]\n{_source()[at : at + PAGE_BYTES].decode(errors='ignore')}"[:PAGE_BYTES]


def task(rounds: int, think_s: float = 0) -> str:
    return f"Read {rounds} pages, thinking {think_s} s before each."


def sqlite_bytes(path: str | Path) -> int:
    """The file's size once its write-ahead log is folded in."""
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


async def compete(
    run: Callable[[str, int], Awaitable[str | None]],
    stored_bytes: Callable[[], int] = lambda: 0,
    **more: Callable[..., Awaitable[object]],
) -> None:
    """`run` takes an id and a number of rounds, and gives the final reply, or None if it has no model."""

    async def race(rounds: int, runs: int) -> dict:
        ids, before_bytes, calls[0] = [secrets.token_hex(6) for _ in range(runs)], stored_bytes(), 0
        started, failure = time.perf_counter(), ""
        try:
            replies = set(await asyncio.gather(*(run(each, rounds) for each in ids)))
            if replies != {None} and (replies, calls[0]) != ({f"I can see {rounds} pages."}, rounds * runs):
                failure = f"it made {calls[0]} tool calls, and replied {replies}"
        except Exception as error:
            failure = " ".join(str(error.__cause__ or error).split())[:200] or type(error).__name__
        seconds = time.perf_counter() - started
        stored = stored_bytes() - before_bytes
        return {"seconds": seconds, "failure": failure, "calls": calls[0], "store_bytes": stored, "ids": ids}

    # A library that prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    while line := await asyncio.to_thread(sys.stdin.readline):
        request = json.loads(line)
        print(json.dumps(await {"race": race, **more}[request.pop("do")](**request)), file=answers)
    os._exit(0)  # Whoever started it has gone.
