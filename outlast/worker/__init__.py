"""The worker: its assembly, its recovery at start, and its shutdown. It may import everything but the CLI."""

from outlast.worker.worker import Worker

__all__ = ["Worker"]
