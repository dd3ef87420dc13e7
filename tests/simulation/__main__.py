"""Run simulated worlds until enough faults have struck. Exits with 0 if every invariant held in all of them."""

import argparse
import gc
import hashlib
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.simulation.bugs import BUGS, with_bug
from tests.simulation.receipts.world import ReceiptWorld
from tests.simulation.stand_ins import simulated_clock_and_ids, standing_in
from tests.simulation.story import told
from tests.simulation.world import World

_WORLDS_PER_SEED = 1_000_000


def collect_garbage_rarely():
    gc.freeze()
    gc.set_threshold(100_000)


def run_world(kind, number, folder, steps=None):
    """Return the world, and what went wrong in it."""
    world = kind(number, folder, steps)
    try:
        with (standing_in if kind is World else simulated_clock_and_ids)(world):
            world.run()
    except Exception as error:
        return world, error
    return world, None


def shortest_failure(world, error, folder):
    """Return the same world with the faults stopped as early as still makes it fail."""
    for steps in range(0, world.steps_taken, max(world.steps_taken // 15, 1)):
        shorter, its_error = run_world(type(world), world.seed, folder, steps)
        if its_error:
            return shorter, its_error
    return world, error


def report(world, error, options):
    print(told(world, error, is_whole=options.whole_story))
    bug = f" --bug {options.bug}" if options.bug else ""
    kind = " --receipts" if options.receipts else ""
    print(f"To see it again: python -m tests.simulation --world {world.seed} --steps {world.steps_taken}{kind}{bug}")


def simulate(options, folder):
    counts, digest, started_s = Counter(), hashlib.sha256(), time.perf_counter()
    numbers = itertools.count(options.seed * _WORLDS_PER_SEED) if options.world is None else [options.world]
    worlds = failures = 0
    for number in numbers:
        world, error = run_world(ReceiptWorld if options.receipts else World, number, folder, options.steps)
        worlds += 1
        counts += world.counts
        digest.update(world.digest().encode())
        if error and options.keep_going:
            print(f"World {number}: {error!r}"[:300], flush=True)
        elif error and options.world is None:
            report(*shortest_failure(world, error, folder), options)
        elif error or options.whole_story:
            report(world, error, options)
        failures += bool(error)
        if (error and not options.keep_going) or counts.total() >= options.faults:
            break
    print(", ".join(f"{name} {count:,}" for name, count in counts.most_common()))
    print(f"{counts.total():,} faults in {worlds:,} worlds, of which {failures} failed.")
    print(f"It took {time.perf_counter() - started_s:.0f} s.", file=sys.stderr)
    print(digest.hexdigest())
    return 1 if failures else 0


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="fixes everything that happens")
    parser.add_argument("--faults", type=int, default=1000, help="stop after the world in which this many have struck")
    parser.add_argument("--receipts", action="store_true", help="simulate plain activities with receipts, and no runs")
    parser.add_argument("--world", type=int, help="run only this world, as a failure names it")
    parser.add_argument("--steps", type=int, help="with --world: stop the faults after this many")
    parser.add_argument("--whole-story", action="store_true", help="print all that happened, and not only the end")
    parser.add_argument("--keep-going", action="store_true", help="name each world that fails, and go on")
    parser.add_argument("--bug", choices=BUGS, metavar="NAME", help="put in one of the deliberate bugs of bugs.py")
    options = parser.parse_args()
    collect_garbage_rarely()
    with tempfile.TemporaryDirectory() as folder, with_bug(options.bug):
        return simulate(options, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
