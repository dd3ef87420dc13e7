"""`receipts`: list the activities that may or may not have taken effect, and settle one."""

import json
from argparse import Namespace
from typing import Any

from outlast.cli import status_lines
from outlast.cli.screen import Line, err, out
from outlast.client import Client, ReceiptStatus
from outlast.client.wording import call_label, why_uncertain
from outlast.core.text import one_line
from outlast.errors import UsageError

_CHOICES = {"If it took effect": "--done --result JSON", "If it did not": "--failed", "To run it again": "--retry"}
_SAID = {"done": "took effect", "failed": "did not take effect", "retry": "is to be run again"}


async def receipts(args: Namespace) -> int:
    verdicts: list[Any] = [name for name in _SAID if getattr(args, name)]
    if (args.action is None) == bool(args.id or verdicts or args.result) or (args.action and not args.id):
        raise UsageError("Write `outlast receipts`, or `outlast receipts resolve ID` with --done, --failed or --retry.")
    if args.action and len(verdicts) != 1:
        raise UsageError("Give one of --done, --failed and --retry.")
    async with await Client.open() as client:
        if args.action is None:
            return _list(await client.receipts(), args)
        settled = await client.resolve_receipt(args.id, verdicts[0], result=_result(args.result), why=args.why)
    if args.json:
        out.json(settled.plain())
    else:
        out.line(f"{settled.name} {_SAID[verdicts[0]]}. A worker tells workflow {one_line(settled.workflow, 200)}.")
    return 0


def _result(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError:
        raise UsageError("""--result must be JSON, such as '{"id": 7}', or '"text"' with its quotes.""") from None


def _list(found: list[ReceiptStatus], args: Namespace) -> int:
    if args.json:
        out.json([each.plain() for each in found])
    elif not found:
        err.line("No receipt is uncertain.")
    else:
        out.lines([line for each in found for line in ([], *_lines(each))][1:])
    return 0


def _lines(status: ReceiptStatus) -> list[Line]:
    facts = {
        "Workflow": status.workflow,
        "Web UI": status.link,
        "Arguments": json.dumps(status.arguments, ensure_ascii=False),
        "Key": status.key,
        "Started": f"{status_lines.ago(status.started_at)}, on {status.worker}",
        "Why": why_uncertain(status.reason, status.detail, may_still_act=status.may_still_act),
    }
    resolve = f"outlast receipts resolve {status.id}"
    commands = [status_lines.to_type(f"  {purpose}", f"{resolve} {flags}") for purpose, flags in _CHOICES.items()]
    heading: Line = [(call_label(status.name, status.arguments, 100), "bold"), "  ", ("uncertain", "yellow")]
    return [heading, *out.facts((name, one_line(fact, 5000)) for name, fact in facts.items() if fact), *commands]
