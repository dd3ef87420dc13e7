"""What the store holds for results that come later: which command gives a call its result, and the callbacks' key."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence

from outlast.core.base import Value
from outlast.core.commands import Complete
from outlast.core.events import Waiting
from outlast.redaction import CALLBACK_TOKEN_PREFIX
from outlast.store.envelope import seal, unseal
from outlast.store.runs import StoredRun, first_stored


class ResultClaim(Value):
    command: str
    by: str


def claim_result(stored: StoredRun, command: Complete, expected: int) -> str | None:
    """Make `command` one of the `expected` results of its call. If others were first, return why it is refused.

    A sender stores its command before it claims, so a claim never stands for a result that is lost.
    """
    mine = first = ResultClaim(command=command.id, by=command.by)
    for number in range(1, max(expected, 1) + 1):
        if (first := first_stored(stored.store, _claim_key(stored, command.call, number), mine)).command == command.id:
            return None
    return _taken(command.call, first)


def has_claimed(stored: StoredRun, command: Complete) -> bool:
    keys = stored.store.keys(f"{stored.record.uid}/result/{command.call}.")
    claims = (ResultClaim.model_validate_json(unseal(*each)) for each in zip(keys, stored.store.get(keys), strict=True))
    return any(claim.command == command.id for claim in claims)


def who_completed(stored: StoredRun, call: str, expected: int) -> str | None:
    """Return why a call takes no more results, if it has had all that are `expected`."""
    key = _claim_key(stored, call, max(expected, 1))
    sealed = stored.store.get([key])[0]
    return _taken(call, ResultClaim.model_validate_json(unseal(key, sealed))) if sealed else None


def _taken(call: str, claim: ResultClaim) -> str:
    return f"{call} already has a result, from {claim.by}"


def _claim_key(stored: StoredRun, call: str, number: int) -> str:
    return f"{stored.record.uid}/result/{call}.{number}"


def still_waiting(stored: StoredRun, waiting: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """Leave out the calls whose results have been accepted, and which no worker has applied or passed up yet."""

    def is_completed(each: Waiting) -> bool:
        owner = StoredRun.find(stored.store, each.child) if each.child else stored
        return owner is not None and who_completed(owner, each.call.rpartition("/")[2], each.tries) is not None

    return tuple(each for each in waiting if each.kind != "result" or not is_completed(each))


def callback_key(stored: StoredRun) -> bytes:
    """Return the run's secret for callback tokens. The first call makes it."""
    key = _key_of_secret(stored)
    stored.store.create(key, seal(secrets.token_hex(32).encode()))
    return unseal(key, stored.store.get([key])[0])


def callback_token(secret: bytes, call: str) -> str:
    return CALLBACK_TOKEN_PREFIX + hmac.new(secret, call.encode(), hashlib.sha256).hexdigest()[:32]


def is_callback_token(stored: StoredRun, call: str, token: str) -> bool:
    key = _key_of_secret(stored)
    sealed = stored.store.get([key])[0]
    return sealed is not None and hmac.compare_digest(
        callback_token(unseal(key, sealed), call).encode(), token.encode()
    )


def _key_of_secret(stored: StoredRun) -> str:
    return f"{stored.record.uid}/callback-key"
