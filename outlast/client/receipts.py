"""The methods of `Client` that list and settle the receipts of activities. They need no worker and no server."""

import re
import secrets
from typing import Any, get_args

from outlast.client.backend import Backend
from outlast.connection import whoami, workflow_link
from outlast.core.base import MIB
from outlast.core.receipts import Outcome, Receipt, Settlement, Verdict, decided
from outlast.core.text import clean, clip, one_line
from outlast.errors import ConflictError, UnknownRunError, UsageError
from outlast.home import home
from outlast.incarnations import Incarnations
from outlast.store.base import off_loop
from outlast.store.receipt_views import ReceiptStatus, result_text, status_of, uncertain_in
from outlast.store.receipts import StoredReceipts

_MAX_RESULT_BYTES = MIB
_MAX_WHY_CHARS = 4000


def stored_receipts(backend: Backend) -> StoredReceipts:
    return StoredReceipts(backend.store, backend.now_ms, Incarnations(home()).fate)


def uncertain_receipts(backend: Backend) -> list[ReceiptStatus]:
    """This blocks."""
    found = sorted(map(status_of, uncertain_in(stored_receipts(backend))), key=lambda each: (each.started_at, each.id))
    return list(map(_linked, found))


def _linked(status: ReceiptStatus) -> ReceiptStatus:
    return status.model_copy(update={"link": workflow_link(status.namespace, status.workflow)})


class ReceiptMethods:
    _backend: Backend

    async def receipts(self) -> list[ReceiptStatus]:
        """List the uncertain receipts of activities, the oldest first."""
        return await off_loop(uncertain_receipts, self._backend)

    async def receipt(self, id: str) -> ReceiptStatus:
        """Return how a receipt stands, and who has settled it."""
        stored = stored_receipts(self._backend)

        def read() -> ReceiptStatus:
            receipt, attempts = _find(stored, id)
            return _linked(status_of(stored.judge(receipt), attempts))

        return await off_loop(read)

    async def resolve_receipt(
        self,
        id: str,
        outcome: Verdict,
        *,
        result: Any = None,
        why: str = "",
        by: str | None = None,
        command_id: str | None = None,
    ) -> ReceiptStatus:
        """Settle an uncertain receipt: the call took effect, it did not, or it is to be run again.

        `result` is what the call returned, as JSON values. A second verdict raises `ConflictError`.
        """
        if outcome not in get_args(Verdict):
            raise UsageError('`outcome` must be "done", "failed" or "retry".')
        if result is not None and outcome != "done":
            raise UsageError("Only a call that took effect has a result. Give the reason for a failure as `why`.")
        settlement = Settlement(
            verdict=outcome,
            by=clip(clean(by or whoami()), _MAX_WHY_CHARS),
            why=clip(clean(why), _MAX_WHY_CHARS),
            command=command_id or secrets.token_hex(8),
            at_ms=self._backend.now_ms(),
        )
        return _linked(await off_loop(_resolve, stored_receipts(self._backend), id, settlement, result))


def _find(stored: StoredReceipts, id: str) -> tuple[Receipt, int]:
    parts = re.fullmatch(r"([0-9a-f]{24})(?:\.([0-9]{1,9}))?", str(id).strip().lower())
    receipt = stored.read(parts[1]) if parts else None
    if not parts or receipt is None or not 0 < int(parts[2] or 1) <= receipt.attempts:
        raise UnknownRunError(
            f"There is no receipt {one_line(str(id), 60)}. `outlast receipts` lists the uncertain ones."
        )
    return receipt, int(parts[2] or receipt.attempts)


def _resolve(stored: StoredReceipts, id: str, settlement: Settlement, result: Any) -> ReceiptStatus:
    receipt, attempts = _find(stored, id)

    def rule(latest: Receipt) -> Receipt | None:
        latest = stored.judge(latest)
        if latest.call is None or latest.attempts != attempts or latest.state != "uncertain":
            return None
        text = f"The call did not take effect, as a person confirmed. {settlement.why}".strip()
        if settlement.verdict == "done" and len(text := result_text(latest.call, result)) > _MAX_RESULT_BYTES:
            raise UsageError("A result may hold 1 MiB.")
        return decided(latest, settlement, Outcome(text=text))

    status = status_of(stored.change(receipt, rule, is_fresh=True), attempts)
    if status.settled and (status.settled.command, status.settled.verdict) == (settlement.command, settlement.verdict):
        return status
    why = f"{status.settled.by} has settled it as {status.settled.verdict}" if status.settled else "it is not uncertain"
    raise ConflictError(f"Cannot settle the receipt {status.id} of {status.name}: {why}. Its state is {status.state}.")
