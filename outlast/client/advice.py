"""The commands to type for a run that is unhealthy or waiting. The command line and the console give the same ones."""

import shlex
from typing import TYPE_CHECKING

from outlast.client.health import health, worst
from outlast.client.queues import is_local, is_program_queue
from outlast.client.wording import Health
from outlast.core.events import Pending
from outlast.core.progress import Cause
from outlast.home import home
from outlast.incarnations import Incarnations
from outlast.names import queue_of

if TYPE_CHECKING:
    from outlast.client.status import Status


def typed(verb: str, *ids: str, options: str = "") -> str:
    """Return an `outlast` command that can be pasted into a shell, even if an id starts with a dash."""
    quoted = shlex.join(ids)
    words = [options, "--", quoted] if any(each.startswith("-") for each in ids) else [quoted, options]
    return " ".join(filter(None, ["outlast", verb, *words]))


def how_to_serve(status: "Status") -> str:
    queue = status.task_queue
    if is_local(queue):
        return typed("resume", status.run)
    if is_program_queue(queue):
        return "start the Python program that began the run"
    # The run names its agent, and only workers know a file for it.
    options = "" if queue == queue_of(status.agent) else shlex.quote(f"--task-queue={queue}")
    whose = "the top run's agent" if status.parent else f"the agent {status.agent}"
    return f"{typed('worker', 'FILE', options=options)}  # FILE defines {whose}"


def suggested_fix(status: "Status") -> str:
    """Return the command that fixes what is wrong with the run."""
    word, operation = health(status).word, worst(status)
    at_fault = (operation and operation.run) or status.run
    if operation and operation.cause is Cause.AGENT_MISSING:
        return typed("cancel", at_fault)
    if operation and operation.cause is Cause.NO_MESSAGE:
        return typed("send", status.run, "TEXT")
    if word in (Health.DEAD, Health.NO_WORKER):
        return how_to_serve(status)
    if word in (Health.STUCK, Health.WAITING):
        return typed("interrupt", status.run)
    if word is Health.RETRYING:
        return typed("logs", at_fault, options="--follow")
    if word is Health.HELD:
        return f"temporal workflow describe {shlex.quote(f'--workflow-id={at_fault}')}"
    return typed("resume", status.run)


def is_frozen_here(status: "Status") -> bool:
    """Whether a local run reads as dead while its process is still there, as after Ctrl-Z."""
    if health(status).word is not Health.DEAD or not is_local(status.task_queue):
        return False
    return bool(Incarnations(home()).serving(status.task_queue, "alive"))


def choices(run: str, pending: Pending, *, follow: bool = False) -> list[tuple[str, str]]:
    """Return each command that answers a request, with what it means."""
    tail = " --follow" if follow else ""
    ids = (run, pending.call)
    if pending.kind == "uncertain":
        meanings = {"done": "it took effect", "failed": "it did not", "retry": "dispatch it again"}
        return [(typed("resolve", *ids, options=f"--{flag}{tail}"), meaning) for flag, meaning in meanings.items()]
    if pending.kind == "question":
        answer = (typed("send", run, "ANSWER", options=tail.strip()), "")
        return [answer, (typed("deny", *ids, options=tail.strip()), "decline")] if pending.form else [answer]
    if pending.kind == "review":
        revise = typed("send", run, "CHANGES", options=tail.strip())
        return [(typed("approve", *ids, options=tail.strip()), "go on"), (revise, "have it revised")]
    if pending.share:
        return [(typed("extend", run, options=tail.strip()), "go on without waiting, past its parent's budget")]
    if pending.kind == "limit":
        return [(typed(verb, run, options=tail.strip()), "") for verb in ("extend", "cancel")]
    return [(typed(verb, *ids, options=tail.strip()), "") for verb in ("approve", "deny")]
