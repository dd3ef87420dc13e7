"""What the store holds for results that come later: which command gives a call its result, and the callbacks' key."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence

from outlast.core.base import Value
from outlast.core.commands import Complete
from outlast.core.events import Waiting
from outlast.store.envelope import seal, unseal
from outlast.store.runs import StoredRun, first_stored


class ResultClaim(Value):
    command: str
    by: str


def claim_result(stored: StoredRun, command: Complete) -> str | None:
    """Make `command` the one that gives its call a result. If another was first, return why this one is refused.

    A sender stores its command before it claims, so a claim never stands for a result that is lost.
    """
    first = first_stored(stored.store, _claim_key(stored, command.call), ResultClaim(command=command.id, by=command.by))
    return None if first.command == command.id else _taken(command.call, first)


def who_completed(stored: StoredRun, call: str) -> str | None:
    key = _claim_key(stored, call)
    sealed = stored.store.get([key])[0]
    return _taken(call, ResultClaim.model_validate_json(unseal(key, sealed))) if sealed else None


def _taken(call: str, claim: ResultClaim) -> str:
    return f"{call} already has a result, from {claim.by}"


def _claim_key(stored: StoredRun, call: str) -> str:
    return f"{stored.record.uid}/result/{call}"


def still_waiting(stored: StoredRun, waiting: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """Leave out the calls whose results have been accepted, and which no worker has applied or passed up yet."""

    def is_completed(each: Waiting) -> bool:
        owner = StoredRun.find(stored.store, each.child) if each.child else stored
        return owner is not None and who_completed(owner, each.call.rpartition("/")[2]) is not None

    return tuple(each for each in waiting if each.kind != "result" or not is_completed(each))


def callback_key(stored: StoredRun) -> bytes:
    """Return the run's secret for callback tokens. The first call makes it."""
    key = _key_of_secret(stored)
    stored.store.create(key, seal(secrets.token_hex(32).encode()))
    return unseal(key, stored.store.get([key])[0])


def callback_token(secret: bytes, call: str) -> str:
    return hmac.new(secret, call.encode(), hashlib.sha256).hexdigest()[:32]


def is_callback_token(stored: StoredRun, call: str, token: str) -> bool:
    key = _key_of_secret(stored)
    sealed = stored.store.get([key])[0]
    return sealed is not None and hmac.compare_digest(
        callback_token(unseal(key, sealed), call).encode(), token.encode()
    )


def _key_of_secret(stored: StoredRun) -> str:
    return f"{stored.record.uid}/callback-key"
