"""Tools from MCP servers. Only `connection` imports the SDK, and it is imported in a thread when first needed."""

from outlast.tools.mcp.server import McpServer
from outlast.tools.mcp.settings import KEYS

__all__ = ["KEYS", "McpServer"]
