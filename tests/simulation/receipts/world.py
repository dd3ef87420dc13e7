"""One world of workflows that pay: a stretch of faults, and then calm until all have ended."""

import asyncio
import hashlib
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from temporalio.exceptions import ActivityError

from outlast.client.receipts import _resolve
from outlast.core.events import shown_arguments
from outlast.core.receipts import Call, Caller, Question, Settlement
from outlast.errors import OutlastError
from outlast.receipts import failures
from outlast.receipts.arguments import digest
from outlast.receipts.keeper import Handling
from outlast.receipts.workflow_side import outcome_of
from outlast.store.base import off_loop
from outlast.store.receipt_views import uncertain_in
from tests.simulation import faults
from tests.simulation.base_world import BaseWorld
from tests.simulation.medium import Medium
from tests.simulation.receipts.bank import MISHAPS, Bank
from tests.simulation.receipts.temporal import FAILURES, PAYLOADS, Node, Server, Worker

_TIME_TO_END_S = 3000


@dataclass
class Plan:
    """One call of a workflow, with its activity's options."""

    order: str
    receipt: str
    timeout_s: float
    max_attempts: int
    reconciles: str
    fails_if_uncertain: bool
    waits: bool
    """False stands for a workflow whose worker has no plugin."""


class ReceiptWorld(BaseWorld):
    def __init__(self, seed, folder, max_steps=None):
        super().__init__(seed, random.Random(f"receipts {seed}"), max_steps)
        self.medium, self.bank, self.temporal = Medium(lambda *_: None), Bank(self), Server(self)
        self.keep_s = self.random.choice([200, 10**7, 10**7])
        self.incarnations, self.open_runs, self._workflows, self._ids = {}, {}, {}, 0

    def digest(self):
        return hashlib.sha256(repr(self.story).encode()).hexdigest()

    async def _live(self):
        chance = self.random
        self.workers += [Worker(self, f"worker{number}", number % 2) for number in range(chance.choice([1, 2, 3]))]
        self._process.start(self._restart_workers_and_send_people())
        weights = [chance.choice([0.2, 1, 1, 3]) for _ in FAULTS]
        pace_s, steps = chance.choice([0.5, 2, 4]), chance.randint(100, 300)
        while self.steps_taken < (steps if self._max_steps is None else self._max_steps):
            self.steps_taken += 1
            while len(self.open_runs) < 4:
                id = f"w{self._new_id()}"
                self._workflows[id] = [self._plan(id, at) for at in range(chance.randint(1, 3))]
                self._start(id)
            await asyncio.sleep(chance.expovariate(1 / pace_s))
            (fault,) = chance.choices(FAULTS, weights)
            if fault(self) is not False:
                self.count(fault.__name__.replace("_", " "))
        await self._calm_down()

    async def _calm_down(self):
        self.say("the faults stop")
        self.is_calm, self.mishaps = True, {}
        self.temporal.results_to_lose = self.temporal.tasks_to_delay = 0
        for worker in self.workers:
            worker.process.clock_error_s = 0
        deadline_s = self.kernel.now_s + _TIME_TO_END_S
        while (left := self._what_is_left()) and self.kernel.now_s < deadline_s:
            await asyncio.sleep(10)
        self.bank.require(not left, f"long after the faults, {left}")

    def _what_is_left(self):
        if self.open_runs:
            return f"the workflow {next(iter(self.open_runs))} still waits"
        kept = self.medium.keys("receipt/", 1) if self.keep_s < _TIME_TO_END_S else ()
        return f"{kept[0]} has not expired" if kept else ""

    async def _restart_workers_and_send_people(self):
        while True:
            await asyncio.sleep(self.random.choice([0.5, 1, 2, 8]))
            for at, worker in enumerate(self.workers):
                if worker.process.is_dead:
                    self.workers[at] = Worker(self, worker.name, worker.machine)
            if self.random.random() < 0.3:
                person = Node(self, "a person", 0)
                if self.random.random() < 0.3:
                    faults.set_trap(self, person, ("",))
                person.process.start(self._settle_receipts(person))

    async def _settle_receipts(self, person):
        """A person finds out the truth, and gives it later. They say "not done" only of an attempt that is over."""
        with suppress(OutlastError):
            for receipt in await off_loop(lambda: list(uncertain_in(person.stored))):
                payment = self.bank.payments.get(receipt.call.arguments["order"])
                living = (each for each in self.workers if not each.process.is_dead)
                if not payment and any(receipt.attempt.token in each.keeper.running for each in living):
                    continue
                verdict = "done" if payment else self.random.choice(["retry", "failed"])
                await asyncio.sleep(self.random.choice([0, 0, 1, 10]))
                settlement = Settlement(verdict=verdict, by="a person", command=f"c{self._new_id()}", at_ms=0)
                id = f"{receipt.id}.{receipt.attempts}"
                self.say(f"a person says {verdict} of {id}")
                await off_loop(_resolve, person.stored, id, settlement, payment and payment.id)

    def _plan(self, workflow, position):
        chance = self.random
        return Plan(
            order=f"key {self._ids // 12}" if chance.random() < 0.3 else f"order {workflow}.{position}",
            receipt=digest(workflow, position),
            timeout_s=chance.choice([2, 5, 20]),
            max_attempts=chance.choice([0, 0, 1, 3]),
            reconciles=chance.choice(["never", "never", "looks", "fences"]),
            fails_if_uncertain=chance.random() < 0.1,
            waits=chance.random() < 0.9,
        )

    def _start(self, workflow):
        run = f"{workflow}/r{self._new_id()}"
        self.open_runs[run] = task = self._process.start(self._workflow(run, self._workflows[workflow]))
        task.add_done_callback(lambda _: self.open_runs.pop(run))

    async def _workflow(self, run, plans):
        for position, plan in enumerate(plans):
            call, began_s = f"{run}#{position}", self.kernel.now_s
            caller = Caller(receipt=plan.receipt, workflow_run=run, position=position, waits=plan.waits)
            start = partial(self._activity, plan, call)
            activity = start(caller)
            if plan.waits:
                activity = outcome_of(
                    activity,
                    Question(caller=caller, name="pay", max_attempts=plan.max_attempts),
                    start,
                    partial(self._ask, plan),
                )
            try:
                result = await activity
            except ActivityError as error:
                self.say(f"{call} for {plan.order} fails: {error.cause}")
                if plan.waits and error.cause.type != failures.UNCERTAIN:
                    self.bank.on_failure(plan.order, call, began_s)
            else:
                self.say(f"{call} for {plan.order} gives {result}")
                self.bank.on_result(plan.order, call, result)

    def _handling(self, plan, caller):
        look_up = partial(self.bank.look_up, plan.order, fences=plan.reconciles == "fences")
        reconcile = None if plan.reconciles == "never" else look_up
        return Handling(caller, PAYLOADS, FAILURES, reconcile, plan.fails_if_uncertain)

    def _activity(self, plan, name, caller):
        key = plan.order if plan.order.startswith("key") else None
        where = {"namespace": "", "workflow": caller.workflow_run, "task_queue": ""}
        call = Call(name="pay", arguments=shown_arguments(f'{{"order": "{plan.order}"}}'), key=key, **where)

        async def attempt(worker):
            self.bank.under_way.setdefault(plan.order, []).append(state := {"is_fenced": False})
            pay = partial(self.bank.pay, plan.order, name, state)
            how = self._handling(plan, caller)
            return await worker.keeper.run(how, call, pay, plan.timeout_s * 1000, may_outlive=False)

        return self.temporal.execute("pay", attempt, plan.timeout_s, plan.max_attempts)

    def _ask(self, plan, question):
        def answer(worker):
            return worker.keeper.settle(self._handling(plan, question.caller), question)

        return self.temporal.execute("outlast.receipt", answer, 15)

    def reset(self):
        """Begin a workflow again, whether it is open or has ended. Its attempts that are under way go on."""
        workflow = self.random.choice(list(self._workflows)[-8:])
        self.say(f"{workflow} is reset")
        for run, task in self.open_runs.items():
            if run.startswith(f"{workflow}/"):
                task.cancel()
        self._start(workflow)

    def _new_id(self):
        self._ids += 1
        return self._ids

    def duration_s(self):
        return self.random.choice([0.01, 0.1, 0.3, 1, 1, 6]) * self.random.random()


def pause(world):
    if not (running := [each for each in world.temporal.attempts if not each.get_loop().is_dead]):
        return False
    world.say("an activity is paused")
    return world.temporal.cancel(world.random.choice(running))


def result_lost(world):
    world.temporal.results_to_lose += 1


def task_delayed(world):
    world.temporal.tasks_to_delay += 1


def clock_jumps(world):
    world.some_worker().process.clock_error_s = world.random.choice([-20, -1, 0, 1, 20])


def mishap(world):
    """This and the next are counted when they strike."""
    where = world.random.choice(["activity", "activity", "activity", "reconcile"])
    kinds = MISHAPS if where == "activity" else ("raises", "is slow", "is slow")
    world.mishaps.setdefault(where, []).append(world.random.choice(kinds))
    return False


def trap(world):
    faults.set_trap(world, world.some_worker(), ("/v/", "/v/", "receipts/", ""))
    return False


FAULTS = (
    *(faults.kill, faults.freeze, faults.partition, faults.store_fails, faults.store_hangs),
    *(ReceiptWorld.reset, pause, pause, result_lost, task_delayed, clock_jumps),
    *[mishap, trap] * 4,
)
