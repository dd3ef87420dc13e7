"""The list of a run's checkpoints, with what each did, and the space that they take."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from outlast.core.base import Result
from outlast.core.cursor import call_label
from outlast.core.events import Event, StepEnded, StepStarted, timestamp
from outlast.core.reasons import Reason
from outlast.core.spec import Checkpointing
from outlast.core.summary import TaskProgress
from outlast.core.text import one_line
from outlast.store.bulk import size_of
from outlast.store.checkpoints import sealed_full
from outlast.store.envelope import BrokenError, checksum, is_compressed
from outlast.store.layout import number_in
from outlast.store.runs import StoredRun

_LINE_CHARS = 160
_LABEL_CHARS = 70
_SAMPLES = 8
_LOOK_BACK = 300
"""How far before a page a call's start is looked for. Only its start has its arguments."""


class CheckpointInfo(Result):
    version: int
    type: Literal["full", "incremental"]
    base_version: int | None
    """What an incremental checkpoint applies to. At the start of a fork, it is a version of the other run."""
    key: str
    size_bytes: int
    compressed: bool
    checksum: str
    """The SHA-256 of its plain bytes."""
    created_at: str
    task_progress: TaskProgress
    turn: int
    stage: str
    did: str


def list_checkpoints(stored: StoredRun, before: int | None = None, limit: int | None = None) -> list[CheckpointInfo]:
    """List the restorable checkpoints, oldest first. A damaged one is left out; `verify` names it."""
    checkpoints, layout = stored.checkpoints, stored.checkpoints.layout
    last = min(checkpoints.newest_version(), 10**9 if before is None else before - 1)
    first = max(layout.floor(), last - limit + 1 if limit else 1)
    fulls = {number_in(key) for key in stored.store.keys(layout.fulls)}
    found = []
    labels: dict[str | None, str] = {}
    for each in checkpoints.between(max(first - 1 - _LOOK_BACK, 0), last, []):
        header, version = each.header, each.header.version
        did = one_line("; ".join(_describe_events(each.events(stored.record), labels)) or "no step", _LINE_CHARS)
        if version < first:
            continue
        full = stored.store.get([layout.full(version)])[0] if version in fulls else None
        if full or version == 1:
            base = None
        elif header.base:
            base = header.base.version
        else:
            base = version - 1
        found.append(
            CheckpointInfo(
                version=version,
                type="incremental" if base else "full",
                base_version=base,
                key=layout.full(version) if full else layout.incremental(version),
                size_bytes=len(full) if full else each.size_bytes,
                compressed=is_compressed(full) if full else each.is_compressed,
                checksum=checksum(full) if full else each.checksum,
                created_at=timestamp(header.at_ms),
                task_progress=header.summary.tasks,
                turn=header.summary.turn,
                stage=header.summary.stage,
                did=did,
            )
        )
    return found


def _describe_events(events: Sequence[Event], labels: dict[str | None, str]) -> list[str]:
    """Return a phrase for each event of one checkpoint. `labels` carries the calls' labels on to later checkpoints."""
    phrases = []
    unasked = {event.call for event in events if event.type == "input.resolved" and event.by == "--yes"}
    for event in events:
        if event.type == "step.started" and event.tool:
            labels[event.step] = call_label(event.tool, event.arguments, _LABEL_CHARS)
        what = ""
        if isinstance(event, StepStarted | StepEnded):
            what = labels.get(event.step) or event.tool or event.kind.replace("_", " ")
        match event.type:
            case "turn.started":
                text = event.messages[0].text if event.messages else ""
                phrases.append(f"turn {event.turn} began" + (f": {one_line(text, _LABEL_CHARS)}" if text else ""))
            case "turn.ended":
                phrases.append(f"turn {event.turn} {event.status}")
            case "step.started" if not any(end.type == "step.ended" and end.step == event.step for end in events):
                phrases.append(f"started {what}")
            case "step.ended" if event.kind == "model_call" and event.status == "completed":
                phrases.append("replied" + (f": {one_line(event.text, _LABEL_CHARS)}" if event.text else ""))
            case "step.ended":
                phrases.append(f"{event.status} {what}")
            case "stage.entered":
                phrases.append(f"entered {event.stage}")
            case "input.requested" | "input.resolved" if event.call in unasked:
                pass
            case "input.requested" if event.reason != Reason.RESTORED:
                phrases.append("paused" if event.kind == "pause" else f"asked a person ({event.kind})")
            case "input.resolved":
                phrases.append(f"{event.decision} {event.tool or ''}".strip())
            case "wait.started" if event.kind == "result":
                phrases.append(f"deferred {event.tool}")
            case "wait.ended" if event.kind == "backoff":
                phrases.append("ended a backoff")
            case "run.restored":
                restored = event.restored
                verb = f"forked from {restored.origin} at" if restored.origin else "restored to"
                phrases.append(f"{verb} {restored.restored_from}" + (" with files" if restored.files else ""))
            case "command.failed":
                phrases.append(f"refused {event.command_type}")
            case "outcome.late":
                phrases.append(f"late outcome of {event.tool}")
    return phrases


def space(stored: StoredRun) -> tuple[int, int]:
    """Return the bytes that the restorable checkpoints take, and an estimate of what a full one at each version would.

    The estimate is interpolated between a few full ones that are made for the purpose.
    """
    checkpoints, layout = stored.checkpoints, stored.checkpoints.layout
    first, last = layout.floor(), checkpoints.newest_version()
    stored_bytes = sum(len(sealed or b"") for _, _, sealed in checkpoints.read(first - 1, last))
    stored_bytes += size_of(stored.store, stored.store.keys(layout.fulls))
    sizes = []
    for version in sorted({first + (last - first) * at // (_SAMPLES - 1) for at in range(_SAMPLES)}) if last else ():
        try:
            sizes.append((version, len(sealed_full(checkpoints.load_at(version), Checkpointing().compression))))
        except BrokenError:
            continue
    between = sum((end - start) * (was + now) + now - was for (start, was), (end, now) in pairwise(sizes)) // 2
    return stored_bytes, between + (sizes[0][1] if sizes else 0)
