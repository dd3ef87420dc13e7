"""Testing an agent: its real tools and policies on a real Temporal server, with a script for a model, and crashes.

async with rehearse(agent, [call("refund", order="A-17"), "Refunded."]) as rehearsal:
    rehearsal.crash(at="refund")
    status = await rehearsal.send("It came broken")
    assert status.state == "waiting_resolution"
"""

from outlast.models import call
from outlast.testing.rehearsal import Rehearsal, rehearse
from outlast.testing.time_skipping import TimeSkippingWorker

__all__ = ["Rehearsal", "TimeSkippingWorker", "call", "rehearse"]
