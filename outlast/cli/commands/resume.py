"""`resume`, of one run or of all."""

import asyncio
from argparse import Namespace

from outlast.cli import status_lines, wait_lines
from outlast.cli.commands.background import detach
from outlast.cli.commands.run import leave_running, say_if_unserved
from outlast.cli.follow import WAITS_FOR_A_PERSON
from outlast.cli.foreground import Service, follow_run
from outlast.cli.screen import err, out
from outlast.client import Client, Run, Status
from outlast.errors import DamagedError, OutlastError, UsageError
from outlast.local_worker.wake import wake


async def resume(args: Namespace) -> int:
    if (args.run is None) != args.all:
        raise UsageError("Give a run's id or --all, and not both. `outlast ps` lists the open runs.")
    if args.limit and not args.all:
        raise UsageError("--limit goes with --all. Remove it.")
    if args.all and (args.agent or args.model):
        raise UsageError("--agent and --model change one run. Give its id in place of --all.")
    service = Service(args.grace)
    async with await Client.open() as client:
        if args.all:
            return await _resume_all(client, service, args)
        run = client.run(args.run)
        if args.agent or args.model:
            from outlast.cli.commands.restore import consequences, restore_and_wait

            if isinstance(restored := await restore_and_wait(run, "latest", args), int):
                return restored
            err.lines(consequences(restored))
        status, after = await run.stored_status(), await run.last_seq()
        if not status.has_ended:
            await wake(run, service)
            if not status.is_local:
                return await _leave_to_workers(run, as_json=args.json)
            if args.detach:
                return await leave_running(run, service, as_json=args.json)
        return await follow_run(run, service, after, as_json=args.json)


async def _leave_to_workers(run: Run, *, as_json: bool) -> int:
    status = await run.stored_status()
    if await run.is_served():
        err.line(f"Run {run.id} goes on with a worker on the task queue {status.task_queue}.")
    else:
        await say_if_unserved(run)
    err.line(*status_lines.to_type("To follow it", status_lines.typed("wait", run.id)))
    if as_json:
        out.json((await run.status()).plain())
    return 0


async def _resume_all(client: Client, service: Service, args: Namespace) -> int:
    runs, failures = await _wake_local_runs(client, service, args.limit)
    ends: dict[str, Status] = {}
    if args.detach:
        await detach(runs, service)
    elif runs:

        async def follow(run: Run) -> None:
            try:
                status = await run.wait()
            except OutlastError as error:
                status = Status(run=run.id, agent="", state="error", error=str(error))
            ends[run.id] = status
            if not args.json:
                health = status_lines.health(status)
                out.line(run.id, "  ", (health.word, status_lines.style_of(health)), "  ", status_lines.doing(status))

        async def follow_all() -> None:
            await asyncio.gather(*map(follow, runs))

        with service.stoppable("To go on: outlast resume --all"):
            await service.during(follow_all(), runs)
    if args.json:
        out.json([(ends.get(run.id) or await run.stored_status()).plain() for run in runs])
    elif args.detach:
        out.lines([run.id] for run in runs)
    if service.signal:
        return service.stopped("outlast resume --all")
    blocked = [status for status in ends.values() if not status.is_terminal]
    for status in blocked:
        err.lines(status_lines.decisions(status, follow=True) + wait_lines.waits(status, follow=True))
    if failures or any(status.is_terminal and status.state != "complete" for status in ends.values()):
        return 1
    return WAITS_FOR_A_PERSON if blocked else 0


async def _wake_local_runs(client: Client, service: Service, limit: int | None) -> tuple[list[Run], int]:
    """Wake the open local runs, in triage order. Return them, and the number that could not be loaded."""
    found = await client.stored_runs()
    local = [status for status in found if status.is_local or not status.task_queue]
    runs: list[Run] = []
    taken = failures = 0
    for status in local:
        if taken == limit:
            break
        try:
            if not status.task_queue:
                raise DamagedError(f"Run {status.run} cannot be loaded. {status.error}")
            run = client.run(status.run)
            await wake(run, service)
        except (UsageError, DamagedError) as error:
            failures += 1
            err.line(("error: ", "bold red"), str(error))
            continue
        runs.append(run)
        if await run.is_served():
            err.line("Another process serves ", (run.id, "bold"))
        else:
            taken += 1
            err.line("Resuming ", (run.id, "bold"))
    if others := len(found) - len(local):
        err.line(
            (f"Left to their own workers: {status_lines.count(others, 'run')} that `outlast run` did not begin.", "dim")
        )
    elif not local:
        err.line("There are no open runs.")
    return runs, failures
