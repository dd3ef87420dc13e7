"""`top`: every open run at a glance. Those that need someone come first, so that a long list never hides them."""

import asyncio
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from outlast.cli import status_lines
from outlast.cli.commands.status import matching, none_found
from outlast.cli.screen import out, safe
from outlast.client import Client, Status
from outlast.client.wording import duration
from outlast.errors import OutlastError

_REFRESH_S = 1
_BAR_CELLS = 10
_OTHER_LINES = 5
_WIDE_CELLS = 110


async def top(args: Namespace) -> int:
    async with await Client.open() as client:
        statuses = await matching(client, args)
        if args.json:
            out.json([each.plain() for each in statuses])
            return 0
        console = Console(file=out.file, width=None if out.is_terminal else out.width)
        if args.once or not out.can_redraw:
            with console.capture() as drawn:
                console.print(frame(statuses, console.width, note="" if statuses else none_found(args)))
            out.drawn(drawn.get())
            return 0
        with Live(console=console, screen=True, auto_refresh=False) as live:
            problem, took_s = "", 0.0
            while True:
                note = problem or ("Ctrl-C leaves." if statuses else none_found(args))
                live.update(frame(statuses, console.width, max(console.height - _OTHER_LINES, 1), note), refresh=True)
                await asyncio.sleep(max(_REFRESH_S, took_s))  # A large fleet is asked less often.
                began_s = time.monotonic()
                try:
                    statuses, problem = await matching(client, args), ""
                except OutlastError as error:
                    problem = f"This view is out of date. {error}"
                took_s = time.monotonic() - began_s


def frame(statuses: Sequence[Status], width: int, rows: int | None = None, note: str = "") -> RenderableType:
    rated = sorted(((each, status_lines.health(each)) for each in statuses), key=lambda pair: _rank(*pair))
    header = Text.assemble((status_lines.count(len(rated), "run"), "bold"))
    for (word, style), number in Counter((health.word, status_lines.style_of(health)) for _, health in rated).items():
        header.append(" · ", "dim").append(f"{number:,} {word}", style)
    table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
    shown, is_wide = rated[:rows], width >= _WIDE_CELLS
    columns = {
        "RUN": [Text(safe(each.run), "bold") for each, _ in shown],
        "AGENT": [Text(safe(each.agent)) for each, _ in shown],
        "STATE": [Text(health.word, status_lines.style_of(health)) for _, health in shown],
        "DOING": [Text(safe(status_lines.doing(each, with_amount=False))) for each, _ in shown],
        "PROGRESS": [_progress(each, health, is_wide) for each, health in shown],
        "QUIET": [Text(_quiet(each), "dim") for each, _ in shown],
        "TOKENS": [Text(f"{each.usage.input_tokens + each.usage.output_tokens:,}", "dim") for each, _ in shown],
    }
    names = [name for name in columns if is_wide or name not in ("AGENT", "TOKENS")]
    for name in names:
        table.add_column(
            name,
            no_wrap=True,
            ratio=1 if name == "DOING" else None,
            max_width=None if name == "DOING" else width // 4,
            justify="right" if name in ("QUIET", "TOKENS") else "left",
        )
    for cells in zip(*(columns[name] for name in names), strict=True):
        table.add_row(*cells)
    hidden = f"{len(rated) - len(shown):,} more below; `outlast ps` lists all. " if len(shown) < len(rated) else ""
    footer = [Text(), Text(safe(hidden + note), "dim", no_wrap=True, overflow="ellipsis")] if hidden or note else []
    return Group(header, Text(), table, *footer) if shown else Group(header, *footer)


def _rank(status: Status, health: status_lines.Diagnosis) -> tuple[int, str]:
    """Return a run's sort key: unhealthy, blocked, active, then ended. Ties go by id, so rows keep their places."""
    if health.is_wrong:
        return 0, status.run
    if status.is_active or status.state == "waiting_timer":
        return 2, status.run
    if status.is_terminal:
        return 3, status.run
    return 1, status.run


def _progress(status: Status, health: status_lines.Diagnosis, is_wide: bool) -> Text:
    if (operation := status_lines.worst(status)) is None:
        return Text()
    if not operation.total:
        return Text(safe(status_lines.amount(operation)), "dim")
    share = min(max(operation.current / operation.total, 0), 1)
    full = int(share * _BAR_CELLS)
    text = safe(status_lines.amount(operation)) if is_wide else f"{share:.0%}"
    return Text.assemble(
        ("━" * full, status_lines.style_of(health)), ("─" * (_BAR_CELLS - full), "bright_black"), " ", (text, "dim")
    )


def _quiet(status: Status) -> str:
    """Return how long it has been since the run last made progress."""
    operation = status_lines.worst(status)
    if operation and operation.state != "missing":
        return duration(operation.since_forward_progress_ms // 1000 * 1000)
    return status_lines.ago(status.updated_at).removesuffix(" ago")
