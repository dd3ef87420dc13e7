"""The receipts of activities in the store. Every method blocks.

    receipt/ID/v/N             Version N, whole. The newest sorts first, and only one writer can create the next.
    receipt/ID/alive/TIME      Empty. The last sign of life of an attempt that takes long.
    receipts/open/ID/N         The time. From version N on, the receipt may be running or uncertain.
    receipts/kept/TIME-RANDOM  The ids of receipts that were closed, and may expire at that time.
    receipts/store             This store's random id.

A receipt always has an `open` or a `kept` key, so it can be found without listing them all.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from outlast.core.receipts import Receipt, judged
from outlast.incarnations import Fate
from outlast.store.base import Store
from outlast.store.envelope import seal, unseal
from outlast.store.layout import newest_first

Rule = Callable[[Receipt], Receipt | None]
_OPEN, _KEPT, _STORE_ID = "receipts/open/", "receipts/kept/", "receipts/store"
_BATCHES_AT_ONCE = 20


class StoredReceipts:
    def __init__(self, store: Store, clock_ms: Callable[[], int], fate: Callable[[str], Fate]) -> None:
        self.store, self.now_ms, self._fate = store, clock_ms, fate

    def store_id(self) -> str:
        self.store.create(_STORE_ID, seal(secrets.token_hex(8).encode()))
        return unseal(_STORE_ID, self.store.get([_STORE_ID])[0]).decode()

    def read(self, id: str) -> Receipt | None:
        while keys := self.store.keys(f"receipt/{id}/v/", 1):
            if (sealed := self.store.get(keys)[0]) is not None:  # It may have expired since the listing.
                return Receipt.model_validate_json(unseal(keys[0], sealed))
        return None

    def change(self, known: Receipt, rule: Rule, *, is_fresh: bool = False) -> Receipt:
        """Apply `rule` to the newest version and store the result. Return the receipt as it then stands.

        `known` stands for a receipt that the store lacks, if its version is 0. With `is_fresh`, it has just been read.
        """
        receipt = known if is_fresh else self.read(known.id) or _blank(known)
        while (changed := rule(receipt)) is not None:
            changed = changed.but(version=receipt.version + 1, changed_ms=self.now_ms())
            if self._create(receipt, changed):
                return changed
            receipt = self.read(known.id) or _blank(known)
        return receipt

    def _create(self, before: Receipt, after: Receipt) -> bool:
        if not before.version or (after.is_open and not before.is_open):
            self.store.create(f"{_OPEN}{after.id}/{after.version}", seal(str(after.changed_ms).encode()))
        key, sealed = _key(after.id, after.version), seal(after.dump())
        if not self.store.create(key, sealed) and self.store.get([key])[0] != sealed:
            return False
        # Expiry frees keys, so the version that this one follows may have gone, and another have begun anew.
        if before.version and not before.is_open and not self._holds(before):
            self.store.delete([key])
            return False
        return True

    def _holds(self, receipt: Receipt) -> bool:
        key = _key(receipt.id, receipt.version)
        sealed = self.store.get([key])[0]
        return sealed is not None and Receipt.model_validate_json(unseal(key, sealed)) == receipt

    def note_alive(self, id: str) -> None:
        prefix = f"receipt/{id}/alive/"
        self.store.create(key := f"{prefix}{self.now_ms()}", seal(b""))
        self.store.delete([each for each in self.store.keys(prefix) if each != key])

    def judge(self, receipt: Receipt) -> Receipt:
        """Return an open receipt as it stands by now, with nothing stored."""
        if receipt.attempt is None or not receipt.is_open:
            return receipt
        now_ms, is_dead = self.now_ms(), self._fate(receipt.attempt.incarnation) == "dead"
        signs = (int(key.rpartition("/")[2]) for key in self.store.keys(f"receipt/{receipt.id}/alive/"))
        return judged(receipt, is_dead=is_dead, alive_ms=max(signs, default=0), now_ms=now_ms)

    def maybe_open(self) -> dict[str, list[str]]:
        """Return the keys of the `open` marks, by receipt."""
        marks: dict[str, list[str]] = {}
        for key in self.store.keys(_OPEN):
            marks.setdefault(key.split("/")[2], []).append(key)
        return marks

    def spent_marks(self, marks: list[str], receipt: Receipt | None, older_than_ms: int) -> list[str]:
        """Return the marks that a closed receipt no longer needs. A later one is a writer's, unless it is very old."""
        version = receipt.version if receipt else 0
        later = [key for key in marks if int(key.rpartition("/")[2]) > version]
        times = zip(later, self.store.get(later) if later else (), strict=True)
        abandoned = [key for key, sealed in times if sealed and int(unseal(key, sealed)) < older_than_ms]
        return [key for key in marks if key not in later] + abandoned

    def keep_until(self, ids: Iterable[str], until_ms: int) -> None:
        self.store.create(f"{_KEPT}{until_ms:014d}-{secrets.token_hex(4)}", seal(json.dumps(list(ids)).encode()))

    def due_to_expire(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the key and the ids of each of the oldest batches whose time has come."""
        now = f"{_KEPT}{self.now_ms():014d}"
        for key in takewhile(lambda key: key < now, self.store.keys(_KEPT, _BATCHES_AT_ONCE)):
            if (sealed := self.store.get([key])[0]) is not None:
                yield key, json.loads(unseal(key, sealed))

    def erase(self, receipt: Receipt) -> None:
        """Remove the versions up to this one, the oldest first, so that a reader never finds an earlier state."""
        self.store.delete(self.store.keys(f"receipt/{receipt.id}/alive/"))
        self.store.delete([_key(receipt.id, version) for version in range(1, receipt.version)])
        self.store.delete([_key(receipt.id, receipt.version)])


def _key(id: str, version: int) -> str:
    return f"receipt/{id}/v/{newest_first(version)}"


def _blank(receipt: Receipt) -> Receipt:
    return Receipt(id=receipt.id, first_caller=receipt.first_caller, keep_ms=receipt.keep_ms)
