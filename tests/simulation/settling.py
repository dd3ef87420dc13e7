"""Once the faults have stopped, a person does only what `status` says to do. That must end every run."""

import asyncio
import re
from collections import Counter
from contextlib import suppress

from outlast import OutlastError
from outlast.client.health import health
from outlast.client.wording import Health
from outlast.errors import UnknownRunError
from outlast.store import untold
from outlast.store.base import off_loop
from tests.simulation.people import Person
from tests.simulation.temporal_client import QUEUE

_TIME_TO_SETTLE_S = 3 * 3600
_CHECKPOINTS_TO_SETTLE = 20_000
_MAX_QUIET_S = 330
"""A parent looks at its children every five minutes, in case a signal was lost."""
_TIME_TO_MEND_S = 30
_MAX_RESTORES = 50


class Operator(Person):
    def __init__(self, world):
        super().__init__(world)
        self._looked_well, self._was_busy, self._restores = {}, {}, Counter()

    async def see_runs_through(self):
        checks, started_s = self._checks, self.process.time()
        last_checkpoint = checks.checkpoints + _CHECKPOINTS_TO_SETTLE
        moved_s, seen, pause_s = started_s, None, 1
        while (statuses := await self.client.runs()) or self._has_commands_to_apply():
            now_s = self.process.time()
            if seen != (seen := sum(log.version for log in checks.runs.values())):
                moved_s, pause_s = now_s, 1
            shown = ", ".join(f"{each.run} is {health(each).word} ({health(each).why})" for each in statuses)
            checks.require(now_s - moved_s < _MAX_QUIET_S, f"nothing moves: {shown or 'no run is listed'}")
            is_overdue = now_s - started_s > _TIME_TO_SETTLE_S or checks.checkpoints > last_checkpoint
            checks.require(not is_overdue, f"the runs never end: {shown}")
            listed = {each.run for each in statuses}
            for status in statuses:
                try:
                    if status.parent in listed and status.run in checks.runs[status.parent].open_children:
                        await self._check_parent_shows(status)
                    else:
                        await self._follow_advice(status, now_s - moved_s)
                except OutlastError as error:
                    self._world.say(f"seeing to {status.run} raises: {error}")
                    if "or delete the run" in str(error) or f"`outlast delete {status.run}`" in str(error):
                        await self._delete_after_its_forks(self.client.run(status.run))
            await asyncio.sleep(pause_s := min(pause_s * 1.5, 20))

    def _has_commands_to_apply(self):
        """A command for a run that has ended is applied by a workflow, though no listing shows it."""
        return any(
            each.is_open and each.activities for each in self._world.temporal.executions.values() if not each.problem
        )

    async def _check_parent_shows(self, child):
        if health(child).is_wrong:
            parent = await self.client.run(child.parent).status()
            again = await self.client.run(child.run).status()
            is_unchanged = health(again).word == health(child).word and again.updated_at == child.updated_at
            looks_well = health(parent).word is Health.SUB_AGENTS
            if is_unchanged and looks_well and child.run in self._checks.runs[child.parent].open_children:
                self._checks.require(
                    not self._looked_well.get(child.run),
                    f"{child.run} is {health(child).word}, and its parent looks well",
                )
                self._looked_well[child.run] = True
                return
        self._looked_well[child.run] = False

    async def _follow_advice(self, status, quiet_s):
        run = self.client.run(status.run)
        if self._checks.is_damaged:  # A listing reads only the newest checkpoint.
            status = await run.status()
        told = status.plain()["health"]
        # Workers must deliver a person's command by themselves, whatever became of its sender.
        is_untold = told["word"] == Health.NO_WORKFLOW and run.id in await self._untold_runs()
        if told["fix"] and quiet_s > 5 and not is_untold:
            self._world.say(f"{status.run} is {told['word']}, and the advice is `{told['fix']}`")
            verb, meant = told["fix"].split()[1:3]
            if verb in ("resume", "interrupt", "cancel", "send"):
                await getattr(self, verb)(self.client.run(meant))
        if f"`outlast delete {run.id}`" in told["reason"]:
            await self._delete_after_its_forks(run)
        elif broken := re.search(r"`outlast restore (\S+) --to latest`", told["reason"]):
            self._world.say(f"{status.run} is {told['word']}, and the advice is {broken[0]}")
            self._restores[broken[1]] += 1
            self._checks.require(self._restores[broken[1]] <= _MAX_RESTORES, f"no restore mends {broken[1]}")
            await self.restore_to_latest(self.client.run(broken[1]))
        elif status.pending or status.state == "paused":
            self._check_waiting_is_free(status, quiet_s)
            await self.answer(run)
        elif status.deferred or status.wake_at:
            self._check_waiting_is_free(status, quiet_s)
            await self.give_results(run, status)

    async def _untold_runs(self):
        return await off_loop(untold.marks, self.store, [QUEUE])

    async def _delete_after_its_forks(self, run):
        for log in list(self._checks.runs.values()):
            if log.record.origin and log.record.origin.run == run.id and not log.deleted_s:
                with suppress(UnknownRunError):
                    await self._delete_after_its_forks(self.client.run(log.record.run))
        await self.delete(run)

    def _check_waiting_is_free(self, status, quiet_s):
        execution = self._world.temporal.open_execution(status.run)
        is_busy = execution and any(not each.is_abandoned for each in execution.activities.values())
        has_harness = any(event.kind == "harness_turn" for event in self._checks.runs[status.run].events)
        is_busy = is_busy and quiet_s > _TIME_TO_MEND_S and not status.is_active and not has_harness
        # One look may fall on the moment when a deadline comes.
        is_held = is_busy and self._was_busy.get(status.run)
        self._checks.require(not is_held, f"{status.run} holds an activity while it waits")
        self._was_busy[status.run] = is_busy
