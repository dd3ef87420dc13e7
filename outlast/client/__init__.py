"""The Python API for starting, steering and looking at runs. It runs no agent, so it needs no keys and no tools."""

from outlast.client.client import Client
from outlast.client.run import Run, Turn
from outlast.client.status import Status

__all__ = ["Client", "Run", "Status", "Turn"]
