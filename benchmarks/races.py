"""The rows that compare: each contestant does the same work in turn, and then all go round again."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass

from temporalio.service import RPCError

from benchmarks import profile
from benchmarks.arena import Arena, Contestant


@dataclass(frozen=True)
class Race:
    rounds: int
    runs: int
    repeats: int
    peer_budget_s: float
    """A peer starts no trial that would take it past this. Every peer has one."""
    cap_s: float
    """A trial is stopped after this long."""


async def race(arena: Arena, names: list[str], plan: Race) -> dict:
    contestants = await _warmed(arena, names)
    trials: dict[str, list[dict]] = {name: [] for name in names}
    for repeat in range(plan.repeats):
        # The order turns about, so that a drift of the machine favours nobody.
        for contestant in contestants[::-1] if repeat % 2 else contestants:
            if _has_another_go(contestant, done := trials[contestant.name], plan):
                done.append(trial := await _trial(arena, contestant, plan))
                print(f"  {contestant.name}: {trial['failure'] or format(trial['ms'], '.1f') + ' ms'}", file=sys.stderr)
    return {"rounds": plan.rounds, "runs": plan.runs, "trials": trials}


async def profiled(arena: Arena, plan: Race) -> str:
    floor, outlast = await _warmed(arena, ["floor", "outlast"])
    least = await _trial(arena, floor, plan)
    await outlast.ask("start_profile")
    if (trial := await _trial(arena, outlast, plan))["failure"] or least["failure"]:
        raise RuntimeError(trial["failure"] or least["failure"])
    return profile.table(await outlast.ask("read_profile"), trial, least)


async def _warmed(arena: Arena, names: list[str]) -> list[Contestant]:
    contestants = [arena.enter(name) for name in names]
    await asyncio.gather(*(each.warm_up() for each in contestants))
    return contestants


def _has_another_go(contestant: Contestant, done: list[dict], plan: Race) -> bool:
    if not done or done[-1]["failure"]:
        return not done
    return not contestant.entry.is_peer or sum(each["seconds"] for each in [*done, done[-1]]) <= plan.peer_budget_s


async def _trial(arena: Arena, contestant: Contestant, plan: Race) -> dict:
    cpu_before = arena.cpu_s(contestant)
    try:
        async with asyncio.timeout(plan.cap_s):
            trial = await contestant.ask("race", rounds=plan.rounds, runs=plan.runs)
    except TimeoutError:
        contestant.kill()
        return {"failure": f"not done after {plan.cap_s:.0f} s", "seconds": plan.cap_s}
    trial |= {"ms": trial["seconds"] * 1000 / (plan.rounds * plan.runs), "cpu_s": arena.cpu_s(contestant, cpu_before)}
    trial |= {"memory_mb": contestant.memory_mb(), "history_events": 0, "history_bytes": 0}
    for workflow in trial["ids"] if contestant.entry.on_temporal else ():
        if not trial["failure"]:
            await arena.temporal.get_workflow_handle(workflow).result()  # The store has a run's end first.
        else:
            with suppress(RPCError):  # One that is left open would slow the others.
                await arena.temporal.get_workflow_handle(workflow).terminate()
        events, size_bytes = await arena.history(workflow)
        trial["history_events"] += events
        trial["history_bytes"] += size_bytes
    return trial
