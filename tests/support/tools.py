"""Tools for end-to-end tests. Each writes to a ledger in the workspace, then waits for its `gate` file, if any."""

import asyncio
import time

from outlast import Done, NotDone, ToolContext, tool


def _note(ctx, line, file="ledger"):
    with open(ctx.workspace / file, "a") as ledger:
        ledger.write(line + "\n")


async def _pass(ctx, gate):
    while gate and not (ctx.workspace / gate).exists():
        await asyncio.sleep(0.01)


@tool(effect="write")
async def append(ctx: ToolContext, line: str, gate: str = "") -> str:
    """Append a line to the ledger."""
    ctx.output(f"appending {line}\n")
    _note(ctx, line)
    await _pass(ctx, gate)
    return f"appended {line}"


@tool(effect="write")
def append_blocking(ctx: ToolContext, line: str, gate: str = "") -> str:
    """The same, in a thread that cannot be cancelled."""
    _note(ctx, line)
    while gate and not (ctx.workspace / gate).exists():
        time.sleep(0.01)
    return f"appended {line}"


@tool(effect="write")
async def append_hogging(ctx: ToolContext, line: str, gate: str = "") -> str:
    """The same, blocking the event loop that it runs on."""
    _note(ctx, line)
    while gate and not (ctx.workspace / gate).exists():
        time.sleep(0.01)
    return f"appended {line}"


async def _is_in_ledger(ctx: ToolContext, line: str, early_gate: str = "", gate: str = "", check_gate: str = ""):
    await _pass(ctx, check_gate)
    ledger = ctx.workspace / "ledger"
    return Done(f"found {line}") if ledger.exists() and line in ledger.read_text().splitlines() else NotDone()


@tool(effect="write", reconcile=_is_in_ledger)
async def append_checked(
    ctx: ToolContext, line: str, early_gate: str = "", gate: str = "", check_gate: str = ""
) -> str:
    """Wait for `early_gate`, append a line, wait for `gate`. It can tell afterwards whether it did."""
    _note(ctx, line, "begun")
    await _pass(ctx, early_gate)
    _note(ctx, line)
    await _pass(ctx, gate)
    return f"appended {line}"


@tool(effect="read")
async def look(ctx: ToolContext, line: str, gate: str = "") -> str:
    """Change nothing but the count of looks."""
    _note(ctx, line, "looks")
    await _pass(ctx, gate)
    return f"saw {line}"


@tool(effect="idempotent")
async def put(ctx: ToolContext, gate: str = "") -> str:
    """Note the idempotency key."""
    _note(ctx, ctx.idempotency_key, "keys")
    await _pass(ctx, gate)
    return "put"
