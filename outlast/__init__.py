"""Durable AI agents on Temporal. These names are the public Python API; each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.agent import Agent as Agent
    from outlast.child import run_agent as run_agent
    from outlast.client import Client as Client
    from outlast.client import Run as Run
    from outlast.client import Status as Status
    from outlast.client import Turn as Turn
    from outlast.core.content import File as File
    from outlast.core.content import Image as Image
    from outlast.core.content import Text as Text
    from outlast.core.deferred import Deferred as Deferred
    from outlast.core.events import Event as Event
    from outlast.embedded import local as local
    from outlast.errors import ConflictError as ConflictError
    from outlast.errors import OutlastError as OutlastError
    from outlast.errors import StoreError as StoreError
    from outlast.errors import TurnError as TurnError
    from outlast.errors import UnknownRunError as UnknownRunError
    from outlast.errors import UsageError as UsageError
    from outlast.payloads import data_converter as data_converter
    from outlast.plugin import OutlastPlugin as OutlastPlugin
    from outlast.tools.context import Done as Done
    from outlast.tools.context import NotDone as NotDone
    from outlast.tools.context import ToolContext as ToolContext
    from outlast.tools.context import ToolError as ToolError
    from outlast.tools.tool import tool as tool
    from outlast.worker import Worker as Worker

_NAMES = {
    "agent": ["Agent"],
    "child": ["run_agent"],
    "client": ["Client", "Run", "Status", "Turn"],
    "core.content": ["File", "Image", "Text"],
    "core.deferred": ["Deferred"],
    "core.events": ["Event"],
    "embedded": ["local"],
    "errors": ["ConflictError", "OutlastError", "StoreError", "TurnError", "UnknownRunError", "UsageError"],
    "payloads": ["data_converter"],
    "plugin": ["OutlastPlugin"],
    "tools.context": ["Done", "NotDone", "ToolContext", "ToolError"],
    "tools.tool": ["tool"],
    "worker": ["Worker"],
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'outlast' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"outlast.{_MODULE_OF[name]}"), name)
        return value
