"""What the benchmarks share: a scratch home with a server of its own, and a way to report."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outlast.server.process import ensure_server, stop_server
from tests.support.world import World


@contextmanager
def scratch_world() -> Iterator[World]:
    with tempfile.TemporaryDirectory(prefix="outlast-bench-") as folder, World(Path(folder), "bench") as world:
        for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "OTEL_", "OUTLAST_STORE"))]:
            del os.environ[name]
        os.environ |= {"OUTLAST_HOME": str(world.home), "TEMPORAL_CONFIG_FILE": str(world.folder / "none.toml")}
        ensure_server(world.home)
        try:
            yield world
        finally:
            world.__exit__()  # Its workers first, or they would start the server again.
            stop_server(world.home)


def report(*rows: tuple[str, str] | tuple[str, str, bool]) -> None:
    """Print each row's name and figure. A third item says whether it meets its target."""
    for name, figure, *met in rows:
        print(f"{name:<62}{figure}{'' if all(met) else '   MISSED'}")
    if not all(all(row[2:]) for row in rows):
        sys.exit(1)
