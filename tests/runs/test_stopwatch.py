"""A worker reads its claim again before a write if time may have passed. Neither clock alone may hide that."""

from types import SimpleNamespace

import pytest

from outlast.activities.system import Stopwatch


@pytest.mark.parametrize(
    ("wall_ms", "monotonic_s"), [(-50_000, 40), (40_000, 0)], ids=["the clock is set back", "the machine sleeps"]
)
def test_forty_seconds_count_though(wall_ms, monotonic_s):
    clock = SimpleNamespace(now_ms=lambda: 0, monotonic_s=lambda: 0)
    stopwatch = Stopwatch(clock)

    clock.now_ms, clock.monotonic_s = lambda: wall_ms, lambda: monotonic_s

    assert stopwatch.elapsed_s() == 40
