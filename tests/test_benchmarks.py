"""The benchmark's own machinery at a tiny size, with no peers. No time is held against a target here."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil

from benchmarks import table
from tests.support.world import ROOT


def test_the_command_measures_rows_prints_their_table_and_leaves_no_process(bare):
    options = ["--scale=0.001", "--repeats=1", "--only=outlast,floor", f"--out={bare.folder}"]
    argv = [sys.executable, "-m", "benchmarks", "medium", "waiting", *options]
    (scratch := bare.folder / "scratch").mkdir()
    process = bare.spawn(*argv, cwd=ROOT, env={"TMPDIR": str(scratch)}, stdout=subprocess.PIPE, text=True)
    printed, _ = process.communicate()

    medium, waiting = (json.loads((bare.folder / f"{row}.json").read_text()) for row in ("medium", "waiting"))
    (ours,), (floor,) = medium["trials"]["outlast"], medium["trials"]["floor"]
    assert (ours["failure"], ours["calls"], floor["failure"]) == ("", 2, "")
    assert ours["history_events"] > 12 and floor["history_events"] > 2 * 12
    assert waiting["states"] == {"waiting_approval": 10}
    assert waiting["sleeping"]["states"] == {"waiting_timer": 10} and min(waiting["sleeping"]["late_s"]) >= 0
    assert printed.strip() == table.markdown({"medium": medium, "waiting": waiting})
    assert process.returncode == (not table.is_met({"medium": medium, "waiting": waiting}))
    assert not list(scratch.glob("outlast-bench-*"))
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            assert not each.environ().get("HOME", "").startswith(str(scratch))
            assert not each.cwd().startswith(str(scratch))


def test_a_target_is_judged_by_medians_against_the_faster_setting_of_a_peer():
    def result(**times):
        trials = {name.replace("_", "-"): [{"ms": ms, "failure": ""} for ms in each] for name, each in times.items()}
        return {"short": {"rounds": 100, "runs": 1, "trials": trials}}

    assert table.is_met(result(outlast=[14, 13, 90], floor=[24], pydantic_temporal=[28]))
    assert not table.is_met(result(outlast=[15, 15, 1], floor=[24]))
    assert not table.is_met(result(outlast=[14], pydantic_temporal=[99], pydantic_temporal_long=[27]))
    assert not table.is_met({"short": {"rounds": 1, "runs": 1, "trials": {"outlast": [{"failure": "It broke."}]}}})
