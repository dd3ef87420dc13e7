"""The decisions of a run's workflow, with no Temporal, clock or I/O.

A driver tells the `Scheduler` what has happened, and carries out the actions that it returns, in their order:

    while True:
        actions, then = scheduler.decide(...)       # `then` is to wait, to close or to continue as new
        wait until `scheduler.has_news`, an activity ends, or the wait times out
        actions = scheduler.on_results(...)
        if any result was news: show the state, then notify the children and the parent

Each action becomes a command in Temporal's history. A change to which actions are returned, or to their order, breaks
the replay of open runs: read "Changing the workflow" in docs/development.md first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outlast.core.base import MIB
from outlast.core.cursor import ChildNotice, Commit, Cursor, Signal
from outlast.core.lifecycle import TERMINAL

_SIGNALS_PER_COMMIT = 50
_SIGNAL_BYTES_PER_COMMIT = MIB // 4
_CHECK_CHILDREN_EVERY_S = 300
_WORKER_RESTARTED = "worker_restarted"


@dataclass(frozen=True)
class StartActivity:
    id: int
    """Unique within one scheduler. The activity's result is reported under it."""
    kind: str
    argument: Any
    summary: str
    heartbeat_timeout_s: float


@dataclass(frozen=True)
class CancelActivity:
    """Ask the activity to stop, and still report its result."""

    id: int


@dataclass(frozen=True)
class AbandonActivity:
    """Ask the activity to stop, and never report its result."""

    id: int


@dataclass(frozen=True)
class SetTimer:
    """Replace the one timer for the run's deadlines. With an `at_ms` of 0, only cancel it."""

    at_ms: int
    summary: str


Action = StartActivity | CancelActivity | AbandonActivity | SetTimer


@dataclass(frozen=True)
class WaitForNews:
    timeout_s: float | None


@dataclass(frozen=True)
class Close:
    """The run is at rest with no open turn. The next message starts a new workflow."""

    state: str
    version: int


@dataclass(frozen=True)
class ContinueAsNew:
    uid: str
    version: int


@dataclass(frozen=True)
class ActivityFailed:
    """The activity failed in a way that no retry can mend. The run is parked until the next signal."""

    problem: str
    version: int = 0
    """A version that the store is known to have had."""


@dataclass(frozen=True)
class ActivityLost:
    """The activity ended with no cursor, as when it was cancelled."""


ActivityResult = Cursor | ActivityFailed | ActivityLost


@dataclass(frozen=True)
class _RunningCommit:
    activity: int
    signals: list[Signal]


class Scheduler:
    """Keeps one activity running for each open lane, and at most one that applies commands: the commit."""

    def __init__(self, uid: str, continued_at_version: int | None = None) -> None:
        self._uid = uid
        self.cursor = Cursor(version=continued_at_version or 0)
        """The newest cursor that any activity has returned."""
        self.agent = ""
        self.problem = ""
        """Why the run is parked, if it is."""
        self._inbox: list[Signal] = []
        self._needs_commit = True
        self._worker_restarted = False
        self._revive_children = continued_at_version is None  # Continuing as new loses no child.
        self._commit: _RunningCommit | None = None
        self._lanes: dict[int, int] = {}
        """The id of each lane's activity, by the lane's number."""
        self._activities_started = 0
        self._timer_at_ms = 0
        self._children_to_notify: dict[str, ChildNotice] = {}
        self._parent = ""
        self._parent_knows = ("running", "", 0)

    def on_first_message(self, uid: str, command_id: str) -> None:
        """Take the run that was created for a workflow that began with a request, and so had no uid."""
        self._uid = uid
        self._inbox.insert(0, Signal(id=command_id))  # It goes before the signals that have come meanwhile.

    def on_signal(self, name: str, signal: Signal | None) -> None:
        """Queue a signal for the next commit. `signal` is None if it only says that the store has news."""
        self._needs_commit = True
        if name == _WORKER_RESTARTED:
            self._worker_restarted = True
        if signal:
            self._inbox.append(signal)

    def on_cancel(self, execution_id: str) -> None:
        """Turn Temporal's request to cancel the workflow into the run's own `cancel` command."""
        self._revive_children = True
        self.on_signal("cancel", Signal(id=f"cancel-{execution_id}", name="cancel"))

    def on_timeout(self) -> None:
        """Check on the children, since a child's signal or its whole workflow may have been lost."""
        self._needs_commit = self._revive_children = True

    def on_deadline(self) -> None:
        """Have a commit end the waits that are due. If it finds none, its cursor sets the timer again."""
        self._needs_commit, self._timer_at_ms = True, 0

    @property
    def has_news(self) -> bool:
        """Whether a wait should end although no activity has."""
        return self._worker_restarted if self._commit else self._needs_commit

    def decide(self, *, history_is_long: bool) -> tuple[list[Action], WaitForNews | Close | ContinueAsNew]:
        """Return what to do now, and what the workflow does after that."""
        if self._is_idle and not self.problem:
            if self.cursor.state in TERMINAL and not self._needs_commit:
                return [], Close(self.cursor.state, self.cursor.version)
            if history_is_long:
                return [], ContinueAsNew(self._uid, self.cursor.version)
            if self.cursor.state == "running":
                self._needs_commit = True
        actions = self._start_commit() if self._needs_commit else []
        waits_for_children = self.cursor.state == "waiting_children" and self._is_idle
        return actions, WaitForNews(_CHECK_CHILDREN_EVERY_S if waits_for_children else None)

    def on_results(self, results: Mapping[int, ActivityResult], *, history_is_long: bool) -> list[Action] | None:
        """Take the results of the activities that have ended, by id. Returns None if there is nothing new to show."""
        cursors = []
        for lane, activity in list(self._lanes.items()):
            if activity in results:
                del self._lanes[lane]
                if cursor := self._take_result(results[activity]):
                    cursors.append(cursor)
        if self._commit and self._commit.activity in results:
            commit, self._commit = self._commit, None
            if cursor := self._take_result(results[commit.activity]):
                self.agent, self.problem = cursor.agent, ""
                cursors.append(cursor)
            else:
                self._inbox[:0] = commit.signals
                self._revive_children = True
        if not cursors and not self.problem:
            return None
        actions: list[Action] = []
        for cursor in sorted(cursors, key=lambda cursor: cursor.version):
            actions += self._follow(cursor, history_is_long)
        if cursors and self.cursor.wake_at_ms != self._timer_at_ms:
            self._timer_at_ms = self.cursor.wake_at_ms
            actions.append(SetTimer(self._timer_at_ms, self.cursor.waits_for))
        return actions

    def take_children_to_notify(self) -> list[ChildNotice]:
        """Return the children whose workflows must be started or woken. Each is returned once."""
        children = list(self._children_to_notify.values())
        self._children_to_notify = {}
        return children

    def take_parent_to_wake(self) -> str | None:
        """Return the parent's run id, if this run has come to rest or gone on since the parent was last woken."""
        cursor = self.cursor
        news = (cursor.state, cursor.waits_for, 0 if cursor.state == "running" else cursor.version)
        if not self._parent or news == self._parent_knows:
            return None
        self._parent_knows = news
        return self._parent

    @property
    def _is_idle(self) -> bool:
        return not (self._lanes or self._commit or self._inbox)

    def _start(self, kind: str, argument: Any, summary: str) -> StartActivity:
        self._activities_started += 1
        return StartActivity(self._activities_started, kind, argument, summary, self.cursor.heartbeat_timeout_s)

    def _start_commit(self) -> list[Action]:
        """Have the commands applied, those in the store too, and learn of every open step."""
        actions: list[Action] = []
        if self._commit and self._worker_restarted:  # The dead worker may have held it. Commands apply once, by id.
            actions.append(AbandonActivity(self._commit.activity))
            self._inbox[:0] = self._commit.signals
            self._commit = None
        self._worker_restarted = False
        if self._commit:
            return actions
        signals = self._take_signals()
        request = Commit(
            uid=self._uid, version=self.cursor.version, revive=self._revive_children, signals=tuple(signals)
        )
        start = self._start("checkpoint", request.plain(), "apply commands")
        self._commit = _RunningCommit(start.id, signals)
        self._needs_commit = bool(self._inbox)
        self._revive_children = False
        return [*actions, start]

    def _take_signals(self) -> list[Signal]:
        """Take as many signals as one commit may carry. Restarts go first, since recovery comes before commands."""
        self._inbox.sort(key=lambda signal: signal.name != _WORKER_RESTARTED)
        signals: list[Signal] = []
        size_bytes = 0
        while self._inbox and len(signals) < _SIGNALS_PER_COMMIT and size_bytes < _SIGNAL_BYTES_PER_COMMIT:
            signals.append(self._inbox.pop(0))
            size_bytes += len(signals[-1].body)
        return signals

    def _take_result(self, result: ActivityResult) -> Cursor | None:
        if isinstance(result, Cursor):
            return result
        if isinstance(result, ActivityFailed):
            self.problem = result.problem
            self.cursor = self.cursor.model_copy(update={"version": max(self.cursor.version, result.version)})
        else:
            self._needs_commit = True  # If its step is still open, the commit lists it and a new activity closes it.
        return None

    def _follow(self, cursor: Cursor, history_is_long: bool) -> list[Action]:
        """Bring the running activities in line with a cursor, which may be older than one already followed."""
        if cursor.version >= self.cursor.version:
            self.cursor = cursor
        self._needs_commit |= cursor.needs_commit
        self._parent = cursor.parent or self._parent
        self._children_to_notify |= {child.run: child for child in cursor.children}
        actions = self._stop_unwanted_lanes(cursor)
        if self._is_idle and history_is_long:
            return actions  # The next execution's first commit lists these lanes again.
        for work in cursor.work:
            if work.lane not in self._lanes:
                start = self._start(work.kind, [self._uid, cursor.version, work.lane], work.label)
                self._lanes[work.lane] = start.id
                actions.append(start)
        return actions

    def _stop_unwanted_lanes(self, cursor: Cursor) -> list[Action]:
        if cursor.tickets is None:  # It lists only new lanes, so it says nothing of the others.
            return []
        still_open = {work.lane for work in cursor.work}
        closed = [lane for lane in self._lanes if lane <= cursor.tickets and lane not in still_open]
        actions: list[Action] = [AbandonActivity(self._lanes.pop(lane)) for lane in closed]
        if cursor.stop:
            actions += [CancelActivity(self._lanes[lane]) for lane in sorted(still_open & self._lanes.keys())]
        return actions
