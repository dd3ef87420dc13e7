"""Inject faults into real workers and check the invariants. Prints its figures as JSON; exits 1 on a violation."""

import argparse
import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults.trial import run_trial


async def _stoppable(trial):
    """SIGTERM, like Ctrl-C, stops the trial's server and workers too."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    return await trial


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the schedule and what the model says")
    parser.add_argument("--faults", type=int, default=100, help="at least this many; every kind fires at least once")
    parser.add_argument("--bypass-receipts", action="store_true", help="break the workers, to see the checker fail")
    parser.add_argument("--keep", action="store_true", help="keep the store, ledger and logs of a trial that passes")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    folder, say = Path(tempfile.mkdtemp(prefix=f"outlast-faults-{args.seed}-")), partial(print, file=sys.stderr)
    say(f"Seed {args.seed}, in {folder}")
    stdout = os.dup(1)
    os.dup2(2, 1)  # Temporal's SDK may log to standard output while the server is down.
    work = run_trial(folder, args.seed, args.faults, bypass_receipts=args.bypass_receipts, on_fault=say)
    try:
        trial = asyncio.run(_stoppable(work))
    except (KeyboardInterrupt, asyncio.CancelledError):
        say(f"Stopped before the verdict. What it left is in {folder}.")
        return 130
    os.dup2(stdout, 1)
    print(json.dumps(trial.figures(), indent=2))
    if trial.violations:
        say(trial.failure())
        return 1
    if not args.keep:
        shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
