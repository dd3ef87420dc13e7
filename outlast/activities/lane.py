"""A lane as one worker carries it out: its jobs, and whether it goes on when one of them ends.

A lane belongs to the worker, not to the activity that began it. When Temporal gives up on the activity (the server was
down, the laptop slept, someone reset it) and the retry comes to this worker, it joins the lane and nothing is lost.
"""

import asyncio
from typing import TYPE_CHECKING

from outlast.activities.host import Host
from outlast.activities.open_run import OpenRun
from outlast.activities.progress_tracker import ProgressTracker
from outlast.activities.system import Stopwatch
from outlast.core.change import Change
from outlast.core.cursor import Cursor
from outlast.core.lanes import MAX_WIDTH, keep_in_lane, share_new_lanes
from outlast.errors import StoreError

if TYPE_CHECKING:
    from outlast.activities.job import Job

_SLOW_STEP_S = 1.0


class Lane:
    task: asyncio.Task[Cursor]

    def __init__(self, host: Host, number: int, tracker: ProgressTracker, claimed_ms: int, *, is_retry: bool) -> None:
        self.host, self.number, self.claimed_ms, self.is_retry = host, number, claimed_ms, is_retry
        self.tracker = tracker
        """What is reported while the lane has no job."""
        self.jobs: dict[str, Job] = {}
        """The jobs in hand, by ticket."""
        self.activities = 0
        """How many activities wait for it."""
        self.run: OpenRun | None = None
        """None until the run has been loaded."""
        self.errors: list[BaseException] = []
        self.ended_steps: list[str] = []
        """A label for each step that it has ended."""
        self._age = Stopwatch(host.system)

    def trackers(self) -> list[ProgressTracker]:
        return [job.tracker for job in self.jobs.values()] or [self.tracker]

    async def may_go_on(self, ended: "Job") -> bool:
        """Return whether steps may follow a job's in this lane. A command that was sent meanwhile comes first.

        The inbox is not read where `place_next_steps` would end the lane anyway.
        """
        if self.host.config.activity_per_step or (len(self.jobs) == 1 and not self._is_young(ended)):
            return False
        try:
            return not await self.host.system.call_store(ended.run.stored.has_commands)
        except StoreError:
            return False

    def place_next_steps(self, change: Change, ended: "Job", *, may_go_on: bool) -> bool:
        """Choose the lanes of the steps that follow a job's. Return whether the workflow needs to hear nothing."""
        slots = self.host.jobs.slots
        may_share = not (self.host.config.activity_per_step or slots.has_line.is_set())
        others = sum(job is not ended and job.ticket in change.state.steps for job in self.jobs.values())
        is_wanted = self.activities and not (self.host.jobs.draining or self.errors or ended.halted.done())
        room = 0
        if may_go_on and may_share and is_wanted and (others or self._is_young(ended)):
            room = min(MAX_WIDTH - others, slots.count - slots.taken + 1)  # The job is about to free its own slot.
        if keep_in_lane(change, self.number, room):
            return True
        if may_share:
            share_new_lanes(change)
        return False

    def _is_young(self, ended: "Job") -> bool:
        was_quick = self.host.system.monotonic_s() - ended.tracker.created_s < _SLOW_STEP_S
        return was_quick and self._age.elapsed_s() < self.host.jobs.young_s()

    async def is_stopping(self) -> bool:
        """Read the run's state again, and return whether it wants none of the lane's steps any more."""
        for job in list(self.jobs.values()):
            await job.look_again()
        return self.run is not None and all(job.halted.done() for job in self.jobs.values())
