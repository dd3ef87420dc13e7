"""The routes that say what has become of a command or a request. They read the log, and work with Temporal down."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Path

from outlast.client import Run
from outlast.client.wording import SERVER_DOWN
from outlast.errors import OutlastError, UsageError
from outlast.web.auth import GuardedRoute
from outlast.web.errors import Json, RefusalError
from outlast.web.schemas import ID, FateOfCommand, FateOfRequest, Held
from outlast.web.site import TheRun

router = APIRouter(prefix="/v1", route_class=GuardedRoute, tags=["look"])
_WAIT_FOR_TEMPORAL_S = 2


@router.get("/runs/{run}/commands/{command}", response_model=FateOfCommand)
async def command_fate(
    run: TheRun, command: Annotated[str, Path(pattern=ID, description="As the header `Outlast-Command` gave it.")]
) -> Json:
    """Whether a command is saved, applied or refused."""
    fate = await run.command_fate(command)
    return await _answer(run, fate.plain(), is_waiting=fate.state == "saved")


@router.get("/runs/{run}/requests/{request}", response_model=FateOfRequest)
async def request_fate(
    run: TheRun, request: Annotated[str, Path(pattern=ID, description="Its `id` in the run that asks.")]
) -> Json:
    """Who has decided a request and how, and what has become of the call since."""
    await run.record()  # An unknown run is reported before an unknown request.
    try:
        fate = await run.request_fate(request)
    except UsageError as error:
        raise RefusalError("not_found", str(error)) from None
    return await _answer(
        run, fate.plain(), is_waiting=fate.state == "saved" or fate.outcome in ("waiting", "running", "retrying")
    )


async def _answer(run: Run, fate: dict[str, Any], *, is_waiting: bool) -> Json:
    return Json(fate | {"held": await _what_holds(run) if is_waiting else None})


async def _what_holds(run: Run) -> Held | None:
    try:
        async with asyncio.timeout(_WAIT_FOR_TEMPORAL_S):
            status = await run.status()
    except (OutlastError, TimeoutError):
        return Held(word="unknown", reason=SERVER_DOWN, fix=None)
    health = status.plain()["health"]
    if health["is_wrong"] or status.state == "paused":
        return Held(word=health["word"], reason=health["reason"], fix=health["fix"])
    return None
