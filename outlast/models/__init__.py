"""Model adapters behind one protocol, `Model`. May import `core`.

The names here are public: what it takes to write a model of one's own, and to script one for a test.
"""

from outlast.core.content import File, Image, Message, Native, Reasoning, Reply, Text, ToolCall, ToolResult, Usage
from outlast.models.base import Delta, Model, ModelError, ModelRequest
from outlast.models.scripted import ScriptedModel, call

__all__ = [
    "Delta",
    "File",
    "Image",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "Native",
    "Reasoning",
    "Reply",
    "ScriptedModel",
    "Text",
    "ToolCall",
    "ToolResult",
    "Usage",
    "call",
]
