"""Reading what a run did after one of its checkpoints."""

from outlast.core.delta import Delta
from outlast.core.events import Write
from outlast.core.restoring import Since, result_in
from outlast.core.spec import CONVERSATION
from outlast.core.state import State
from outlast.store.runs import StoredRun

_SETTLED = {"done": "completed", "failed": "failed"}


def read_since(stored: StoredRun, state: State, last: int) -> Since:
    since, writes, awaited = Since(), dict[str, Write](), set(state.calls)
    for each in stored.checkpoints.between(state.version, last, since.damaged):
        if awaited:
            _take_results(since, awaited, Delta.model_validate_json(each.delta_json))
        for event in each.events(stored.record):
            call = event.call or ""
            if event.type == "step.started" and event.effect in ("write", "idempotent"):
                named = {"call": call, "tool": event.tool, "arguments": event.arguments or {}}
                writes[call] = Write.model_validate(named | {"status": "uncertain", "version": each.header.version})
            elif call in writes and (status := _SETTLED.get(event.decision or "", event.status)):
                writes[call] = writes[call].model_copy(update={"status": status})
    since.writes = list(writes.values())
    return since


def _take_results(since: Since, awaited: set[str], delta: Delta) -> None:
    """A result that was sent to a region is there under its call's id."""
    for region, splice in delta.regions.items():
        for entry in splice.entries if splice else ():
            call = result.call if (result := result_in(entry)) else entry.key if region != CONVERSATION else ""
            if call in awaited:
                since.results.setdefault(call, []).append((region, entry))
    awaited -= since.results.keys()
    position = delta.head.get("position") or {}
    since.taints |= {region: taint for region, taint in (position.get("region_taints") or {}).items() if taint}
    since.has_cut_output |= bool(position.get("has_cut_output"))
