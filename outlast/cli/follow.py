"""Following one run to its answer: printing its events, saying what holds it up, and asking what it needs."""

import asyncio
import itertools
import time
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

from outlast.cli import status_lines, wait_lines
from outlast.cli.event_printer import EventPrinter
from outlast.cli.prompts import Keyboard
from outlast.cli.screen import err, is_one_screen, out, text_of
from outlast.client import Run, Status
from outlast.client.wording import Health, duration
from outlast.core.events import Pending
from outlast.errors import OutlastError

WAITS_FOR_A_PERSON = 3
_RECALLED_EVENTS = 300
_CHECK_EVERY_S = 1
_FRAME_S = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


async def first_of(*work: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> Any:
    """Return the result of whichever task ends first, and cancel the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Follower:
    def __init__(self, run: Run, after: int, keyboard: Keyboard | None, *, goal: str = "complete") -> None:
        """`goal` is the state that counts as success besides `complete`, such as `cancelled` after a cancel."""
        self.run, self._seq, self._keyboard, self._goal = run, after, keyboard, goal
        self._printer = EventPrinter(err)
        self._moved_s = self._began_s = time.monotonic()
        self._status_text = ""
        self._reported: set[object] = set()
        self._postponed: Pending | None = None
        """The question that the person has just left for later."""
        self._shown_waits: set[tuple[str, str | None]] = set()

    async def follow(self) -> None:
        """Follow the run until it ends, or waits for a person who is not at this terminal."""
        if self._seq:
            async for event in self.run.events(after=max(self._seq - _RECALLED_EVENTS, 0)):
                if event.seq <= self._seq:
                    self._printer.track(event)
        while True:
            await first_of(self._print_events("blocked"), self._watch_for_problems(), self._spin())
            status = await self.run.stored_status()
            if status.moves_by_itself or status.unapplied_commands or await self.run.last_seq() > self._seq:
                continue
            if status.is_terminal or status.state == self._goal:
                return
            if status.pending or status.state == "paused":
                if not await self._wait_for_person(status):
                    return
            elif self._has_nothing_to_wait_for(status):
                return
            else:
                await first_of(self._until_moved(status), self._watch_for_problems(), self._spin())

    def _has_nothing_to_wait_for(self, status: Status) -> bool:
        """Return whether a script must carry out a call, or the answer is in and only a later message is left."""
        if status.deferred:
            return any(each.by_client for each in status.deferred) and not self._keyboard
        return self._printer.has_turn_ended

    async def _print_events(self, until: Any) -> None:
        async with aclosing(self.run.events(after=self._seq, until=until, deltas=until != "now")) as events:
            async for event in events:
                self._printer.show(event)
                self._seq, self._moved_s, self._status_text = event.seq, time.monotonic(), ""

    async def _wait_for_person(self, status: Status) -> bool:
        """Ask the person at the terminal, or wait for an answer from elsewhere. Return whether to go on following."""
        if not (self._keyboard and self._keyboard.is_ours):
            return False
        if status.state == "paused" or not status.pending:
            err.lines(status_lines.decisions(status, follow=False))
            return await self._until_moved(status)
        goes_on = bool(await first_of(self._keyboard.ask(self.run, status.pending[0]), self._until_moved(status)))
        self._postponed = None if goes_on else status.pending[0]
        return goes_on

    async def _until_moved(self, status: Status) -> bool:
        """Wait until the run's state or requests change, as when someone answers from another shell."""
        while True:
            await asyncio.sleep(0.2)
            now = await self.run.stored_status()
            has_news = not status.pending and now.last_seq != status.last_seq
            if has_news or (now.state, now.pending, now.deferred) != (status.state, status.pending, status.deferred):
                return True

    async def _spin(self) -> None:
        if not err.can_redraw:
            await asyncio.Event().wait()
        try:
            for frame in itertools.cycle(_SPINNER):
                await asyncio.sleep(_FRAME_S)
                if time.monotonic() - self._moved_s > 2 * _FRAME_S:
                    err.passing(
                        f"{frame} {self._status_text or ', '.join(self._printer.open_steps.values()) or 'working'}"
                    )
        finally:
            err.end_line()

    async def _watch_for_problems(self) -> None:
        """While the log is quiet, ask Temporal why. Report each problem once, after two checks in a row find it."""
        before: dict[object, str] = {}
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            problems = await self._find_problems() if time.monotonic() - self._moved_s >= _CHECK_EVERY_S / 2 else {}
            for key in [key for key in problems if key in before and key not in self._reported]:
                self._reported.add(key)
                self._printer.forget_last_call()
                err.line(("! ", "bold yellow"), (problems[key], "yellow"))
            before = problems

    async def _find_problems(self) -> dict[object, str]:
        """Return a message for each thing that holds the run up, and update the text beside the spinner."""
        try:
            status = await self.run.status()
        except OutlastError as error:
            return {"unreachable": str(error)}
        self._show_new_waits(status)
        found: dict[object, str] = {}
        for operation in status_lines.under_way(status):
            health = status_lines.health_of(operation)
            if health.is_wrong or health.word is Health.WAITING:
                alone = status.model_copy(update={"operations": (operation,)})
                fix = " " + text_of(status_lines.remedy(alone)) if health.is_wrong else ""
                name = "" if operation.state == "missing" else f"{status_lines.name_of(operation)} is {health.word}. "
                found[operation.step or self._seq, health.word] = f"{name}{health.why}{fix}"
        for pending in status.pending:  # It is asked here once the running calls have ended.
            command = status_lines.typed("status", status.run)
            found[pending.call] = f"{pending.tool} ({pending.call}) also waits for a decision. See `{command}`."
        if shown := status_lines.worst(status):
            word, tail = status_lines.health_of(shown).word, (shown.tail or "").strip().rpartition("\n")[2]
            doing = status_lines.doing(status) if word is Health.WORKING else f"{word} {status_lines.doing(status)}"
            self._status_text = " · ".join(filter(None, [doing, tail]))
        elif status.wake_at or status.deferred:
            self._status_text = f"{status_lines.health(status).word} {status_lines.doing(status)}"
        return found

    def _show_new_waits(self, status: Status) -> None:
        """Say what the run waits for once it has nothing else to do, and the first time also how to leave."""
        waits = {(each.call, each.deadline) for each in (*status.deferred, *status.timers) if each.kind != "backoff"}
        waits |= {(each.id, each.at) for each in status.scheduled}
        if waits - self._shown_waits and not status.is_active:
            self._printer.forget_last_call()
            err.lines(wait_lines.waits(status) + ([] if self._shown_waits else wait_lines.how_to_leave(status)))
            self._shown_waits = waits

    async def conclude(self, *, as_json: bool = False, was_stopped: bool = False) -> int | None:
        """Print the answer, or what the run waits for. Return the exit status, or None if a signal stopped it first."""
        await self._print_events("now")
        status = await self.run.stored_status()
        err.end_line()
        if as_json:
            out.json(status.plain())
        if was_stopped and not status.has_ended:
            return None
        if not status.is_terminal:
            served = await self.run.is_served()
            err.lines(wait_lines.waits(status, follow=status.is_local and not served))
            if status.state == "waiting_timer" and not status.timers:
                return self._conclude_before_scheduled(status, as_json=as_json)
            err.lines(status_lines.decisions(status, follow=status.is_local and not served, asked=self._postponed))
            if status.is_active:  # It was answered elsewhere just as this command gave up on it.
                verb = "resume" if status.is_local else "wait"
                err.line(
                    *status_lines.to_type("The run has more to do. To go on", status_lines.typed(verb, status.run))
                )
            return 0 if status.state == self._goal else WAITS_FOR_A_PERSON
        if status.state == "complete":
            self._print_answer(status, as_json=as_json)
            if self._printer.answer is not None and err.is_terminal:
                err.line((self._tally(status), "dim"))
            return 0
        if status.state == "error":
            err.line(("error: ", "bold red"), f"Run {status.run} failed: {status.error}")
        else:
            err.line(f"Run {status.run} was {status.state}.")
        if status.state != "cancelled":
            err.line(
                *status_lines.to_type("To go on", status_lines.typed("send", status.run, "Go on", options="--follow"))
            )
        return 0 if status.state == self._goal else 1

    def _conclude_before_scheduled(self, status: Status, *, as_json: bool) -> int:
        self._print_answer(status, as_json=as_json)
        if status.error:
            err.line(("error: ", "bold red"), f"The turn of {status.run} failed: {status.error}")
        if status.is_local:
            resume = status_lines.typed("resume", status.run, options="--detach")
            err.line(*status_lines.to_type("A scheduled message needs a process that serves the run", resume))
        return 0 if status.result is not None or self._goal == "interrupted" else 1

    def _print_answer(self, status: Status, *, as_json: bool) -> None:
        is_shown = self._printer.answer is not None and is_one_screen()
        if not as_json and not is_shown and status.result:
            out.line(status.result.removesuffix("\n"))

    def _tally(self, status: Status) -> str:
        usage, took = status.usage, duration((time.monotonic() - self._began_s) * 1000)
        return f"\nDone in {took} · {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out · {status.run}"
