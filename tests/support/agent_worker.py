"""Serves the agent files that it is given, as a user's own entry would."""

import asyncio
import logging
import sys

from outlast import Agent, OutlastError, Worker

if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    try:
        asyncio.run(Worker(*map(Agent.from_file, sys.argv[1:])).run())
    except OutlastError as error:
        sys.exit(str(error))
