"""Workers with the plugin, and what Temporal does with an activity: attempts, timeouts, retries and pauses."""

import asyncio

from temporalio.api.failure.v1 import Failure
from temporalio.converter import DataConverter
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

from outlast.errors import StoreError
from outlast.receipts import ToolError
from outlast.receipts.keeper import Keeper
from outlast.receipts.sweeper import Sweeper
from outlast.store.receipts import StoredReceipts
from tests.simulation.medium import SimulatedStore
from tests.simulation.processes import Process

PAYLOADS, FAILURES = DataConverter.default.payload_converter, DataConverter.default.failure_converter


class Node:
    """A process that can reach the store. It can prove a worker dead only if that was on its own machine."""

    def __init__(self, world, name, machine):
        self.name, self.machine, self._world = name, machine, world
        self.process = Process(world.kernel, name)
        self.store = SimulatedStore(world.medium, self.process, world.random)
        self.stored = StoredReceipts(self.store, lambda: int(self.process.wall_clock_s() * 1000), self._fate)

    def _fate(self, incarnation):
        other = self._world.incarnations.get(incarnation)
        if other is None or other.machine != self.machine:
            return "unknown"
        return "dead" if other.process.is_dead else "alive"


class Worker(Node):
    def __init__(self, world, name, machine):
        super().__init__(world, name, machine)
        incarnation = f"{name}-{len(world.incarnations)}"
        world.incarnations[incarnation] = self
        self.keeper = Keeper(self.stored, name, incarnation, world.keep_s * 1000)
        self.process.start(Sweeper(self.keeper, self._announce, lambda _: None, self._is_workflow_open).run())

    async def _announce(self, receipt):
        self._world.say(f"{self.name} announces {receipt.id}.{receipt.attempts}")

    async def _is_workflow_open(self, receipt):
        return receipt.attempt is not None and receipt.attempt.caller.workflow_run in self._world.open_runs


class Server:
    def __init__(self, world):
        self._world = world
        self.attempts = {}
        """The tasks that workers run, as keys."""
        self.results_to_lose = self.tasks_to_delay = 0

    async def execute(self, name, function, timeout_s, max_attempts=0):
        """Return an activity's result as its workflow gets it, or raise `ActivityError`."""
        attempt = 0
        while True:
            attempt += 1
            result = await self._attempt(function, timeout_s)
            if not isinstance(result, Exception):
                return result
            is_application = isinstance(result, ApplicationError)
            if attempt == max_attempts or (is_application and result.non_retryable):
                ids = {"scheduled_event_id": 0, "started_event_id": 0, "identity": "", "activity_id": ""}
                raise ActivityError("It failed.", activity_type=name, retry_state=None, **ids) from result
            await asyncio.sleep(
                result.next_retry_delay.total_seconds() if is_application and result.next_retry_delay else 1
            )

    async def _attempt(self, function, timeout_s):
        world = self._world
        while (worker := world.some_worker()).process.is_dead:
            await asyncio.sleep(0.5)
        answer = asyncio.get_running_loop().create_future()
        task = worker.process.start(self._work(worker, function, answer))
        self.attempts[task] = None
        task.add_done_callback(self.attempts.pop)
        try:
            await asyncio.wait([answer], timeout=timeout_s)
        finally:
            if not answer.done() and world.random.random() < 0.3:  # Only an activity that heartbeats learns of it.
                self.cancel(task)
        return (
            answer.result()
            if answer.done()
            else TimeoutError("Timed out.", type=TimeoutType.START_TO_CLOSE, last_heartbeat_details=[])
        )

    @staticmethod
    def cancel(task):
        task.get_loop().call_soon(task.cancel)

    async def _work(self, worker, function, answer):
        try:
            if self.tasks_to_delay:
                self.tasks_to_delay -= 1
                await asyncio.sleep(self._world.random.choice([2, 10, 30]))
            result = PAYLOADS.from_payloads(PAYLOADS.to_payloads([await function(worker)]))[0]
        except (ApplicationError, StoreError, ConnectionError, ToolError) as error:
            FAILURES.to_failure(error, PAYLOADS, failure := Failure())
            result = FAILURES.from_failure(failure, PAYLOADS)
        except asyncio.CancelledError:
            result = ApplicationError("It was paused.", type="ActivityPause")
        if self.results_to_lose or worker.process.is_cut_off:
            self.results_to_lose = max(self.results_to_lose - 1, 0)
        else:
            answer.set_result(result)
