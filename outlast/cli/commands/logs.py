"""`logs`: a run's events, from the store alone."""

from argparse import Namespace
from contextlib import aclosing
from datetime import datetime

from outlast.cli.event_printer import Reply, retry_in
from outlast.cli.screen import Line, Span, out
from outlast.cli.status_lines import indented, restored
from outlast.client import Client
from outlast.client.wording import REASONS, call_label, duration, waits_for
from outlast.core.events import (
    Event,
    InputRequested,
    InputResolved,
    OutcomeLate,
    StepEnded,
    StepStarted,
    TurnEnded,
    messages_in,
)
from outlast.core.reasons import Reason
from outlast.core.text import clip, one_line

_MARGIN = " " * 16
_OUTPUT_LINES = 6
_STYLES = {"completed": "green", "failed": "red", "denied": "red"}
_ASKS = {
    "question": "asks",
    "review": "waits for review",
    "approval": "needs approval",
    "uncertain": "is uncertain",
    "pause": "paused",
    "limit": "at a limit",
}
_WAIT_ENDS = {"due": "its time came", "completed": "completed", "woken": "a message came", "stopped": "stopped"}


async def logs(args: Namespace) -> int:
    reply = Reply(out, _MARGIN)
    # Following asks Temporal whether a quiet run can still move. That is no reason to start a server.
    async with await Client.open(starts_server=False) as client:
        events = client.run(args.run).events(
            after=args.after, until="ended" if args.follow else "now", deltas=not args.json
        )
        async with aclosing(events):
            async for event in events:
                if args.json:
                    out.json(event.plain(), indent=None)
                elif event.type == "text.delta":
                    reply.add(event)
                else:
                    clock = datetime.fromisoformat(event.at).astimezone().strftime("%H:%M:%S")
                    out.line((f"{event.seq:>4}  {clock}  ", "dim"), *_headline(event))
                    out.lines(_body(event))
                if out.is_gone:
                    break
    return 0


def _headline(event: Event) -> Line:
    match event.type:
        case "turn.started":
            return [(f"turn {event.turn} started", "bold")]
        case "turn.ended":
            return [(f"turn {event.turn} ", "bold"), *_how_it_ended(event)]
        case "stage.entered":
            return [(f"stage {event.stage}", "bold"), (f" ({event.reason})", "dim")]
        case "step.started":
            return _step_started(event)
        case "step.ended":
            usage = event.usage and f" ({event.usage.input_tokens:,} tokens in, {event.usage.output_tokens:,} out)"
            subject = f"{_call(event) or _step_name(event)} "
            return [_sub_agent_prefix(event), subject, *_how_it_ended(event), retry_in(event), (usage or "", "dim")]
        case "input.requested":
            what = f"{_call(event)} {_ASKS.get(event.kind, event.kind)}".strip()
            return [(what, "yellow"), _by_and_why(event.by, event.detail, event.reason), _until(event.deadline)]
        case "wait.started":
            return [(f"waits {waits_for(event)}", "cyan"), _until(event.deadline)]
        case "wait.ended":
            took = f" after {duration(event.duration_ms)}" if event.duration_ms else ""
            return [f"the wait of {event.call} ended{took}: {_WAIT_ENDS[event.status]}", _by_and_why(event.by, None)]
        case "input.resolved":
            decision = f"settled as {event.decision}" if event.kind == "uncertain" else event.decision
            if event.arguments is not None:
                decision += f" as {call_label(event.tool or '', event.arguments, 200)}"
            return [f"{_call(event) or event.kind} {decision}", _by_and_why(event.by, event.detail)]
        case "run.restored":
            return [(restored(event.restored), "bold"), _by_and_why(event.by, event.detail)]
        case "command.failed":
            return [(one_line(f"command {event.command_type} ({event.command}) failed: {event.reason}", 600), "red")]
        case "outcome.late":
            return [f"{event.type} {_call(event)} ", _status(event.status)]
        case "text.delta":
            return [event.text]


def _step_started(event: StepStarted) -> Line:
    name = (
        call_label(event.tool, event.arguments, 200)
        if event.tool
        else f"{_step_name(event)} {event.model or ''}".strip()
    )
    notes = [
        event.region and f"compacts {event.region}",
        event.call,
        event.child and f"run {event.child}",
        event.worker and f"on {event.worker}",
    ]
    noted = ", ".join(filter(None, notes))
    return [_sub_agent_prefix(event), name, (f" ({noted})" if noted else "", "dim")]


def _how_it_ended(event: TurnEnded | StepEnded) -> Line:
    took = f" in {duration(event.duration_ms)}" if event.duration_ms and event.duration_ms >= 100 else ""
    return [_status(event.status), took, _by_and_why(event.by, event.detail, event.reason)]


def _until(deadline: str | None) -> Span:
    return f" until {datetime.fromisoformat(deadline).astimezone():%Y-%m-%d %H:%M:%S}" if deadline else "", "dim"


def _status(status: str) -> Span:
    return status, _STYLES.get(status, "yellow")


def _by_and_why(by: str | None, detail: str | None, reason: Reason | None = None) -> str:
    why = detail or (REASONS.get(reason) if reason else None)
    return (f" by {one_line(by, 100)}" if by else "") + (f": {one_line(why, 600)}" if why else "")


def _call(event: StepEnded | InputRequested | InputResolved | OutcomeLate) -> str:
    return f"{one_line(event.tool, 100)} ({event.call})" if event.tool else ""


def _step_name(event: StepStarted | StepEnded) -> str:
    if event.kind == "harness_turn":
        return "sub-agent" if event.thread else "harness"
    names_a_model = isinstance(event, StepStarted) and event.model
    return "compaction" if event.kind == "compaction" and not (event.region or names_a_model) else "model"


def _sub_agent_prefix(event: StepStarted | StepEnded) -> tuple[str, str]:
    """Return the prefix that names a harness's own sub-agent. It shows the id's end, where time-based ids differ."""
    return f"↳ {one_line(event.thread[-6:], 6)} " if event.thread else "", "dim"


def _skipped(event: Event) -> tuple[str, ...] | None:
    if event.type == "run.restored":
        return event.restored.skipped
    return event.skipped if event.type == "turn.started" else None


def _output(event: Event) -> str | None:
    if event.type == "step.ended" and event.tool and event.partial:
        return event.output or event.partial.text
    return event.output if isinstance(event, StepEnded | InputResolved | OutcomeLate) else None


def _body(event: Event) -> list[Line]:
    lines: list[Line] = []
    if event.type == "step.ended" and event.thread and event.text and event.kind == "model_call":
        lines += indented(clip(event.text, 4000), margin=_MARGIN)
    if skipped := _skipped(event):
        lines += indented(f"The agent no longer has: {', '.join(skipped)}", "yellow", _MARGIN + "  ")
    for said in messages_in(event):
        attached = "".join(f"\n[attached: {name}]" for name in said.attachments)
        why = f"\n[why: {one_line(said.why, 600)}]" if said.why else ""
        lines += indented(clip(said.text, 4000) + attached + why, margin=_MARGIN + "> ")
    if output := _output(event):
        every = output.rstrip().split("\n")
        if len(every) > _OUTPUT_LINES:
            half = _OUTPUT_LINES // 2
            every = [*every[:half], f"… {len(every) - 2 * half:,} more; --json has them", *every[-half:]]
        lines += indented("\n".join(clip(line, 200) for line in every), "dim", _MARGIN + "  ")
    return lines
