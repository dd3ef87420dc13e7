"""The fault runner's workers, serving a scripted harness, with traps at the points of a harness's turn."""

import hashlib
import json

import outlast.harnesses.codex  # noqa: F401 - imported before the fork, so that no worker pays for it.
from outlast import Agent
from outlast.store.envelope import unseal
from tests.faults import traps, zygote
from tests.faults.ledger import note
from tests.harnesses import scripted

LARGE_BYTES = 1_000_000


def make_agents():
    return [
        Agent(
            name=f"{restart}-{doubt}",
            harness=scripted.table("codex", usd_per_million=[1, 1]),
            approvals={"shell": {"allow": ["free *"]}},
            recovery={"on_restart": restart, "on_uncertain": doubt, "heartbeat_timeout": 2},
        )
        for restart in ("interrupt", "resume")
        for doubt in ("ask", "report", "fail")
    ]


def point_of(key, value):
    if "/blob/" in key and len(unseal(key, value)) >= LARGE_BYTES:
        note("large", key, hashlib.sha256(value).hexdigest())
        return "large"
    if "/c/" not in key:
        return None
    _, events, delta = map(json.loads, unseal(key, value).split(b"\n"))
    exchange = ((delta.get("head", {}).get("turn") or {}).get("harness") or {}).get("exchange") or {}
    if any(event.get("reason") in ("worker_restarted", "worker_lost") for event in events):
        return "recovery"
    if exchange.get("finished"):
        return "result"
    if any(event["type"] == "step.started" and event.get("effect") == "write" for event in events):
        return "answer"
    if events and events[0]["type"] == "step.started" and events[0].get("worker"):
        return "claim"
    return {"sent": "receipt", "accepted": "acknowledgement"}.get(exchange.get("prompt"))


if __name__ == "__main__":
    zygote.make_agents, traps.checkpoint_kind = make_agents, point_of
    zygote.main()
