"""The activities as Temporal calls them. This is the only file in the package that knows Temporal."""

import math
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, get_args

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from outlast.activities.host import Host
from outlast.activities.runner import Delivery, ParkedError, RetryError, run_commit, run_steps
from outlast.core.cursor import ActivityKind, Commit, Cursor
from outlast.names import ACTIVITY_PREFIX

_QUIET = ApplicationErrorCategory.BENIGN
"""The runner has logged these errors. The SDK would log them again, with a traceback."""


def define_activities(host: Host) -> list[Callable[..., Any]]:
    def for_steps(kind: ActivityKind) -> Callable[..., Any]:
        @activity.defn(name=ACTIVITY_PREFIX + kind)
        async def step(reference: Any) -> Any:
            return await _for_temporal(run_steps(host, _delivery(), kind, *reference))

        return step

    @activity.defn(name=ACTIVITY_PREFIX + "checkpoint")
    async def checkpoint(request: Any) -> Any:
        return await _for_temporal(run_commit(host, _delivery(), Commit.model_validate(request)))

    return [checkpoint, *map(for_steps, get_args(ActivityKind))]


def _delivery() -> Delivery:
    info = activity.info()
    return Delivery(
        run_id=info.workflow_id or "",
        started_ms=int(info.started_time.timestamp() * 1000),
        heartbeat_timeout_s=info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else math.inf,
        heartbeat=lambda reports: activity.heartbeat(*(each.plain() for each in reports)),
        is_retry=info.attempt > 1,
        reported_version=max((each.get("version", 0) for each in info.heartbeat_details), default=0),
    )


async def _for_temporal(work: Awaitable[Cursor]) -> dict[str, Any]:
    """Turn the runner's result or error into the form that Temporal takes."""
    try:
        return (await work).plain()
    except RetryError as error:
        delay = timedelta(milliseconds=1) if error.at_once else None
        raise ApplicationError(str(error), type=error.type, next_retry_delay=delay, category=_QUIET) from None
    except ParkedError as error:
        raise ApplicationError(
            str(error), error.version, type=error.type, non_retryable=True, category=_QUIET
        ) from None
