"""The routes that start runs and give them commands. Each answers once its command is durable."""

import hashlib
import re
import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header

from outlast.client import Run
from outlast.client.records import id_from_command
from outlast.core.base import ID_PATTERN
from outlast.errors import OutlastError, UsageError
from outlast.web.auth import COMMAND_HEADER, GuardedRoute
from outlast.web.errors import Json
from outlast.web.schemas import (
    Approve,
    Cancel,
    Complete,
    Deny,
    Extend,
    Reasoned,
    Resolve,
    RunStatus,
    Send,
    Start,
    Withdraw,
)
from outlast.web.site import TheRun, TheSite

router = APIRouter(prefix="/v1", route_class=GuardedRoute, tags=["steer"])
_ACCEPTED: dict[str, Any] = {"status_code": 202, "response_model": RunStatus}


async def _command_id(
    key: Annotated[
        str | None,
        Header(alias="Idempotency-Key", max_length=255, description="A request repeated with its key is applied once."),
    ] = None,
) -> str:
    if not (key := (key or "").strip().strip('"')):
        return secrets.token_hex(8)
    return key if re.fullmatch(ID_PATTERN, key) else hashlib.sha256(key.encode()).hexdigest()[:32]


CommandId = Annotated[str, Depends(_command_id)]


def new_id(given: str | None, stem: str, command_id: str) -> str:
    """Return a new run's id. By default it follows from the key, so a repeated request finds the same run."""
    if given in (".", ".."):
        raise UsageError(f"No URL can name a run `{given}`. Use another id.")
    return given or id_from_command(stem, command_id)


async def accepted(run: Run, command_id: str) -> Json:
    try:
        status = await run.status()
    except OutlastError:  # The command is durable, so Temporal's going down now must not read as a refusal.
        status = await run.stored_status(whole=False)
    return Json(status.plain(), 202, {COMMAND_HEADER: command_id})


@router.post("/runs", **_ACCEPTED)
async def start(site: TheSite, body: Start, command_id: CommandId) -> Json:
    """Start a run of an agent that a worker serves, or continue the run with the given id."""
    client, run = await site.client(), new_id(body.run, body.agent, command_id)
    exists = await client.find(run)
    turn = await client.send(
        body.agent,
        body.message,
        run=run,
        attachments=[each.part() for each in body.attachments],
        command_id=command_id,
        workspace=await site.workspace(body.workspace),
        task_queue=(await exists.record()).task_queue if exists else await site.queue_for(body.agent),
        **body.model_dump(exclude={"agent", "message", "run", "attachments", "workspace"}),
    )
    return await accepted(turn.run, command_id)


@router.post("/runs/{run}/send", **_ACCEPTED)
async def send(run: TheRun, body: Send, command_id: CommandId) -> Json:
    """Send a message. It answers a question or review, lands before the next model call, or starts a new turn."""
    parts = [each.part() for each in body.attachments]
    options = body.model_dump(include={"at", "delay", "withdraw_calls"})
    if body.call and any(options.values()):
        raise UsageError("An answer to `call` takes no `at`, `delay` or `withdraw_calls`. Remove one.")
    if body.call:
        await run.answer(body.call, body.message, attachments=parts, why=body.why, by=body.by, command_id=command_id)
    else:
        await run.send(body.message, attachments=parts, why=body.why, by=body.by, command_id=command_id, **options)
    return await accepted(run, command_id)


@router.post("/runs/{run}/interrupt", **_ACCEPTED)
async def interrupt(run: TheRun, body: Reasoned, command_id: CommandId) -> Json:
    """End the turn now, and keep its partial output."""
    await run.interrupt(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/pause", **_ACCEPTED)
async def pause(run: TheRun, body: Reasoned, command_id: CommandId) -> Json:
    """Let running steps finish, and start no more."""
    await run.pause(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/resume", **_ACCEPTED)
async def resume(run: TheRun, body: Reasoned, command_id: CommandId) -> Json:
    """Unpause the run, and start its workflow again if Temporal has none open."""
    await run.resume(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/cancel", **_ACCEPTED)
async def cancel(run: TheRun, body: Cancel, command_id: CommandId) -> Json:
    """End the turn now, and drop queued messages. It needs no worker, unless a child or a live step is open."""
    await run.cancel(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/approve", **_ACCEPTED)
async def approve(run: TheRun, body: Approve, command_id: CommandId) -> Json:
    """Let a call run, or a reviewed stage go on."""
    await run.approve(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/deny", **_ACCEPTED)
async def deny(run: TheRun, body: Deny, command_id: CommandId) -> Json:
    """Refuse a call."""
    await run.deny(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/resolve", **_ACCEPTED)
async def resolve(run: TheRun, body: Resolve, command_id: CommandId) -> Json:
    """Settle an uncertain call: it took effect, it did not, or it is to be dispatched again."""
    if body.result and body.outcome == "retry":
        raise UsageError("`result` does not go with `retry`, since the call gives its own. Remove one.")
    await run.resolve(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/extend", **_ACCEPTED)
async def extend(run: TheRun, body: Extend, command_id: CommandId) -> Json:
    """Let a run that is at its limit go on."""
    await run.extend(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/complete", **_ACCEPTED)
async def complete(run: TheRun, body: Complete, command_id: CommandId) -> Json:
    """Give a deferred call its result, or say that it has failed. A second result is refused."""
    await run.complete(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)


@router.post("/runs/{run}/withdraw", **_ACCEPTED)
async def withdraw(run: TheRun, body: Withdraw, command_id: CommandId) -> Json:
    """Take back a scheduled message."""
    await run.withdraw(**body.model_dump(), command_id=command_id)
    return await accepted(run, command_id)
