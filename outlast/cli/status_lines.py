"""A status as lines for the terminal. The words themselves are in `client/wording.py`."""

import json
import time
from datetime import datetime

from outlast.cli.screen import Line
from outlast.client import CheckpointInfo, Status
from outlast.client.advice import choices, is_frozen_here
from outlast.client.advice import how_to_serve as how_to_serve
from outlast.client.advice import suggested_fix as suggested_fix
from outlast.client.advice import typed as typed
from outlast.client.health import Diagnosis as Diagnosis
from outlast.client.health import activity as activity
from outlast.client.health import amount as amount
from outlast.client.health import doing as doing
from outlast.client.health import health as health
from outlast.client.health import health_of as health_of
from outlast.client.health import name_of as name_of
from outlast.client.health import under_way as under_way
from outlast.client.health import worst as worst
from outlast.client.wording import Health, duration, reason_in_words, until
from outlast.client.wording import count as count
from outlast.core.events import Pending, Restored, Waiting
from outlast.core.text import clip, one_line

_HEALTH_BY_STYLE = {
    "bold red": (Health.DEAD, Health.STUCK),
    "red": (Health.NO_WORKER, Health.NO_WORKFLOW, Health.RETRYING, Health.HELD, Health.ERROR),
    "yellow": (Health.NEEDS_INPUT, Health.NEEDS_APPROVAL, Health.UNCERTAIN, Health.PAUSED),
    "green": (Health.STARTING, Health.WORKING),
    "dim": (Health.COMPLETE, Health.INTERRUPTED, Health.CANCELLED),
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def style_of(diagnosis: Diagnosis) -> str:
    return next((style for style, words in _HEALTH_BY_STYLE.items() if diagnosis.word in words), "cyan")


def clock(info: CheckpointInfo) -> str:
    at = datetime.fromisoformat(info.created_at).astimezone()
    return at.strftime("%H:%M:%S" if at.date() == datetime.now().date() else "%Y-%m-%d %H:%M")


def restored(done: Restored) -> str:
    how = f"forked from {done.origin} at" if done.origin else "restored to"
    files = " with its files" if done.files else ""
    return f"{how} checkpoint {done.restored_from}{files}"


def _elapsed_ms(timestamp: str) -> float:
    return (time.time() - datetime.fromisoformat(timestamp).timestamp()) * 1000


def ago(timestamp: str) -> str:
    return f"{duration(_elapsed_ms(timestamp) // 1000 * 1000)} ago" if timestamp else ""


def indented(text: str, style: str = "", margin: str = "    ") -> list[Line]:
    return [[margin, (line, style)] for line in text.replace("\r\n", "\n").rstrip("\n").split("\n")]


def question(pending: Pending) -> list[Line]:
    """Return all that a person needs in order to decide. Arguments are never clipped: a command's end matters too."""
    deadline: list[Line] = [[(f"  It waits {until(pending.deadline)}.", "dim")]] if pending.deadline else []
    return [*_what_is_asked(pending), *unread_messages(pending), *deadline]


def unread_messages(pending: Pending) -> list[Line]:
    lines: list[Line] = []
    for said in pending.messages or ():
        lines.append([(f"  {one_line(said.by, 100)} has since written this, which the model has not read:", "yellow")])
        lines += indented(clip(said.text, 4000))
    return lines


def _what_is_asked(pending: Pending) -> list[Line]:
    mark = ("? ", "bold yellow")
    if pending.kind == "question":
        return [[mark, ("The agent asks", "bold"), (f" ({pending.call})", "dim")], *indented(pending.detail or "")]
    if pending.tool is None:
        return [[mark, pending.detail or pending.kind], *(indented(pending.preview) if pending.preview else [])]
    name: Line = [mark, (one_line(pending.tool, 100), "bold"), (f" ({pending.call})", "dim")]
    if pending.kind != "uncertain":
        return [[*name, f" needs approval{'. ' + pending.detail if pending.detail else ''}"], *_proposal(pending)]
    why = reason_in_words(pending.reason)
    lines = [[*name, f" may or may not have taken effect: {why}."], *arguments_of(pending)]
    when = pending.dispatched_at or ""
    facts = {
        "Dispatched": f"{ago(when)} ({when}) by worker {pending.worker}",
        "Detail": pending.detail,
        "Last progress": pending.progress,
    }
    lines += [[(f"  {title}: ", "dim"), one_line(fact, 2000)] for title, fact in facts.items() if fact]
    if pending.output:
        lines += [[("  Last output:", "dim")], *indented(pending.output)[-20:]]
    return lines


def _proposal(pending: Pending) -> list[Line]:
    preview = pending.preview or ""
    if not preview.startswith("--- ") or pending.tool not in ("edit_file", "write_file"):
        repeats = isinstance(pending.arguments, dict) and "command" in pending.arguments
        return arguments_of(pending) + (indented(preview, "dim") if preview and not repeats else [])
    lines: list[Line] = [["    ", (line, _DIFF_STYLES.get(line[:1], ""))] for line in preview.rstrip("\n").split("\n")]
    if preview.endswith("…"):
        lines.append([("  The diff is cut short. `outlast status --json` has the whole call.", "yellow")])
    return lines


def arguments_of(pending: Pending | Waiting) -> list[Line]:
    if not isinstance(pending.arguments, dict):
        return indented(pending.arguments) if pending.arguments else []
    lines: list[Line] = []
    for name, value in pending.arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if (pending.tool, name) == ("shell", "command"):
            lines += indented(f"$ {text}", "bold")
        elif "\n" in text:
            lines += [[(f"    {one_line(name, 100)}:", "dim")], *indented(text, margin="      ")]
        else:
            lines.append([(f"    {one_line(name, 100)}: ", "dim"), text])
    return lines


def remedy(status: Status) -> Line:
    if is_frozen_here(status):
        advice = "Its process is still there, perhaps stopped by Ctrl-Z. Wake it with `fg`, or kill it and then"
        return to_type(advice, suggested_fix(status))
    is_held_up = health(status).word in (Health.STUCK, Health.WAITING)
    return to_type("To end the turn" if is_held_up else "To mend it", suggested_fix(status))


def decisions(status: Status, *, follow: bool, asked: Pending | None = None) -> list[Line]:
    """Return what a blocked run waits for, and the commands that answer it.

    With `follow`, those commands also serve the run. `asked` is a request that is on the screen already.
    """
    lines: list[Line] = []
    for pending in status.pending:
        answers = choices(status.run, pending, follow=follow)
        width = max(len(command) for command, _ in answers)
        if lines or pending != asked:
            lines += [[], *question(pending)]
        lines.append([("  Type one of:", "dim")])
        for command, meaning in answers:
            comment = f"{' ' * (width - len(command))}  # {meaning}" if meaning else ""
            lines.append(["    ", (command, "cyan"), (comment, "dim")])
    if status.state == "paused":
        lines += [[], to_type("The run is paused. To go on", typed("resume", status.run))]
    return lines


def to_type(purpose: str, command: str) -> Line:
    return [f"{purpose}: ", (command, "cyan")]
