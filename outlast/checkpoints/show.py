"""A run's state at one checkpoint, and the difference between two, as people read them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from outlast import snapshots
from outlast.checkpoints.later_writes import read_since
from outlast.core.base import Result, Value
from outlast.core.content import ToolResult, Usage, attachments_of
from outlast.core.cursor import call_label
from outlast.core.events import Write, shown_arguments
from outlast.core.regions import budget_of
from outlast.core.restore import result_in
from outlast.core.settings import Taint
from outlast.core.spec import CONVERSATION, AgentSpec
from outlast.core.state import ITEMS, REGION_MESSAGES, SET_ASIDE, Entry, State
from outlast.core.summary import checklist_items
from outlast.store.runs import StoredRun

TaskStatus = Literal["open", "running", "completed", "failed"]


class Task(Value):
    task: str
    status: TaskStatus
    call: str | None = None


class ShownCall(Value):
    call: str
    tool: str
    arguments: dict[str, Any] | str


class ShownEntry(Value):
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ShownCall, ...]
    answers: str | None
    """For a tool's result, its call."""
    attachments: tuple[str, ...]
    key: str
    tokens: int
    taint: Taint
    done: bool


class ShownRegion(Value):
    name: str
    kind: str
    tokens: int
    max_tokens: int | None
    taint: Taint
    entries: tuple[ShownEntry, ...]


class Shown(Result):
    run: str
    version: int
    turn: int
    stage: str
    iteration: int
    usage: Usage
    spent: Usage
    """What budgets count. Unlike `usage`, a restore does not rewind it."""
    tool_calls: int
    taint: Taint
    has_files: bool
    window: int | None
    """The model's window in tokens, once it has been called."""
    tasks: tuple[Task, ...]
    regions: tuple[ShownRegion, ...]


class TaskChange(Value):
    task: str
    before: TaskStatus | None
    after: TaskStatus | None


class RegionChange(Value):
    name: str
    added: tuple[ShownEntry, ...]
    removed: tuple[ShownEntry, ...]


class Difference(Result):
    """From checkpoint `since` to checkpoint `at`. Each pair is the value at the one, then at the other."""

    run: str
    since: int
    at: int
    stage: tuple[str, str]
    iteration: tuple[int, int]
    usage: tuple[Usage, Usage]
    tool_calls: tuple[int, int]
    tasks: tuple[TaskChange, ...]
    regions: tuple[RegionChange, ...]
    files: dict[str, Literal["added", "changed", "removed"]]
    writes: tuple[Write, ...]
    """Dispatched between the two, or under way at the first."""


def show(stored: StoredRun, version: int, *, whole: bool = True) -> Shown:
    return show_state(stored, stored.checkpoints.load_at(version).state, whole=whole)


def show_state(stored: StoredRun, state: State, *, whole: bool = True) -> Shown:
    """Describe a state. With `whole=False`, leave out the entries and tasks, which grow with the run."""
    head, position = state.head, state.head.position
    spec = stored.spec(position.spec) if position.spec else AgentSpec(name="", models=())
    regions = []
    for name, entries in _regions(state).items():
        region = spec.region(name)
        regions.append(
            ShownRegion(
                name=name,
                kind="checklist" if name == ITEMS else region.kind,
                tokens=sum(entry.tokens for entry in entries),
                max_tokens=budget_of(region, state.window, 0 if name in (CONVERSATION, ITEMS) else None) or None,
                taint=position.region_taints.get(name, "public"),
                entries=tuple(map(_shown, entries)) if whole else (),
            )
        )
    return Shown(
        run=stored.record.run,
        version=state.version,
        turn=head.turns,
        **{name: getattr(position, name) for name in ("stage", "iteration", "usage", "tool_calls", "taint")},
        spent=head.spent,
        has_files=bool(position.files),
        window=state.window or None,
        tasks=tuple(_tasks(state).values()) if whole else (),
        regions=tuple(regions),
    )


def _regions(state: State) -> dict[str, tuple[Entry, ...]]:
    return {name: entries for name, entries in state.regions.items() if name not in (REGION_MESSAGES, SET_ASIDE)}


def _shown(entry: Entry) -> ShownEntry:
    message, result = entry.message, result_in(entry)
    calls = (
        ShownCall(call=each.id, tool=each.name, arguments=shown_arguments(each.arguments)) for each in message.calls
    )
    return ShownEntry(
        role=message.role,
        text=message.text,
        calls=tuple(calls),
        answers=result.call if result else None,
        attachments=attachments_of(result.content if result else message.parts),
        **{name: getattr(entry, name) for name in ("key", "tokens", "taint", "done")},
    )


def _tasks(state: State) -> dict[tuple[str, int], Task]:
    """Return the checklist's items, or if there are none, the tool calls that are still in the context.

    Each key identifies its task from one checkpoint to another.
    """
    tasks, seen = dict[tuple[str, int], Task](), Counter[str]()
    for item in checklist_items(state):
        text = item.message.text
        seen[text] += 1
        tasks[text, seen[text]] = Task(task=text, status="completed" if item.done else "open")
    if tasks:
        return tasks
    results = {result.call: result for entry in state.conversation if (result := result_in(entry))}
    for call in (call for entry in state.conversation for call in entry.message.calls):
        label = call_label(call.name, shown_arguments(call.arguments), 120)
        tasks[call.id, 0] = Task(task=label, status=_status(results.get(call.id)), call=call.id)
    return tasks


def _status(result: ToolResult | None) -> TaskStatus:
    if result is None:
        return "running"
    return "failed" if result.is_error else "completed"


def diff(stored: StoredRun, since: int, at: int) -> Difference:
    old, new = (stored.checkpoints.load_at(version).state for version in (since, at))
    was, now = old.head.position, new.head.position
    old_tasks, new_tasks = _tasks(old), _tasks(new)
    tasks = []
    for key, task in (old_tasks | new_tasks).items():
        before, after = (each[key].status if key in each else None for each in (old_tasks, new_tasks))
        if before != after:
            tasks.append(TaskChange(task=task.task, before=before, after=after))
    regions = []
    for name in _regions(old) | _regions(new):
        held, holds = old.regions.get(name, ()), new.regions.get(name, ())
        change = RegionChange(name=name, added=_without(holds, held), removed=_without(held, holds))
        if change.added or change.removed:
            regions.append(change)
    return Difference(
        run=stored.record.run,
        since=since,
        at=at,
        **{name: (getattr(was, name), getattr(now, name)) for name in ("stage", "iteration", "usage", "tool_calls")},
        tasks=tuple(tasks),
        regions=tuple(regions),
        files=snapshots.changes(stored.store, stored.record, was.files, now.files) if was.files and now.files else {},
        writes=tuple(read_since(stored, old if since <= at else new, max(since, at)).writes),
    )


def _without(entries: Sequence[Entry], others: Sequence[Entry]) -> tuple[ShownEntry, ...]:
    """Return the entries that `others` lacks. Equal entries are matched one for one."""
    unmatched = Counter((entry.key, entry.done, entry.message.dump()) for entry in others)
    left = []
    for entry in entries:
        key = (entry.key, entry.done, entry.message.dump())
        unmatched[key] -= 1
        if unmatched[key] < 0:
            left.append(_shown(entry))
    return tuple(left)
