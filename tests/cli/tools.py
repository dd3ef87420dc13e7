"""Tools that show each way in which a step can look."""

import asyncio
import os

from outlast import ToolContext, tool


@tool(effect="read")
async def index(ctx: ToolContext, path: str, done: int, total: int, units: str = "files", pace_s: float = 0) -> str:
    """Get part of the way. Then creep on, or with no pace, hang."""
    while True:
        ctx.progress(done, total=total, units=units)
        await asyncio.sleep(pace_s or 3600)
        done += 1


@tool(effect="read")
async def queue_up(ctx: ToolContext, owner: str) -> str:
    """Wait for something that never comes."""
    with ctx.waiting_on(owner):
        await asyncio.Event().wait()


@tool(effect="read")
def chatter(ctx: ToolContext, size: int = 1) -> str:
    """Print, as careless tools do."""
    print("printed by a tool")
    os.write(1, b"written by a tool\n" * size)
    return f"tenant {ctx.context.get('tenant')}"
