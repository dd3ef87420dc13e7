"""`Agent`: a checked definition, split into its data (`AgentSpec`) and what only a worker holds (`Bindings`).

Each part of a definition has a module that reads it. A mistake is a `UsageError` that names its key.
"""

from outlast.agent.bindings import Bindings
from outlast.agent.definition import Agent, with_model
from outlast.agent.tables import naming

__all__ = ["Agent", "Bindings", "naming", "with_model"]
