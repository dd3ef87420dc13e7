"""What the routes of one app share: the client, and what the operator allows."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi import Path as InPath

from outlast.client import Client, ReceiptStatus, Run, StateCache
from outlast.connection import workflow_link
from outlast.core.text import one_line
from outlast.paths import confine
from outlast.web.errors import RefusalError
from outlast.web.schemas import ID
from outlast.web.tokens import Tokens

T = TypeVar("T")


@dataclass
class Site:
    tokens: Tokens
    workspace_root: Path | None
    temporal_ui: str | None
    given_client: Client | None
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Ends the waits and streams, which would keep a server from stopping."""
    watched: StateCache = field(default_factory=StateCache)
    _own_client: Client | None = None
    _opening: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def client(self) -> Client:
        """Return the client, opening it at the first request. An app mounted in another is not told when it starts."""
        if self.given_client:
            return self.given_client
        async with self._opening:
            self._own_client = self._own_client or await Client.open()
            return self._own_client

    async def close(self) -> None:
        client, self._own_client = self._own_client, None
        if client:
            await client.close()

    async def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> T | None:
        """Return the result of `work`, or None if the time runs out or the server stops first."""
        working, closing = asyncio.create_task(work), asyncio.create_task(self.closing.wait())
        try:
            await asyncio.wait([working, closing], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return working.result() if working.done() else None
        finally:
            working.cancel()
            closing.cancel()

    def linked(self, receipt: ReceiptStatus) -> dict[str, Any]:
        """Return a receipt as JSON, with a link into this server's choice of Temporal's Web UI."""
        link = (
            workflow_link(receipt.namespace, receipt.workflow, self.temporal_ui) if self.temporal_ui else receipt.link
        )
        return receipt.plain() | {"link": link}

    async def queue_for(self, agent: str) -> str:
        client = await self.client()
        if queue := (await client.served_agents(agent)).get(agent):
            return queue
        others = ", ".join(list(await client.served_agents())[:20]) or "none"
        raise RefusalError(
            "not_served",
            f"No worker serves an agent named {agent} (served: {others}). Start one with `outlast worker FILE`.",
        )

    async def workspace(self, given: str | None) -> Path | None:
        """Return the folder that a caller asks for, and raise unless the operator allows it."""
        if given is None:
            return None
        if (root := self.workspace_root) is None:
            raise RefusalError(
                "forbidden", "Callers may not choose a workspace. The operator can allow that with --workspace-root."
            )
        if not given.isprintable():
            raise RefusalError("invalid", "`workspace` may hold only printable characters.")
        try:
            return await asyncio.to_thread(confine, root, given.strip())
        except OSError:
            raise RefusalError(
                "forbidden", f"The workspace {one_line(given, 100)} is outside the root. Name a folder inside it."
            ) from None


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


TheSite = Annotated[Site, Depends(_site)]


async def _run(site: TheSite, run: Annotated[str, InPath(pattern=ID, description="The run's id.")]) -> Run:
    return (await site.client()).run(run)


TheRun = Annotated[Run, Depends(_run)]
