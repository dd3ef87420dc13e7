"""What `Tool` needs to know of another framework's tool."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outlast.core.spec import Effect, Policy
from outlast.tools.context import ToolContext


@dataclass(kw_only=True, eq=False)
class ForeignTool(ABC):
    name: str
    description: str
    schema: dict[str, Any]
    is_async: bool
    effect: Effect = "write"
    approval: Policy | Callable[..., Any] | None = None
    timeout_s: float | None = None
    by_client: bool = False
    source: Callable[..., Any] | None = None
    """The user's own function, if it is known."""
    is_plain = False
    """Its validators are the user's code, which may block."""

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for `run`, or raise `ToolError`."""

    @abstractmethod
    async def run(self, ctx: ToolContext, /, **kwargs: Any) -> Any: ...

    def run_blocking(self, ctx: ToolContext, /, **kwargs: Any) -> Any:
        """A sync tool cannot be stopped. Run this way, it is known for one, and its late outcome is recorded."""
        return asyncio.run(self.run(ctx, **kwargs))
