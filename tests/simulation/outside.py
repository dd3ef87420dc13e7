"""Tools whose results come later or that ask questions, and the outside system that finishes their work."""

import asyncio
import json

from outlast import Deferred, Done, NotDone, ToolContext, tool
from outlast.core.approvals import ApprovalNeeded
from outlast.core.forms import Form
from outlast.core.turn import Elicitation
from tests.simulation.tools import act

_FIELDS = (
    {},
    {"properties": {"size": {"type": "integer"}}, "required": ["size"]},
    {"properties": {"size": {"type": "number", "default": 1}, "colour": {"enum": ["red"]}, "name": {}}},
    {"properties": {"size": {"enum": [4]}, "tags": {"type": "array"}}, "required": ["size"]},
    {"properties": {"size": {"type": "array", "items": {"anyOf": [{"const": "3"}]}}, "ok": {"type": "boolean"}}},
)
ANSWERS = ("yes", "3", "3", '{"size": 3}', "Size: 3\ncolour = RED\nname: x", "size: 3", "no", "shape: round", "{}")


async def _hand_over(ctx, path, *, has_effect):
    """The outside system calls back early, in time, too late, twice or never. No worker's death stops it."""
    world, chance = ctx.deps, ctx.deps.random
    mishap = world.mishap("callback")

    async def finish():
        await asyncio.sleep(chance.choice([0, 0, 1, 4, 20]) * chance.random())
        if has_effect and mishap != "fails":
            world.checks.on_effect(ctx.run_id, path, None)
        for _ in range({"is lost": 0, "comes twice": 2}.get(mishap, 1)):
            world.call_back(ctx.run_id, ctx.call, has_failed=mishap == "fails")

    world.start_program(finish())
    await asyncio.sleep(world.duration_s())
    return "Done at once." if chance.random() < 0.05 else ctx.defer(timeout=chance.choice([None, 3, "30s"]))


async def _look_up(ctx: ToolContext, what: str):
    world, path = ctx.deps, what.strip("<>")
    await asyncio.sleep(world.duration_s() / 4)
    return Done() if world.ledger.has(ctx.run_id, path) else NotDone()


@tool(effect="write", reconcile=_look_up)
async def charge(ctx: ToolContext, what: str) -> Deferred | str:
    """A write that another system finishes."""
    path = what.strip("<>")
    ctx.deps.checks.on_dispatch(ctx.run_id, ctx.call, path)
    return await _hand_over(ctx, path, has_effect=True)


@tool(effect="read")
async def fetch(ctx: ToolContext, what: str):
    """A read that another system finishes."""
    return await _hand_over(ctx, what.strip("<>"), has_effect=False)


@tool(effect="write", by_client=True, timeout=25)
def sign(what: str):
    """A write that the client carries out."""


@tool(effect="write")
async def survey(ctx: ToolContext, what: str):
    """A write that first asks a person, in either of the ways that an MCP server does."""
    chance = ctx.deps.random
    forms = {key: Form(message=f"About {what}?", fields=json.dumps(chance.choice(_FIELDS))) for key in "ab"}
    forms["c"] = Form(message="Sign in.", url="https://example.com")
    if ctx.deps.mishap("server"):
        return Elicitation(state="again")
    if ctx._answered is None and chance.random() < 0.6:
        return Elicitation(forms=dict(chance.sample(sorted(forms.items()), chance.choice([1, 1, 2]))), state="half")
    if ctx._answered is None:
        await ctx._ask(forms["a"])
    return await act(ctx, what)


@tool(effect="write", approval=lambda note: "deny" if note == "forbidden" else "ask")
async def transfer(ctx: ToolContext, what: str, note: str | None = None) -> str:
    """A write whose approver may change `note`."""
    ctx.deps.checks.on_note(ctx.run_id, ctx.call, note)
    return await act(ctx, what)


@tool(effect="write")
async def wire(ctx: ToolContext, what: str):
    """A write that finds out for itself that it needs approval, as a tool of Pydantic AI may."""
    if not ctx._is_approved or ctx.deps.mishap("server"):
        await asyncio.sleep(ctx.deps.duration_s())
        return ApprovalNeeded("It is a large sum.")
    return await act(ctx, what)


WAITING_TOOLS = (charge, fetch, sign, survey, transfer, wire)
