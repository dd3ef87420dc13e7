"""Tools whose results come later, and a way to read what a model was told."""

import asyncio

from outlast import Done, NotDone, ToolContext, tool

TOOLS = __file__


def _note(ctx, line, file="ledger"):
    with open(ctx.workspace / file, "a") as ledger:
        ledger.write(line + "\n")


@tool(effect="write")
async def pay(ctx: ToolContext, timeout: str | None = "3d", gate: str = ""):
    """Note the call's id, wait for the gate, and defer."""
    _note(ctx, ctx.call)
    while gate and not (ctx.workspace / gate).exists():
        await asyncio.sleep(0.01)
    return ctx.defer(timeout=timeout)


def _as_the_test_says(ctx: ToolContext, verdict: str):
    _note(ctx, ctx.call, "checks")
    return {"done": Done("It was paid."), "not yet": NotDone(), "called off": NotDone(fenced=True)}[verdict]


@tool(effect="write", reconcile=_as_the_test_says)
def pay_checked(ctx: ToolContext, verdict: str):
    """Defer for a day. Its check gives `verdict`."""
    _note(ctx, ctx.call)
    return ctx.defer(timeout="1d")


@tool(effect="write")
def pay_by_callback(ctx: ToolContext):
    """Note the callback address, and defer."""
    _note(ctx, ctx.callback_url)
    return ctx.defer()


@tool(effect="read", by_client=True, timeout="1h")
def locate(precision: int):
    """Where the user is."""
    raise AssertionError("The client carries this out.")


def told(world, run, **options):
    """The results and notes that the model has been given, after its first message."""
    conversation = world.check(run, **options).conversation[1:]
    return [entry.message.text for entry in conversation if entry.message.role != "assistant"]
