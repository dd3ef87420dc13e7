"""Keeping runs' workspaces under the root that the worker sets. A client chooses a workspace, and is not trusted to."""

from contextlib import suppress
from pathlib import Path

from outlast.core.change import Change
from outlast.core.lifecycle import stop_turn
from outlast.core.reasons import Reason
from outlast.core.record import RunRecord
from outlast.core.text import one_line
from outlast.core.turn import Stop
from outlast.errors import UsageError
from outlast.home import home
from outlast.paths import confine
from outlast.starting_folder import starting_folder


class OutsideRootError(UsageError):
    """A run's workspace is not under the worker's root."""


def workspace_of(record: RunRecord, root: Path | None) -> Path:
    """Return the folder that a run works in, or raise `OutsideRootError`.

    Links are followed anew each time, since a tool may have made one since the last step.
    """
    if root is None and record.keeps_apart and not record.workspace:
        root = home() / "workspaces"
    if root is None:
        return Path(record.workspace) if record.workspace else starting_folder()
    with suppress(OSError):
        return confine(root, record.workspace or record.folder)
    raise OutsideRootError(
        f"The workspace {one_line(record.workspace or str(root / record.folder), 300)} leads outside {root}, "
        "the worker's workspace root. Start a run with a workspace under that folder."
    )


def make_own_folder(record: RunRecord, root: Path | None) -> None:
    """Create the folder of a run that names no workspace. If that fails, the step says that the worker lacks it."""
    if root is not None and not record.workspace:
        with suppress(OSError):
            workspace_of(record, root).mkdir(exist_ok=True)


def refuse(change: Change, error: OutsideRootError) -> None:
    if turn := change.head.turn:
        stop_turn(turn, Stop(status="failed", reason=Reason.WORKSPACE, detail=str(error), at_once=True))
