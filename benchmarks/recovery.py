"""How soon a restarted worker moves a run again, and whether it recovers many in triage order; and how soon an
interrupt takes effect."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from datetime import datetime

from benchmarks.bench import report, scratch_world
from outlast import Client
from tests.support.mock_model import MockModel, Step, Tries, call
from tests.support.world import World, script_call, until

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


async def restart_once(world: World, run: str, rounds: int) -> tuple[float, float]:
    """Seconds from the start of `outlast run`, and of `outlast resume` after a SIGKILL, to a model request."""
    looks = [call("look", line=str(number)) for number in range(rounds)]
    with MockModel([*looks, Tries(Step("one two", block_after=1), "Done.")]) as mock:
        agent, outlast = world.agent_file(mock.spec("openai"), tools=["look"]), (sys.executable, "-m", "outlast")
        started = time.monotonic()
        first = world.spawn(*outlast, "run", agent, "Go.", "--id", run, **QUIET)
        await asyncio.to_thread(mock.wait_until_blocked)
        world.kill(first)
        restarted = time.monotonic()
        assert await asyncio.to_thread(world.spawn(*outlast, "resume", run, **QUIET).wait) == 0
        world.check(run)
        return mock.requests[0].at - started, mock.requests[-1].at - restarted


async def recover_many(world: World, count: int) -> tuple[float, float, bool]:
    """Seconds until the first and the last run works again, and whether they were recovered in triage order."""

    def script(request):
        return call("append", line="a") if request.messages[0].text == "ask" else call("look", line="a", gate="never")

    with MockModel(script) as mock:
        world.agent_file(mock.spec("openai"), tools=["look", "append"], extra='[approvals]\nappend = "ask"')
        (world.workspace / "looks").unlink()
        worker, active = world.worker(), count - len(range(0, count, 4))
        async with await Client.connect() as client:
            for number in range(count):
                await client.send(world.name, "work" if number % 4 else "ask")
            await until(lambda: len(world.lines("looks")) == active, timeout_s=300)

            async def all_have_settled():
                return len(await client.runs(states=["waiting_approval"])) == count - active

            await until(all_have_settled)
            world.kill(worker)
            expected = await client.runs()
            restarted = time.monotonic()
            world.worker()
            await until(lambda: len(world.lines("looks")) > active)
            first_s = time.monotonic() - restarted
            await until(lambda: len(world.lines("looks")) == 2 * active, timeout_s=300)
            last_s = time.monotonic() - restarted
            # A run that waits for a person has nothing to recover.
            ends = [world.events(each.run, "step.ended")[-1] for each in expected[:active]]
            closed = [round(datetime.fromisoformat(end.at).timestamp() * 1000) for end in ends]
    is_in_order = closed == sorted(closed)
    return first_s, last_s, is_in_order and {end.reason for end in ends} == {"worker_restarted"}


async def interrupt_s(world: World) -> float:
    """The slowest of five interrupts of a shell command that ignores SIGTERM, from the call to the turn's end."""
    command = script_call("shell", command="trap '' TERM; echo begun >> begun; sleep 600")
    world.agent_file([[command]], tools=["shell"], extra='[approvals]\nshell = "allow"')
    worker, times_s = world.worker(), []
    async with await Client.connect() as client:
        for _ in range(5):
            run = (await client.send(world.name, "Go.")).run
            await until(lambda: len(world.lines("begun")) > len(times_s))
            started = time.monotonic()
            await run.interrupt()
            assert (await run.wait()).state == "interrupted"
            times_s.append(time.monotonic() - started)
    worker.terminate()
    await asyncio.to_thread(worker.wait)
    return max(times_s)


async def measure(world: World, count: int) -> None:
    rows = []
    for rounds in (0, 80):
        pairs = [await restart_once(world, f"restart-{rounds}-{number}", rounds) for number in range(3)]
        cold_s, again_s = (statistics.median(each) for each in zip(*pairs, strict=True))
        figure = f"{again_s:.2f} s, against {cold_s:.2f} s: {again_s - cold_s:+.2f} s"
        rows.append(
            (f"Restart in round {rounds + 1}, against a cold run (at most +1.5 s)", figure, again_s <= cold_s + 1.5)
        )
    stop_s = await interrupt_s(world)
    rows.append(("An interrupt ends a stubborn command within (at most 2 s)", f"{stop_s:.2f} s", stop_s <= 2))
    first_s, last_s, is_in_order = await recover_many(world, count)
    report(
        *rows,
        (f"{count} open runs: the first and the last work again after", f"{first_s:.1f} s and {last_s:.1f} s"),
        ("  recovered in triage order", "yes" if is_in_order else "no", is_in_order),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    count = max(parser.parse_args().runs, 2)
    with scratch_world() as world:
        asyncio.run(measure(world, count))
