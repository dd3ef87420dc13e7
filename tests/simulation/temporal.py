"""A stand-in for Temporal's server. It drives the real `Scheduler` as `workflows/run.py` does."""

import copy
import itertools
import math
from dataclasses import dataclass, field

from outlast.core.cursor import Cursor, Signal
from outlast.names import WAKE_SIGNAL
from outlast.workflows.scheduler import (
    AbandonActivity,
    ActivityFailed,
    ActivityLost,
    CancelActivity,
    Close,
    ContinueAsNew,
    Scheduler,
    SetTimer,
    StartActivity,
)
from tests.simulation.processes import EPOCH_S, Process


@dataclass
class Activity:
    execution: "Execution"
    request: StartActivity
    scheduled_s: float
    attempt: int = 1
    worker: object = None
    """The one that has the present attempt, if it has started."""
    started_s: float = 0.0
    heartbeat_s: float = 0.0
    reports: tuple = ()
    failure: tuple | None = None
    """The last attempt's type of error and message. A timeout has no type."""
    retry_s: float = 0.0
    is_cancel_requested: bool = False
    is_abandoned: bool = False
    completed_attempt: int = 0

    @property
    def is_pending(self):
        return self.execution.is_open and self.execution.activities.get(self.request.id) is self


@dataclass
class Execution:
    run: str
    uid: str
    scheduler: Scheduler
    is_open: bool = True
    has_begun: bool = False
    has_task: bool = False
    """A workflow task is waiting for a worker."""
    activities: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    signals: list = field(default_factory=list)
    """Every signal that it has had. The first `signals_seen` have reached the scheduler."""
    signals_seen: int = 0
    timer: object = None
    has_timed_out: bool = False
    deadline: SetTimer | None = None
    """The timer for the run's deadlines, until it fires."""
    has_deadline_fired: bool = False
    history_length: int = 0
    problem: str = ""
    reset_point: tuple | None = None


class Server:
    def __init__(self, world, max_history):
        self._world, self._random, self._max_history = world, world.random, max_history
        self._process = Process(world.kernel, "temporal")
        self.executions = {}
        """The newest of each workflow id."""
        self.down_until_s = 0.0
        self.signals_to_lose = self.tasks_to_delay = 0
        self._ids = itertools.count(1)

    @property
    def is_down(self):
        return self._process.time() < self.down_until_s

    def now_ms(self):
        return int((EPOCH_S + self._process.time()) * 1000)

    def _soon(self, callback, *args, after_s=0.0):
        self._process.call_later(after_s + 0.002 + self._random.random() * 0.03, callback, *args)

    def open_execution(self, run):
        execution = self.executions.get(run)
        return execution if execution and execution.is_open else None

    def start(self, run, uid):
        """Return the run's open execution, which is a new one if it had none."""
        if not self.open_execution(run):
            self.executions[run] = Execution(run, uid, Scheduler(uid))
            self._want_task(self.executions[run])
        return self.executions[run]

    def signal(self, run, name, signal):
        """Return whether the run has an open workflow."""
        if not (execution := self.open_execution(run)):
            return False
        if self.signals_to_lose:
            self.signals_to_lose -= 1
            self._world.say(f"the signal `{name}` to {run} is lost")
        else:
            execution.signals.append((name, signal))
            self._want_task(execution)
        return True

    def terminate(self, run):
        if execution := self.open_execution(run):
            execution.is_open = False

    def reset(self, run, *, keeps_signals):
        """Start again from an earlier workflow task. The activities that were pending then run once more."""
        old = self.executions[run]
        scheduler, activities, signals_seen, deadline = copy.deepcopy(old.reset_point)
        old.is_open = False
        new = self.executions[run] = Execution(run, old.uid, scheduler, has_begun=True, problem=scheduler.problem)
        new.signals = old.signals[signals_seen:] if keeps_signals else []
        new.has_timed_out = True  # Any timer of that time has long been due.
        if deadline:
            self._perform(new, deadline)
        for request, is_cancel_requested in activities:
            self._perform(new, request)
            if is_cancel_requested:
                self._perform(new, CancelActivity(request.id))
        self._want_task(new)

    def _want_task(self, execution):
        if not execution.has_task:
            execution.has_task = True
            self._soon(self._workflow_task, execution)

    def _workflow_task(self, execution):
        if not execution.is_open:
            return
        if self.is_down or not any(worker.is_responsive for worker in self._world.workers):
            self._soon(self._workflow_task, execution, after_s=1)
            return
        execution.has_task = False
        scheduler = execution.scheduler
        for name, signal in execution.signals[execution.signals_seen :]:
            scheduler.on_signal(name, signal)
        execution.signals_seen = len(execution.signals)
        if execution.has_deadline_fired:
            execution.deadline, execution.has_deadline_fired = None, False
            scheduler.on_deadline()
        while not execution.has_begun or execution.results or execution.has_timed_out or scheduler.has_news:
            if execution.has_begun:
                self._report_results(execution)
            execution.has_begun = True
            actions, then = scheduler.decide(history_is_long=execution.history_length > self._max_history)
            for action in actions:
                self._perform(execution, action)
            if execution.timer:
                execution.timer.cancel()
            if isinstance(then, Close | ContinueAsNew):
                execution.is_open = False
                if isinstance(then, ContinueAsNew):
                    new = Execution(execution.run, then.uid, Scheduler(then.uid, then.version))
                    self.executions[execution.run] = new
                    self._want_task(new)
                return
            if then.timeout_s:
                execution.timer = self._process.call_later(then.timeout_s, self._fire_timer, execution)
        if scheduler.cursor.wake_at_ms and not (execution.activities or execution.problem):
            self._world.checks.require(execution.deadline, f"{execution.run} has a deadline and no timer")
        if self._random.random() < 0.1:
            wanted = [each for each in execution.activities.values() if not each.is_abandoned]
            pending = [(each.request, each.is_cancel_requested) for each in wanted]
            execution.reset_point = copy.deepcopy(scheduler), pending, execution.signals_seen, execution.deadline

    def _fire_timer(self, execution):
        execution.has_timed_out = True
        self._want_task(execution)

    def _fire_deadline(self, execution, timer):
        if execution.is_open and execution.deadline is timer:
            execution.has_deadline_fired = True
            self._want_task(execution)

    def _report_results(self, execution):
        scheduler = execution.scheduler
        if execution.has_timed_out:
            execution.has_timed_out = False
            scheduler.on_timeout()
        results, execution.results = execution.results, {}
        actions = scheduler.on_results(results, history_is_long=execution.history_length > self._max_history)
        if actions is None:
            return
        for action in actions:
            self._perform(execution, action)
        execution.problem = scheduler.problem
        for child in scheduler.take_children_to_notify():
            if not self.signal(child.run, WAKE_SIGNAL, None):
                self.start(child.run, child.uid)
        if parent := scheduler.take_parent_to_wake():
            self.signal(parent, WAKE_SIGNAL, Signal(id=execution.run))

    def _perform(self, execution, action):
        execution.history_length += 1
        if isinstance(action, SetTimer):
            execution.deadline = action if action.at_ms else None
            if action.at_ms:
                left_s = max(action.at_ms - self.now_ms(), 0) / 1000
                self._soon(self._fire_deadline, execution, action, after_s=left_s)
        elif isinstance(action, StartActivity):
            execution.activities[action.id] = activity = Activity(execution, action, self._process.time())
            self._soon(self._dispatch, activity, 1)
        elif activity := execution.activities.get(action.id):
            activity.is_cancel_requested = True
            activity.is_abandoned = isinstance(action, AbandonActivity)
            if not activity.worker:
                self._end(activity, ActivityLost())
        elif isinstance(action, AbandonActivity):
            execution.results.pop(action.id, None)

    def _end(self, activity, result):
        execution = activity.execution
        del execution.activities[activity.request.id]
        if not activity.is_abandoned:
            execution.results[activity.request.id] = result
            self._want_task(execution)

    def _dispatch(self, activity, attempt):
        if not activity.is_pending or activity.attempt != attempt:
            return
        # The open poll of a worker that is frozen or cut off can swallow a task.
        polling = [each for each in self._world.workers if each.is_responsive or each.swallows_task()]
        if self.is_down or not polling:
            self._soon(self._dispatch, activity, attempt, after_s=1)
            return
        activity.worker, activity.retry_s = self._random.choice(polling), 0.0
        activity.started_s = activity.heartbeat_s = self._process.time()
        if self.tasks_to_delay and activity.request.kind != "checkpoint":
            self.tasks_to_delay -= 1
            self._world.count("late task")
            self._world.say(f"`{activity.request.summary}` of {activity.execution.run} reaches its worker too late")
            late_s = activity.request.heartbeat_timeout_s + 0.25 + self._world.duration_s() / 2
            self._process.call_later(late_s, activity.worker.receive, activity, attempt, self.now_ms())
        else:
            activity.worker.receive(activity, attempt, self.now_ms())
        self._process.call_later(activity.request.heartbeat_timeout_s, self._check_heartbeat, activity, attempt)

    def is_current(self, activity, attempt):
        return activity.is_pending and activity.attempt == attempt

    def _check_heartbeat(self, activity, attempt):
        if not self.is_current(activity, attempt):
            return
        left_s = activity.heartbeat_s + activity.request.heartbeat_timeout_s - self._process.time()
        if left_s > 0.001:
            self._process.call_later(left_s, self._check_heartbeat, activity, attempt)
        else:
            self.retry(activity, attempt, "", "The heartbeat timed out.")

    def heartbeat(self, activity, attempt, reports):
        """Return whether the worker is to go on with the attempt."""
        if not self.is_current(activity, attempt):
            return False
        activity.heartbeat_s, activity.reports = self._process.time(), reports
        return not activity.is_cancel_requested

    def complete(self, activity, attempt, result: Cursor | ActivityFailed):
        if self.is_current(activity, attempt):
            activity.completed_attempt = attempt
            self._end(activity, result)

    def retry(self, activity, attempt, type, message, *, at_once=False):
        if not self.is_current(activity, attempt):
            return
        if activity.is_cancel_requested:
            self._end(activity, ActivityLost())
            return
        delay_s = 0.001 if at_once else min(0.2 * math.pow(2, min(attempt, 9) - 1), 5)
        activity.attempt, activity.worker, activity.failure = attempt + 1, None, (type, message)
        activity.retry_s = self._process.time() + delay_s
        self._soon(self._dispatch, activity, attempt + 1, after_s=delay_s)
