"""Looking for a stop before a write begins, so that none begins after `cancel` or `interrupt` has returned.

A stop is durable once it is in an inbox, and the workflow may offer a step and the stop's signal at the same moment.
"""

import asyncio

from outlast.activities.job import HaltedError, Job
from outlast.activities.prepare_commands import prepared
from outlast.core.change import Change
from outlast.core.command_handlers import apply_command
from outlast.core.commands import Cancel, Command, Interrupt, Malformed, Pause, Restore, Send
from outlast.store.runs import StoredRun

_LOOK_AGAIN_S = 0.2


async def obey_stops(job: Job) -> None:
    """Apply the run's inbox if it holds a stop. Raise `HaltedError` if the job's step is then no longer wanted."""
    await _wait_for_stops_from_above(job)
    run = job.run
    stored = await run.system.call_store(run.stored.commands)
    run.has_read_inbox = True
    if any(_stops_calls(each) or isinstance(each, Pause) for each in stored):
        commands = await prepared(run, stored, job.tracker.waiting_on)

        def rule(change: Change) -> None:
            for command in commands:
                apply_command(change, command)

        await run.journal.transact(rule, job.tracker.waiting_on)
    if job.ticket not in run.journal.state.steps:
        raise HaltedError


async def _wait_for_stops_from_above(job: Job) -> None:
    """A stop leaves a parent's inbox only once it is in the children's, so a look from the top down cannot miss it."""
    head = job.run.journal.state.head
    if head.assignment and not head.ceiling:  # A person has taken the run over.
        return
    for ancestor in job.run.ancestors:
        if not await job.system.call_store(_has_stop, ancestor):
            continue
        with job.tracker.waiting_on(f"run {ancestor.record.run} to apply a command that stops it"):
            while await job.system.call_store(_has_stop, ancestor):
                await asyncio.wait([job.halted], timeout=_LOOK_AGAIN_S)
                if job.halted.done():
                    raise HaltedError


def _has_stop(stored: StoredRun) -> bool:
    return any(_stops_calls(each) for each in stored.commands())


def _stops_calls(command: Command | Malformed) -> bool:
    return isinstance(command, Restore | Cancel | Interrupt) or (isinstance(command, Send) and command.withdraw_calls)
