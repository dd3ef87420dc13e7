"""A fleet with a run in each state that asks something of a person."""

import asyncio
from contextlib import asynccontextmanager, suppress

from outlast import Agent, ToolContext, Worker, tool
from outlast.core.content import Reply, Text, Usage
from outlast.errors import ConflictError
from outlast.models import ScriptedModel, call
from tests.support.world import until_state

CART = """def total(items):
    amount = sum(item.price + item.count for item in items)
    return amount.quantize(Decimal("0.01"))
"""
FINDING = """The cart **adds** the count to the price where it should multiply. It is a one-line change in `cart.py`.

| Items | Charged | Should be |
|---|--:|--:|
| 2 at 5.50 | 7.50 | 11.00 |
"""


@tool(effect="read")
def run_tests(path: str) -> str:
    """Run tests."""
    colours = " ".join(f"\x1b[{code}m{code}\x1b[0m" for code in (*range(30, 38), *range(90, 98), *range(41, 48)))
    return f"\x1b[31mFAILED\x1b[0m tests/test_cart.py::test_two_of_a_kind - assert 7.50 == 11.00\n{colours}"


@tool(effect="write")
def refund(order: str, cents: int, reason: str) -> str:
    """Refund an order."""
    raise TimeoutError("the payment provider did not answer")


@tool(effect="read")
async def crawl(ctx: ToolContext, site: str) -> str:
    """Read a site."""
    ctx.progress(14, total=40, units="pages")
    ctx.output("/docs/pricing\n/docs/limits\n")
    return await asyncio.Future()


def _model(*replies):
    def reply(number, parts):
        usage = Usage(input_tokens=4200 + 1900 * number, output_tokens=240, cost_usd=0.0162 + 0.0057 * number)
        return Reply(parts=tuple(Text(text=part) if isinstance(part, str) else part for part in parts), usage=usage)

    return ScriptedModel([reply(*each) for each in enumerate(replies)])


def _agents():
    fixer = _model(
        ["I will run the tests first, to see what fails.", call("run_tests", path="tests/")],
        [call("search", pattern="def total"), call("read_file", path="cart.py")],
        [FINDING],
        [call("edit_file", path="cart.py", old_string="item.price + item.count", new_string="item.price * item.count")],
        ["It is fixed."],
    )
    deploy = call("shell", command="./deploy.sh --env production --tag v2.14.0 --canary 10%")
    payment = call("refund", order="A-1042", cents=12900, reason="Arrived broken")
    question = call("ask_user", question="Should the newsletter go to trial accounts too, or only to paying ones?")
    draft = "Version 2.14 fixes cart totals for repeated items, and makes checkout faster on phones."
    fields = {
        "fixer": {
            "model": fixer,
            "tools": [run_tests, "search", "read_file", "edit_file"],
            "workspace": {"snapshots": True},
            "stages": {"investigate": {"next": "patch"}, "patch": {}},
            "regions": {"house-rules": {"kind": "pinned", "max_tokens": 200, "text": "Keep each change small. " * 12}},
        },
        "releaser": {"model": _model([deploy]), "tools": ["shell"]},
        "support": {"model": _model([payment]), "tools": [refund]},
        "marketer": {"model": _model([question]), "tools": ["ask_user"]},
        "writer": {"model": _model([draft]), "stages": {"draft": {"interactive": True, "next": "post"}, "post": {}}},
        "auditor": {"model": _model([call("list_dir", path=".")]), "tools": ["list_dir"], "limits": {"max_steps": 1}},
        "researcher": {"model": _model([call("crawl", site="the docs")]), "tools": [crawl]},
        "reporter": {"model": _model(["Sign-ups rose 4% this week, and refunds fell."])},
    }
    return [Agent(name=name, **given) for name, given in fields.items()]


RUNS = {
    "fix-cart-total": (
        "Two of the same item cost too little at checkout. Find out why and fix it.",
        "waiting_approval",
    ),
    "release-2.14": ("Release 2.14.", "waiting_approval"),
    "ticket-4821": ("It came broken.", "waiting_resolution"),
    "march-newsletter": ("Send the newsletter.", "waiting_input"),
    "release-notes": ("Write the release notes.", "waiting_input"),
    "licence-audit": ("Check our licences.", "waiting_input"),
    "pricing-survey": ("Summarise our pricing pages.", "running"),
    "weekly-report": ("Write the weekly report.", "complete"),
}
LABELS = {"ticket-4821": {"team": "billing", "customer": "c-207"}, "release-2.14": {"team": "platform"}}


@asynccontextmanager
async def scene(client, workspace):
    (workspace / "cart.py").write_text(CART)
    agents, runs = _agents(), []
    async with Worker(*agents, name="worker-1", grace=0):
        for agent, (run, (message, state)) in zip(agents, RUNS.items(), strict=True):
            options = {"run": run, "workspace": workspace, "by": "Operator", "labels": LABELS.get(run)}
            runs.append((await client.send(agent, message, **options)).run)
            await until_state(runs[-1], state)
        yield runs
        for run in runs:
            with suppress(ConflictError):  # It has ended.
                await run.cancel()
        for run in runs:
            await run.wait("ended")
