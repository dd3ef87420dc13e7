"""Reading what a run did after one of its checkpoints."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from outlast.checkpoints.moments import events_back
from outlast.checkpoints.references import children_of
from outlast.core.delta import Delta
from outlast.core.events import Event, InputResolved, OutcomeLate, StepEnded, StepStarted, Write
from outlast.core.reasons import Reason
from outlast.core.restore import Since, result_in
from outlast.core.settings import highest
from outlast.core.spec import CONVERSATION
from outlast.core.state import State
from outlast.store.runs import StoredRun

_SETTLED = {"done": "completed", "failed": "failed"}
_FILE_TOOLS = ("write_file", "edit_file")


class LaterWrites:
    """The writes whose effects a checkpoint does not hold: those under way at it, and those that it is then given."""

    def __init__(self, stored: StoredRun, version: int, *, has_harness: bool) -> None:
        self._writes: dict[str, Write] = {}
        round_so_far = []
        for at, event in events_back(stored, version):
            # A model is not asked while a call is open, but a harness may reply at any time.
            is_reply = event.type == "step.ended" and event.kind == "model_call" and not has_harness
            if is_reply or event.type in ("turn.started", "turn.ended", "run.restored"):
                break
            round_so_far.append((event, at))
        for event, at in reversed(round_so_far):
            self.take(event, at)
        self.known_calls = {getattr(event, "call", None) for event, _ in round_so_far}
        """The calls of the checkpoint's last reply that had begun, or been asked about."""
        self._writes = {call: write for call, write in self._writes.items() if write.status == "uncertain"}

    def take(self, event: Event, version: int) -> None:
        if not isinstance(event, StepStarted | StepEnded | InputResolved | OutcomeLate):
            return
        call = event.call or ""
        if event.type == "step.started" and event.effect in ("write", "idempotent"):
            named = {"call": call, "tool": event.tool, "arguments": event.arguments or {}, "child": event.child}
            self._writes[call] = Write.model_validate(named | {"status": "uncertain", "version": version})
        elif call in self._writes and (status := _status_at(event)):
            self._writes[call] = self._writes[call].model_copy(update={"status": status})

    def writes(self) -> list[Write]:
        return list(self._writes.values())


def undone_by(writes: Iterable[Write], workspace: Path, put_back: Collection[str]) -> set[str]:
    """Return the calls that did nothing but write a file that is `put_back`, which is relative to the workspace."""
    paths = {os.path.join(workspace, path) for path in put_back}
    return {
        each.call
        for each in writes
        if each.tool in _FILE_TOOLS
        and isinstance(each.arguments, dict)
        and os.path.normpath(workspace / str(each.arguments.get("path"))) in paths
    }


def read_since(stored: StoredRun, state: State, last: int) -> Since:
    """Collect the writes, results and taints of the checkpoints after `state`, up to version `last`."""
    since, later = Since(), LaterWrites(stored, state.version, has_harness=state.has_harness)
    awaited = {*state.calls, *state.children}
    for each in stored.checkpoints.between(state.version, last, since.damaged):
        if awaited:
            _take_results(since, awaited, Delta.model_validate_json(each.delta_json))
        since.shown = highest(since.shown, each.header.summary.taint)
        for event in each.events(stored.record):
            later.take(event, each.header.version)
            if event.type == "step.ended" and (call := event.call or "") in awaited and call not in state.calls:
                awaited.remove(call)
                if event.reason != Reason.DAMAGED:
                    since.items[call] = event
    since.writes = later.writes()
    if since.damaged and state.head.turn and state.head.turn.visit.fan:
        since.items_begun = _items_begun(stored, state.version)
    return since


def _status_at(event: Event) -> str | None:
    """Return what an event says has become of its call, if it says anything."""
    if isinstance(event, InputResolved):
        return _SETTLED.get(event.decision)
    return event.status if isinstance(event, StepEnded | OutcomeLate) else None


def _items_begun(stored: StoredRun, after: int) -> int:
    """Count the fan-out items begun after version `after`. Each child's id holds the version that named it."""
    found = (re.search(r"\.f([0-9]+)-[0-9]+-[0-9a-f]+$", child.record.run) for child in children_of(stored))
    return sum(int(match[1]) > after for match in found if match)


def _take_results(since: Since, awaited: set[str], delta: Delta) -> None:
    """Add the awaited calls' results in `delta`, and its taints, to `since`.

    A result that was sent to a region is stored there under its call's id.
    """
    for region, splice in delta.regions.items():
        for entry in splice.entries if splice else ():
            if result := result_in(entry):
                call = result.call
            elif region == CONVERSATION:
                call = ""
            else:
                call = entry.key
            if call in awaited:
                since.results.setdefault(call, []).append((region, entry))
    awaited -= since.results.keys()
    position = delta.head.get("position") or {}
    for region, taint in (position.get("region_taints") or {}).items():
        since.taints[region] = highest(since.taints.get(region, "public"), taint or "public")
    since.has_cut_output |= bool(position.get("has_cut_output"))
