"""What is worth a notice, how one is kept until Temporal has it, and what the receiver is sent. All of it blocks."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import to_json

from outlast.connection import workflow_link
from outlast.core.base import Value
from outlast.core.change import Change
from outlast.core.events import Event, timestamp
from outlast.core.reasons import Reason
from outlast.core.receipts import Receipt
from outlast.core.record import RunRecord
from outlast.core.text import clip
from outlast.errors import DamagedError
from outlast.store.base import Store
from outlast.store.journal import now_ms
from outlast.store.receipt_views import status_of
from outlast.store.receipts import StoredReceipts
from outlast.store.runs import StoredRun

NoticeType = Literal["run.needs_input", "run.stalled", "run.ended", "receipt.uncertain"]
_MAX_TEXT_CHARS = 4000
_FROM_EVENT = ("turn", "kind", "call", "tool", "step", "status", "reason")


class Notice(Value):
    """One notice. It goes into Temporal's history, so it names its event and holds none of the conversation."""

    id: str
    type: NoticeType
    at: str
    run: str
    uid: str
    facts: dict[str, Any] = {}
    version: int = 0
    seq: int = 0


def _id(*parts: object) -> str:
    return "msg_" + hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def stalled(record: RunRecord, facts: dict[str, Any]) -> Notice:
    """Make the notice for a stalled step. Its id is the same whether a worker sees the stall or the log records it."""
    return Notice(
        id=_id(record.uid, facts["step"]),
        type="run.stalled",
        at=timestamp(now_ms()),
        run=record.run,
        uid=record.uid,
        facts=facts | {"reason": "stalled"},
    )


def parked(run: str, uid: str, execution: str, problem: str) -> Notice:
    facts = {"reason": "parked", "detail": problem}
    return Notice(
        id=_id(uid, execution, problem), type="run.stalled", at=timestamp(now_ms()), run=run, uid=uid, facts=facts
    )


def uncertain(receipt: Receipt) -> Notice:
    status = status_of(receipt)
    facts = status.model_dump(mode="json", include={"id", "name", "workflow", "workflow_run", "namespace", "reason"})
    facts["link"] = workflow_link(status.namespace, status.workflow)
    at = timestamp(receipt.changed_ms)
    return Notice(id=_id(status.id), type="receipt.uncertain", at=at, run=status.workflow, uid=receipt.id, facts=facts)


def _type_of(event: Event, record: RunRecord) -> NoticeType | None:
    if event.type == "step.ended" and event.reason == Reason.STALLED:
        return "run.stalled"
    if record.parent:  # Its questions are in its parent's log too, and its end is only a step there.
        return None
    if event.type == "input.requested" and event.kind != "pause":
        return "run.needs_input"
    return "run.ended" if event.type == "turn.ended" else None


def _marks(record: RunRecord) -> str:
    return f"{record.uid}/notice/"


def needs_notice(change: Change) -> bool:
    return any(_type_of(event, change.record) for event in change.events)


def mark(stored: StoredRun, version: int) -> None:
    """Store a mark that this version calls for a notice. If another writer wins the version, the mark is harmless."""
    stored.store.create(f"{_marks(stored.record)}{version}", b"")


def marked(stored: StoredRun, up_to: int) -> tuple[list[str], list[Notice]]:
    """Return the keys of the marks up to version `up_to`, whose checkpoints exist, and their notices."""
    record = stored.record
    prefix = _marks(record)
    all_versions = (int(key.removeprefix(prefix)) for key in stored.store.keys(prefix))
    versions = sorted(version for version in all_versions if version <= up_to)
    notices = []
    for version in versions:
        for event in _events(stored, version):
            if kind := _type_of(event, record):
                notices.append(
                    Notice(
                        id=_id(record.uid, event.step if event.type == "step.ended" else event.seq),
                        type=kind,
                        at=event.at,
                        run=record.run,
                        uid=record.uid,
                        facts={name: value for name in _FROM_EVENT if (value := getattr(event, name))},
                        version=version,
                        seq=event.seq,
                    )
                )
    return [f"{prefix}{version}" for version in versions], notices


def _events(stored: StoredRun, version: int) -> Iterable[Event]:
    with suppress(DamagedError):
        for checkpoint in stored.checkpoints.between(version - 1, version):
            return checkpoint.events(stored.record)
    return ()


def body_of(notice: Notice, store: Store, *, private: bool) -> bytes:
    """Return the JSON to post. If the run has since been deleted or damaged, it has only what the notice holds."""
    data = dict(notice.facts)
    with suppress(DamagedError):
        (_add_receipt if notice.type == "receipt.uncertain" else _add_run)(data, notice, store, private)
    return to_json({"type": notice.type, "timestamp": notice.at, "data": data}, inf_nan_mode="null")


def _add_run(data: dict[str, Any], notice: Notice, store: Store, private: bool) -> None:
    data["run"] = notice.run
    if (stored := StoredRun.find(store, notice.run)) and (record := stored.record).uid == notice.uid:
        data |= {"agent": record.agent, "labels": record.labels, "parent": record.parent and record.parent.run}
        for event in _events(stored, notice.version) if notice.version and not private else ():
            if event.seq == notice.seq:
                data["event"] = _clipped(event.plain())


def _add_receipt(data: dict[str, Any], notice: Notice, store: Store, private: bool) -> None:
    if not private and (receipt := StoredReceipts(store, now_ms, lambda _: "unknown").read(notice.uid)):
        data |= status_of(receipt).model_dump(mode="json", include={"arguments", "key", "detail"})


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _clipped(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_clipped(each) for each in value]
    return clip(value, _MAX_TEXT_CHARS) if isinstance(value, str) else value
