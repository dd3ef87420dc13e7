"""What every handle of one client shares: the store, and a connection that is made when it is first needed."""

import asyncio
from collections.abc import Callable
from datetime import timedelta

from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from outlast.client.priority import priority_of
from outlast.client.routing import Routing
from outlast.connection import Address, Connection, cluster_config, connect
from outlast.core.record import RunRecord
from outlast.errors import OutlastError
from outlast.home import home
from outlast.names import UID_MEMO, WORKFLOW_TASK_TIMEOUT_S, WORKFLOW_TYPE
from outlast.server.process import server_status
from outlast.store.base import Store
from outlast.store.journal import now_ms

RPC_TIMEOUT = timedelta(seconds=10)


class Backend:
    def __init__(self, store: Store, address: Address = None, *, starts_server: bool = True) -> None:
        self.store = store
        self.routing = Routing()
        self.now_ms: Callable[[], int] = now_ms
        self._address, self._starts_server = address, starts_server
        self._connection: Connection | None = None
        self._lock = asyncio.Lock()

    async def connection(self) -> Connection:
        if not self._starts_server and cluster_config() is None and server_status(home()) is None:
            raise OutlastError("The local server is not running.")
        async with self._lock:
            if self._connection is None:
                self._connection = await connect(self._address)
            return self._connection

    async def signal(self, record: RunRecord, name: str, command_id: str = "") -> None:
        """Tell the run's workflow to look in the store, starting it if it is not open."""
        await signal_with_start(await self.connection(), record, name, command_id)

    async def describe(self, run: str) -> WorkflowExecutionDescription | None:
        """Return Temporal's description of the run's workflow, or None if it has none or has forgotten it."""
        connection = await self.connection()
        with connection.explained():
            try:
                return await connection.temporal.get_workflow_handle(run).describe(rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND or error.message.lower().startswith("namespace"):
                    raise
                return None


async def signal_with_start(connection: Connection, record: RunRecord, name: str, command_id: str = "") -> None:
    with connection.explained("The command is stored, and a worker applies it once Temporal is back."):
        await connection.temporal.start_workflow(
            WORKFLOW_TYPE,
            {"uid": record.uid},
            id=record.run,
            task_queue=record.task_queue,
            memo={UID_MEMO: record.uid},
            task_timeout=timedelta(seconds=WORKFLOW_TASK_TIMEOUT_S),
            priority=priority_of(record),
            start_signal=name,
            start_signal_args=[{"id": command_id, "stored": True}],
            static_summary=f"Agent `{record.agent}`",
            rpc_timeout=RPC_TIMEOUT,
        )
