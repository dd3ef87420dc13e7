"""Whether a tool call may run: ruled on when the model makes it, and reviewed just before it is dispatched."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

from outlast.core.change import Change
from outlast.core.commands import Approve
from outlast.core.events import CommandFailed, InputRequested, InputResolved, StepEnded, StepEndFields
from outlast.core.reasons import Reason
from outlast.core.settings import Taint, highest
from outlast.core.spec import ToolSpec
from outlast.core.tool_calls import Outcome, apply_uncertain_policy, close_undispatched, describe, end_with_outcome
from outlast.core.turn import Call, Edit

Waiver = Literal["--yes", "always"]
"""An approval given in advance: for the whole run, or for one tool."""
ANY_WAIVER: tuple[Waiver, ...] = ("--yes", "always")

_FILE_CHANGED = "The file has changed since this call was approved. This is what the call would do now."
_HOW_TO_GO_ON = (
    "Deploy one that has it, or that names it in `formerly`, and approve again. If you deny it, the model goes on."
)
_HOOK_CHANGED = "The agent's `before_tool` hook has changed the edited arguments. This is what would run."
_IMPORTED = "This run is an imported copy, and the original may have made this call already."


@dataclass(frozen=True)
class Verdict:
    """A worker's ruling on one call."""

    ruling: Literal["allow", "ask", "deny", "invalid", "failed", "missing"]
    text: str = ""
    """Why the call cannot run, or what to show a person who is asked."""
    arguments: str = ""
    """The call's arguments, if a hook has changed them."""
    why_asked: str = ""
    waivers: tuple[Waiver, ...] = ANY_WAIVER
    """The waivers that may answer in a person's place."""
    tool: ToolSpec | None = None
    """The stricter of the turn's definition and the worker's."""
    file_state: str = ""
    """For a file write: the file as the preview saw it."""
    incarnation: str = ""


@dataclass(frozen=True)
class ApprovalNeeded:
    """From a tool that has been dispatched: it has done nothing, and acts only if it is called again with approval."""

    why: str = ""


def is_too_tainted(tool: ToolSpec | None, taint: Taint) -> bool:
    return tool is not None and highest(taint, tool.max_taint) != tool.max_taint


def rule_on(change: Change, call_id: str, verdict: Verdict, taint: Taint) -> None:
    """Refuse a new call, ask about it, or leave it ready."""
    call = change.turn.calls[call_id]
    call.arguments = verdict.arguments
    call.ruled_by, call.ruled_at = verdict.incarnation, change.state.version
    verdict = _under_taint(verdict, verdict.tool or change.spec.tool(call.tool), taint)
    if verdict.ruling == "ask":
        ask_approval(change, call_id, verdict)
    elif verdict.ruling != "allow":
        refuse(change, call_id, verdict)


def review(change: Change, call_id: str, verdict: Verdict) -> bool:
    """Return whether a ready call may still be dispatched, after any deploy or edit since.

    If not, its step is dropped.
    """
    call = change.turn.calls[call_id]
    verdict = _under_taint(verdict, verdict.tool, change.head.position.taint)
    if call.edit and verdict.ruling != "missing" and not _check_edit(change, call_id, verdict):
        return False
    if verdict.ruling == "missing" and call.is_approved:
        _ask_again(change, call_id, f"{verdict.text} {_HOW_TO_GO_ON}")
    elif verdict.ruling not in ("allow", "ask"):
        refuse(change, call_id, verdict)
    elif call.is_approved and _has_file_changed(call, verdict):
        _ask(
            change,
            call_id,
            Verdict("ask", verdict.text, why_asked=_FILE_CHANGED, waivers=(), file_state=verdict.file_state),
        )
    elif verdict.ruling == "ask" and not call.is_approved and not _waiver_for(change, call, verdict):
        _ask(change, call_id, verdict)
    else:
        call.ruled_at = change.state.version
        return True
    return False


def _check_edit(change: Change, call_id: str, verdict: Verdict) -> bool:
    """Return whether a call may go on with the arguments that its approver gave. If not, it is asked about again."""
    call = change.turn.calls[call_id]
    assert call.edit is not None
    if verdict.ruling not in ("allow", "ask"):
        why = verdict.text.rstrip(".") or "The agent's policy does not allow them"
        reason = f"the edited arguments were refused. {why}"
        change.emit(CommandFailed(command=call.edit.command, command_type="approve", reason=reason))
        asked = call.edit
        call.arguments, call.edit = asked.before, None
        detail = f"The edited arguments were refused, and these are the earlier ones. {why}."
        _ask(change, call_id, Verdict("ask", asked.preview, why_asked=detail, waivers=(), file_state=asked.file_state))
        return False
    call.edit, call.is_edited = None, True
    if verdict.arguments and json.loads(verdict.arguments) != json.loads(call.arguments):
        call.arguments = verdict.arguments
        _ask(change, call_id, Verdict("ask", why_asked=_HOOK_CHANGED, waivers=()))
        return False
    return True


def ask_approval(change: Change, call_id: str, verdict: Verdict) -> None:
    call = change.turn.calls[call_id]
    if waiver := _waiver_for(change, call, verdict):
        change.emit(InputRequested(kind="approval", detail=verdict.why_asked, **describe(change, call_id)))
        change.emit(InputResolved(kind="approval", call=call_id, tool=call.tool, decision="approved", by=waiver))
    else:
        _ask(change, call_id, verdict)


def take_request(change: Change, ended: StepEndFields, needed: ApprovalNeeded) -> None:
    """End a dispatch in which the tool has asked for approval. That depends on the call, so `always` is no answer."""
    call = change.turn.calls[ended["call"]]
    if call.is_approved:
        end_with_outcome(change, ended, Outcome.error("The call was approved, but the tool still asks for approval."))
        return
    change.emit(StepEnded(**ended, status="interrupted", reason=Reason.NEEDS_APPROVAL))
    call.is_approved = True  # By `--yes`. Asking a person takes it back.
    ask_approval(change, ended["call"], Verdict("ask", why_asked=needed.why, waivers=("--yes",)))


def approve(change: Change, call_id: str, command: Approve) -> None:
    """Make an approved call ready.

    `always` covers later calls only. Those that wait now were made before it, and the person may not have seen them.
    """
    call, allowed = change.turn.calls[call_id], change.head.allowed_tools
    if command.always and not call.is_once_only and call.tool not in allowed:
        allowed.append(call.tool)
    call.approved_lines = _changed_lines(call.preview) or call.approved_lines
    if command.arguments is not None:
        call.edit = Edit(command=command.id, before=call.arguments, preview=call.preview, file_state=call.file_state)
        call.arguments = json.dumps(command.arguments, ensure_ascii=False)
        call.ruled_by = call.approved_lines = call.file_state = ""  # What was checked and shown was another call.
        call.ruled_at = 0
    call.state = "ready"
    call.is_approved = True
    call.preview = call.why_asked = ""


def ask_again_in_copy(change: Change) -> None:
    """In a run that has just been imported, ask again about each call that the original may dispatch too."""
    if (turn := change.head.turn) is None:
        return
    if turn.harness:
        turn.harness.grants = {}
    for call_id, call in list(turn.calls.items()):
        tool = change.spec.tool(call.tool)
        if call.state == "checking":  # Its check could lead to a second dispatch.
            apply_uncertain_policy(change, call_id)
        elif call.state == "ready" and (tool is None or tool.is_agent or tool.effect != "read"):
            _ask_again(change, call_id, _IMPORTED)


def _has_file_changed(call: Call, verdict: Verdict) -> bool:
    """Return whether the file of an approved write has changed since the person saw its preview.

    After the same reply's own writes the file counts as unchanged, as long as the call changes the same lines.
    """
    if not verdict.file_state:
        return False
    lines = _changed_lines(verdict.text)
    changes_other_lines = bool(lines and call.approved_lines) and lines != call.approved_lines
    return changes_other_lines or call.file_state not in ("", verdict.file_state)


def _changed_lines(diff: str) -> str:
    lines = [line for line in diff.split("\n")[2:] if line.startswith(("+", "-"))]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16] if diff else ""


def _under_taint(verdict: Verdict, tool: ToolSpec | None, taint: Taint) -> Verdict:
    if tool is None or verdict.ruling not in ("allow", "ask") or not is_too_tainted(tool, taint):
        return verdict
    why = f"The context is {taint}, and {tool.name} may be called freely only up to {tool.max_taint}."
    if tool.on_taint == "deny":
        return Verdict("deny", why, why_asked=why)
    return Verdict(
        "ask", verdict.text, why_asked=f"{why} {verdict.why_asked}".strip(), waivers=(), file_state=verdict.file_state
    )


def _waiver_for(change: Change, call: Call, verdict: Verdict) -> Waiver | None:
    given = {"--yes": change.record.approve_all, "always": call.tool in change.head.allowed_tools}
    return next((waiver for waiver in verdict.waivers if given[waiver]), None)


def _ask_again(change: Change, call_id: str, why: str) -> None:
    file_state = change.turn.calls[call_id].file_state
    _ask(change, call_id, Verdict("ask", why_asked=why, waivers=(), file_state=file_state))


def _ask(change: Change, call_id: str, verdict: Verdict) -> None:
    turn, call = change.turn, change.turn.calls[call_id]
    turn.drop_steps_of(call_id)
    why = f"{verdict.why_asked} An earlier try may have acted.".strip() if call.may_have_acted else verdict.why_asked
    call.state = "asking"
    call.is_approved = False
    call.is_once_only = "always" not in verdict.waivers
    call.preview = verdict.text
    call.why_asked = why
    call.file_state = verdict.file_state
    change.emit(InputRequested(kind="approval", preview=verdict.text, detail=why, **describe(change, call_id)))


def refuse(change: Change, call_id: str, verdict: Verdict) -> None:
    if verdict.ruling == "deny":
        text = verdict.text or "The agent's policy does not allow this call."
        close_undispatched(
            change, call_id, "denied", Reason.TAINT if verdict.why_asked else Reason.POLICY, text, "policy"
        )
    else:
        reason = Reason.INVALID_CALL if verdict.ruling == "invalid" else Reason.TOOL_ERROR
        close_undispatched(change, call_id, "failed", reason, verdict.text)
