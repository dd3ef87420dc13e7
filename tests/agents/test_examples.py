"""Each example, through `outlast run`, a SIGKILL and `outlast resume`, with its model behind real HTTP."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.support.mock_model import MockModel, Step, Tries, call
from tests.support.world import ROOT, until


class Session:
    def __init__(self, world, mock):
        self.world, self.run = world, world.name
        self.env = mock.env() | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def start(self, *argv):
        return self.world.spawn(sys.executable, "-m", "outlast", *argv, env=self.env, stdout=subprocess.PIPE, text=True)

    def begin(self, example, *options):
        return self.start("run", ROOT / "examples" / example, "Go.", "--id", self.run, "--model", "openai:m", *options)

    async def end(self, process, code=0):
        out, _ = await asyncio.to_thread(process.communicate)
        assert process.returncode == code
        return out


async def test_the_staged_coder_plans_is_reviewed_and_is_held_to_its_tests(world, client):
    (world.workspace / "double.py").write_text("def double(n):\n    return n + 2\n")
    (world.workspace / "test_double.py").write_text(
        "from double import double\n\ndef test_it():\n    assert double(3) == 6\n"
    )
    replies = iter(
        [
            call("update_checklist", add=["Multiply"]),
            "I will multiply.",
            call("update_checklist", done=[1]),
            "Done already.",
            call("edit_file", path="double.py", old_string="n + 2", new_string="n * 2"),
            Step("It is fixed", block_after=1),
            "It is fixed.",
        ]
    )
    with MockModel(lambda request: "A plan." if request.prompt.startswith("You compact") else next(replies)) as mock:
        session = Session(world, mock)
        await session.end(session.begin("staged-coder.toml"), 3)
        (review,) = (await client.run(session.run).status()).pending
        process = session.start("approve", session.run, review.call, "--follow")
        await asyncio.to_thread(mock.wait_until_blocked)
        world.kill(process)

        assert await session.end(session.start("resume", session.run)) == "It is fixed.\n"
        assert not mock.rejected
    assert [end for end in world.ends(session.run) if not end.startswith(("model completed", "update"))] == [
        "gate failed tool_error",
        "edit_file completed",
        "model interrupted worker_restarted",
        "gate completed",
    ]
    world.check(session.run)


async def test_the_reviewer_reviews_each_file_once(world):
    names = [f"m{number}.py" for number in range(6)]
    for name in (*names, "ignored.py"):
        (world.workspace / name).write_text("x = 1\n")
    (world.workspace / ".gitignore").write_text("ignored.py\n")
    cut_off = Tries(Step('{"findings": []}', block_after=1), '{"findings": []}')

    def script(request):
        if request.prompt.startswith("You lead"):
            return f"{json.dumps(request.raw).count('The result for')} files are sound."
        name = request.messages[0].text.split()[-1].removesuffix(".")
        if len(request.messages) == 1:
            return call("read_file", path=name)
        return cut_off if name == "m4.py" else '{"findings": []}'

    with MockModel(script) as mock:
        session = Session(world, mock)
        process = session.begin("reviewer.toml")
        await asyncio.to_thread(mock.wait_until_blocked)
        world.kill(process)

        assert await session.end(session.start("resume", session.run)) == "6 files are sound.\n"
    started = [each for each in world.events(session.run, "step.started") if each.child]
    assert [each.arguments["item"] for each in started] == names
    for each in started:
        assert world.check(each.child).head.turns == 1
    world.check(session.run)


async def test_the_operations_agent_scales_and_restarts_once(world):
    report = {"cause": "load", "actions": ["scaled", "restarted"], "healthy": True}
    acts = [
        call("add_replicas", service="checkout", count=2),
        call("restart_service", service="payments", reason="hung"),
    ]
    with MockModel(
        [call("list_services"), Step(calls=acts, text="Acting now", block_after=1), json.dumps(report)]
    ) as mock:
        session = Session(world, mock)
        process = session.begin("operations.py", "--yes")
        await asyncio.to_thread(mock.wait_until_blocked)
        with closing(sqlite3.connect(world.workspace / "fleet.db", isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")  # Holds both calls in flight.
            mock.release()
            await until(lambda: sum(each.effect in ("write", "idempotent") for each in world.events(session.run)) == 2)
            world.kill(process)
            db.execute("ROLLBACK")

            assert json.loads(await session.end(session.start("resume", session.run))) == report
            services = db.execute("SELECT name, replicas, restarts FROM services ORDER BY name").fetchall()
    assert services == [("checkout", 4, 0), ("payments", 2, 1), ("web", 3, 0)]
    assert "restart_service uncertain worker_restarted" in world.ends(session.run)
    world.check(session.run)
