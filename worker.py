"""A production worker. Copy this file, and list your own agents and what their tools need.

The cluster, the store and the worker's limits come from the environment: see docs/reference.md.
"""

import asyncio
import logging
import sys

from outlast import Agent, OutlastError, Worker


async def main() -> None:
    agents = [Agent.from_file(path) for path in sys.argv[1:] or ["examples/coder.toml"]]
    await Worker(*agents, deps=None).run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    try:
        asyncio.run(main())
    except OutlastError as error:
        sys.exit(str(error))
