"""Try each deliberate bug, or those that are named. Exits with 0 if the simulation catches all of them."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from tests.simulation.__main__ import collect_garbage_rarely, run_world
from tests.simulation.bugs import BUGS, RECEIPT_BUGS, with_bug
from tests.simulation.receipts.world import ReceiptWorld
from tests.simulation.world import World


def catch(name, max_faults, folder):
    """Return how the bug was caught, or None. A world counts only if it passes without the bug."""
    faults, kind = 0, ReceiptWorld if name in RECEIPT_BUGS else World
    for number in itertools.count():
        with with_bug(name):
            world, error = run_world(kind, number, folder)
        faults += world.counts.total()
        if error and not run_world(kind, number, folder)[1]:
            return f"in world {number}, after {faults:,} faults: {str(error).splitlines()[0][:150]}"
        if faults >= max_faults:
            break
    return None


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation.catch", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BUG", help=", ".join(BUGS))
    parser.add_argument("--faults", type=int, default=100_000, help="give up on a bug after this many")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BUGS]:
        parser.error(f"there is no bug {unknown[0]}. --help lists them")
    collect_garbage_rarely()
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or BUGS:
            how = catch(name, options.faults, Path(folder))
            missed += how is None
            print(f"{name}: {f'caught {how}' if how else 'MISSED'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
