"""The rows that compare: each contestant does the same work in turn, and then all go round again."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass

from temporalio.service import RPCError

from benchmarks import profile
from benchmarks.arena import Arena, Contestant

MIN_TRIALS = 3


@dataclass(frozen=True)
class Race:
    rounds: int
    runs: int
    repeats: int
    budget_s: float
    """After `MIN_TRIALS`, a contestant starts no trial that would take it past this, unless it is `unhurried`."""
    cap_s: float
    """A trial is stopped after this long."""
    unhurried: tuple[str, ...] = ("outlast", "floor")
    left_out: tuple[str, ...] = ()
    """Unless they are asked for by name."""


async def race(arena: Arena, names: list[str], plan: Race) -> dict:
    contestants = [arena.enter(name) for name in names]
    trials: dict[str, list[dict]] = {name: [] for name in names}
    errors = await asyncio.gather(*(each.warm_up() for each in contestants), return_exceptions=True)
    for name, error in zip(names, errors, strict=True):
        trials[name] += [_broke(error)] if error else []
    for repeat in range(plan.repeats):
        # The order turns about, so that a drift of the machine favours nobody.
        for contestant in contestants[::-1] if repeat % 2 else contestants:
            if _has_another_go(contestant, done := trials[contestant.name], plan):
                done.append(trial := await _trial(arena, contestant, plan))
                print(f"  {contestant.name}: {trial['failure'] or format(trial['ms'], '.1f') + ' ms'}", file=sys.stderr)
    return {"rounds": plan.rounds, "runs": plan.runs, "trials": trials}


async def profiled(arena: Arena, plan: Race) -> str:
    floor, outlast = arena.enter("floor"), arena.enter("outlast")
    await asyncio.gather(floor.warm_up(), outlast.warm_up())
    least = await _trial(arena, floor, plan)
    await outlast.ask("start_profile")
    if (trial := await _trial(arena, outlast, plan))["failure"] or least["failure"]:
        raise RuntimeError(trial["failure"] or least["failure"])
    return profile.table(await outlast.ask("read_profile"), trial, least)


def _broke(error: BaseException) -> dict:
    print(error, file=sys.stderr)
    return {"failure": str(error).splitlines()[0], "seconds": 0}


def _has_another_go(contestant: Contestant, done: list[dict], plan: Race) -> bool:
    if not done or done[-1]["failure"]:
        return not done
    if contestant.name in plan.unhurried or len(done) < MIN_TRIALS:
        return True
    return sum(each["seconds"] for each in [*done, done[-1]]) <= plan.budget_s


async def _trial(arena: Arena, contestant: Contestant, plan: Race) -> dict:
    cpu_before = arena.cpu_s(contestant)
    try:
        async with asyncio.timeout(plan.cap_s):
            trial = await contestant.ask("race", rounds=plan.rounds, runs=plan.runs)
    except TimeoutError:
        contestant.kill()
        return {"failure": f"not done after {plan.cap_s:.0f} s", "seconds": plan.cap_s}
    except RuntimeError as error:
        return _broke(error)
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
