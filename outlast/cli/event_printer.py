"""Printing a run's events briefly as they happen: the reply as it streams, and a line or two for each call."""

import re
from datetime import datetime

from outlast.cli.screen import Screen, Span, fit
from outlast.cli.status_lines import restored
from outlast.client.wording import call_label, count, duration, reason_in_words
from outlast.core.events import Event, StepEnded, StepStarted, TextDelta
from outlast.core.reasons import Reason
from outlast.core.text import one_line

_OUTPUT_LINES = 3
_LEAD_IN = re.compile(r"(?<=\.) [^.]*:$")
"""A line's last sentence, if it only introduces the lines below."""
_MARKS = {"completed": ("✓", "green"), "failed": ("✗", "red"), "denied": ("✗", "red")}
_DECISIONS = {
    "done": "settled as done",
    "failed": "settled as failed",
    "retry": "sent again",
    "unknown": "left unknown",
}


class Reply:
    """Prints a reply as it streams. A CRLF may be split over two deltas, so a final CR is held until the next."""

    def __init__(self, screen: Screen, margin: str = "") -> None:
        self._screen, self._margin = screen, margin
        self._step: str | None = None
        self._held = ""
        self._is_at_margin = True

    def add(self, delta: TextDelta) -> None:
        if delta.step != self._step:
            self._screen.end_line()
            self._step, self._held, self._is_at_margin = delta.step, "", True
        text = self._held + delta.text
        self._held = "\r" if text.endswith("\r") else ""
        text = text.removesuffix("\r")
        if text:
            start = self._margin if self._is_at_margin else ""
            end = "\n" if text.endswith("\n") else ""
            body = text.removesuffix("\n").replace("\n", "\n" + self._margin)
            self._screen.stream(start + body + end)
            self._is_at_margin = bool(end)


def retry_in(event: StepEnded) -> str:
    if not event.retry_at:
        return ""
    wait_s = (datetime.fromisoformat(event.retry_at) - datetime.fromisoformat(event.at)).total_seconds()
    return f" Trying again in {duration(wait_s * 1000)}." if wait_s > 0 else ""


class EventPrinter:
    def __init__(self, screen: Screen, margin: str = "") -> None:
        self._screen, self._margin = screen, margin
        self._reply = Reply(screen, margin)
        self._last_step: str | None = None
        self.open_steps: dict[str | None, str] = {}
        self.answer: str | None = None
        """The reply that ended the last turn, if it was shown."""
        self.has_turn_ended = False

    def track(self, event: Event) -> None:
        """Record an event without printing it, so that a step which began earlier can be named when it ends."""
        if event.type == "step.started" and event.kind != "harness_turn":
            label = call_label(event.tool, event.arguments, 200) if event.tool else "thinking"
            self.open_steps[event.step] = f"↳ {label}" if event.thread else label
        elif event.type == "step.ended":
            self.open_steps.pop(event.step, None)

    def show(self, event: Event) -> None:
        label = self.open_steps.get(event.step) if event.type == "step.ended" else None
        self.track(event)
        match event.type:
            case "text.delta":
                self._reply.add(event)
                self._last_step = None
            case "step.started" | "step.ended" if event.thread and not event.tool:
                self._sub_agent_step(event)
            case "step.ended" if event.kind == "harness_turn":
                self._harness_ended(event)
            case "step.started" if event.tool:
                name, colon, rest = fit(self.open_steps[event.step], self._room).partition(":")
                self._line(("● ", "cyan"), (name, "bold"), colon + rest)
                self._last_step = event.step
            case "step.started":
                for said in event.messages or ():
                    self._line((f"> {said.by}: ", "dim"), one_line(said.text, 200))
            case "step.ended" if event.tool:
                self._call_ended(event, label or event.tool)
            case "step.ended":
                self._model_ended(event)
            case "stage.entered":
                why = "" if event.reason in (Reason.TURN, Reason.REPLIED, Reason.CHOSEN) else f" (after {event.reason})"
                self._line((f"── {event.stage}{why.replace('_', ' ')}", "bold cyan"))
            case "turn.ended":
                self.answer, self.has_turn_ended = event.text, True
            case "input.resolved" if event.by != "--yes":
                decision = _DECISIONS.get(event.decision, event.decision)
                what = f"{event.tool} ({event.call}) " if event.tool else ""
                self._line("  ", (one_line(f"{what}{decision} by {event.by or 'the end of the turn'}", 200), "dim"))
            case "input.requested" if event.kind == "pause" and event.reason != Reason.RESTORED:
                self._warn(f"Paused by {event.by}{': ' + event.detail if event.detail else '.'}")
            case "run.restored":
                self._warn(f"The run was {restored(event.restored)} by {event.by}.")
            case "turn.started" if event.skipped:
                self._warn(f"Skipped, since the agent no longer has them: {', '.join(event.skipped)}.")
            case "command.failed":
                self._warn(f"The command `{event.command_type}` failed: {event.reason}.")
            case "outcome.late":
                self._warn(f"{event.tool} ({event.call}) had been given up for lost, and has now {event.status}.")

    def forget_last_call(self) -> None:
        """Make the next result name its call. Call this after writing anything else to the screen."""
        self._last_step = None

    @property
    def _room(self) -> int:
        return max(self._screen.width - len(self._margin) - 5, 20)

    def _line(self, *spans: Span) -> None:
        self._screen.line(self._margin, *spans)
        self._last_step = None

    def _warn(self, text: str) -> None:
        self._line(("! ", "bold yellow"), (one_line(text, 1000), "yellow"))

    def _sub_agent_step(self, event: StepStarted | StepEnded) -> None:
        """Print that a harness's own sub-agent began or ended. Its calls print like any other; its replies do not."""
        if event.kind == "harness_turn":
            what = f"ended: {event.status}" if isinstance(event, StepEnded) else "began"
            self._line((f"↳ A sub-agent {what}.", "dim"))

    def _harness_ended(self, event: StepEnded) -> None:
        self._screen.end_line()
        if event.detail:
            self._warn(event.detail)
        if event.status in ("interrupted", "uncertain"):
            self._warn(f"The harness was stopped: {reason_in_words(event.reason)}.")

    def _model_ended(self, event: StepEnded) -> None:
        self._screen.end_line()
        if event.kind == "compaction" and event.status == "completed":
            self._line((f"Summarised the older part of {event.region or 'the conversation'}.", "dim"))
        if event.status == "completed" and event.detail:
            self._warn(event.detail)
        if event.status == "completed" or (
            event.detail and not event.retry_at and event.reason != Reason.HARNESS_ERROR
        ):
            return  # A failure that ends the turn is printed once, as the run's error.
        if event.detail:
            limited = "Rate limited. " if event.reason == Reason.RATE_LIMIT else ""
            self._warn(f"{limited}{one_line(event.detail, 900).rstrip('.')}.{retry_in(event)}")
        else:
            self._warn(f"The reply did not finish: {reason_in_words(event.reason)}.")

    def _call_ended(self, event: StepEnded, label: str) -> None:
        mark, style = _MARKS.get(event.status, ("!", "yellow"))
        lines = [line for line in (event.output or "").splitlines() if line.strip() and line != "[Exit status 0]"]
        shown: list[str] = []
        if event.reason in (Reason.NEEDS_INPUT, Reason.NEEDS_APPROVAL):
            mark, gist = "?", reason_in_words(event.reason)
        elif event.output is None and event.status != "completed":
            gist = f"{event.status}: {event.detail or reason_in_words(event.reason)}"
        elif event.status == "completed" and event.tool in ("read_file", "list_dir"):
            gist = count(len(lines), "line")
        elif event.status == "completed" and event.tool == "edit_file" and lines:
            gist = _LEAD_IN.sub("", lines[0])
        elif len(lines) <= 1:
            gist = lines[0] if lines else "done"
        elif event.tool == "shell":
            gist, shown = count(len(lines), "line"), lines[-_OUTPUT_LINES:]
        else:
            gist = count(len(lines), "line") if event.status == "completed" else lines[0]
        # Among parallel calls, a result has to say whose it is.
        whose = "" if event.step == self._last_step else fit(label, self._room // 2) + " · "
        took_ms = 0 if event.output is None else event.duration_ms or 0  # A lost call's time includes the outage.
        took = f" · {duration(took_ms)}" if took_ms >= 1000 else ""
        self._line("  ", (mark, style), " ", (fit(whose + one_line(gist, 300), self._room - len(took)) + took, "dim"))
        for line in shown:
            self._line("    ", (fit(one_line(line, 300), self._room), "dim"))
