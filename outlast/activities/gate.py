"""The I/O that a stage needs: the command of an edge's gate, or the files that it fans out over."""

import asyncio

from outlast.activities.file_changes import AnyFiles, NoFiles
from outlast.activities.job import Job
from outlast.core.content import text_of
from outlast.core.fan_out import MAX_ITEMS
from outlast.core.reasons import Reason
from outlast.core.steps import Checked, Lost, start_gate
from outlast.core.text import clean, one_line
from outlast.core.tokens import cut_text
from outlast.core.turn import Step
from outlast.tools.builtin import BUILTIN
from outlast.tools.search import files_matching

_OUTPUT_TOKENS = 3000
_COMMAND_TIMEOUT_S = 1800


async def run_gate(job: Job, step: Step) -> None:
    run, tracker, head = job.run, job.tracker, job.run.journal.state.head
    assert head.turn is not None
    transition = head.turn.visit.transition
    spec = await run.journal.spec(head.turn.spec)
    fan_out = spec.stage(head.position.stage).fan_out
    command = transition.edge.gate.command if transition else ""
    glob = fan_out.glob if fan_out else ""
    arguments = {"command": command} if command else {"pattern": glob}
    job.changes = AnyFiles() if command else NoFiles()
    claim = await job.start(lambda change: start_gate(change, job.ticket, job.proposed_claim, arguments))
    tracker.begin(claim.step, "bytes", head.turn.recovery.stall_after)
    tracker.phase = "running"
    tracker.label = "gate" if job.host.config.private else one_line(f"gate: {command or glob}", 120)
    timeout_s = head.turn.limits.tool_timeout or _COMMAND_TIMEOUT_S
    ctx = job.host.context(run, claim.step, tracker, _timeout_s=timeout_s)

    async def work() -> Checked:
        try:
            if not command:
                found = await job.system.call_user_code(lambda: files_matching(ctx, glob, MAX_ITEMS + 1))
                return Checked(has_passed=True, output=f"{len(found)} files", items=[clean(each) for each in found])
            with job.host.guard.step():
                output = await BUILTIN["shell"].call(ctx, {"command": command, "timeout": timeout_s})
            assert isinstance(output, tuple)
            text = text_of(output)
            has_passed = True
        except Exception as error:
            has_passed = False
            text = clean(str(error))
        return Checked(has_passed, cut_text(run.redact(text), _OUTPUT_TOKENS))

    task = asyncio.create_task(work())
    if stopped := await job.watch(task, timeout_s=None, stop_on_stall=head.turn.recovery.on_stall == "cancel"):
        task.cancel()
        await asyncio.wait([task])
    if stopped == Reason.STALLED:
        await job.end(Checked(has_passed=False, output="It made no progress for as long as `stall_after`."))
    else:
        await job.end(Lost(stopped, partial=tracker.partial()) if stopped else task.result())
