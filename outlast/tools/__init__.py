"""Tools: the `@tool` decorator, the context that a tool is given, and the built-in tools. May import `core`."""
