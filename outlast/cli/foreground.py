"""Following a run while this process serves it, and stopping on a signal."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from outlast.cli import status_lines
from outlast.cli.follow import Follower
from outlast.cli.no_input import no_input
from outlast.cli.prompts import keyboard
from outlast.cli.screen import err
from outlast.client import Run
from outlast.local_worker.local_runs import LocalRuns


class Service(LocalRuns):
    """Serves local runs until a signal comes."""

    signal = 0

    @contextmanager
    def stoppable(self, exit_hint: str) -> Iterator[None]:
        from outlast.worker.signals import stop_signals

        loop = asyncio.get_running_loop()

        def stop(number: int) -> None:
            self.signal = number
            self.request_stop(loop)

        with stop_signals(stop, exit_hint), no_input():
            yield

    def stopped(self, command: str) -> int:
        """Print the command that goes on with the run, and return the exit status for the signal."""
        if self.signal == signal.SIGINT and err.is_terminal:
            err.line()  # After the terminal's own ^C.
        err.line(*status_lines.to_type("Stopped. To go on", command))
        return 128 + self.signal


async def follow_run(
    run: Run,
    service: Service | None,
    after: int,
    *,
    as_json: bool = False,
    goal: str = "complete",
    stdin_is_spent: bool = False,
    is_introduced: bool = False,
) -> int:
    """Follow a run from event `after`, and return the exit status. With a `service`, also serve it if it is local."""
    status = await run.stored_status()
    with keyboard(stdin_is_spent=stdin_is_spent) as keys:
        follower = Follower(run, after, keys, goal=goal)
        if status.has_ended:
            return await follower.conclude(as_json=as_json) or 0
        await run.ensure_connected()
        if service is None or not status.is_local:
            if not is_introduced:
                await introduce(run)
            try:
                await follower.follow()
            except asyncio.CancelledError:
                command = status_lines.typed("wait", run.id)
                err.lines([[], status_lines.to_type("The run is not stopped. To follow it again", command)])
                raise
            return await follower.conclude(as_json=as_json) or 0

        command = status_lines.typed("resume", run.id)
        is_elsewhere = await run.is_served()
        if not is_elsewhere:
            await service.load(run)
        with service.stoppable(f"To go on: {command}"):
            if not is_introduced:
                await introduce(run)
            if is_elsewhere:
                err.line(("Another process serves it, so this one follows.", "dim"))
            await service.during(follower.follow(), [run])
            code = await follower.conclude(as_json=as_json, was_stopped=bool(service.signal))
        if code is None and not service.worker.has_started and is_elsewhere:
            err.line(*status_lines.to_type("Another process still serves the run. To follow it again", command))
            return 128 + service.signal
        return service.stopped(command) if code is None else code


async def introduce(run: Run) -> None:
    """Print the run's id, with its link in Temporal's Web UI."""
    await run.ensure_connected()
    link = run.link()
    err.line(("Run ", "dim"), (run.id, "bold"), (f"  {link}" if link else "", "dim"))
