"""The I/O that some commands need before a rule can apply them."""

from collections.abc import Iterable

from outlast.activities import restore
from outlast.activities.open_run import OpenRun
from outlast.activities.outputs import store_outcome
from outlast.core.commands import Command, Complete, Malformed
from outlast.core.content import Text
from outlast.core.deferred import why_not_completed
from outlast.store.journal import Waiting
from outlast.store.results import claim_result, who_completed


async def prepared(
    run: OpenRun, commands: Iterable[Command | Malformed], waiting: Waiting
) -> list[Command | Malformed]:
    return [
        await _with_result_stored(run, each, waiting)
        if isinstance(each, Complete)
        else await restore.checked(run, each)
        for each in commands
    ]


async def _with_result_stored(run: OpenRun, command: Complete, waiting: Waiting) -> Complete | Malformed:
    """Return the command with its result as a tool's own would be kept: with no secrets, and cut if it is long."""
    state = await run.journal.refresh()
    if command.id in state.applied:
        return command
    expected = state.results_expected(command.call)
    if problem := why_not_completed(state, command.call):
        problem = await run.system.call_store(who_completed, run.stored, command.call, expected) or problem
    else:
        problem = await run.system.call_store(claim_result, run.stored, command, expected)
    if problem:
        return Malformed(id=command.id, type=command.type, problem=problem)
    outcome = await store_outcome(run, [Text(text=command.result)], waiting, is_error=command.failed)
    return command.model_copy(update={"result": outcome.shown()["output"], "blob": outcome.blob})
