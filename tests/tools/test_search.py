import dataclasses
import os

import pytest

from outlast.tools.context import ToolError


@pytest.fixture(autouse=True)
def tree(work):
    files = {
        ".gitignore": b"\xef\xbb\xbfbuild/\r\n*.log\r\n!\r\n",
        ".git/config": b"needle",
        "a.py": b"one\r\nNeedle\r\nneedle \xff\r\ntwo\r\n",
        "binary": b"\0needle",
        "build/out.py": b"needle",
        "node_modules/x.ts": b"needle",
        "src/.gitignore": b"!keep.log\n/local.ts",
        "src/deep/b.tsx": "needle".encode("utf-16"),
        "src/drop.log": b"needle",
        "src/keep.log": b"needle",
        "src/local.ts": b"needle",
    }
    for name, data in files.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(data)
    (work.parent / "outside").write_text("needle")
    (work / "link").symlink_to("../outside")
    (work / "up").symlink_to("..")
    os.mkfifo(work / "pipe")


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({}, ["a.py:3:needle \ufffd", "src/deep/b.tsx:1:needle", "src/keep.log:1:needle"]),
        ({"path": "src"}, ["src/deep/b.tsx:1:needle", "src/keep.log:1:needle"]),
        ({"path": "build"}, ["build/out.py:1:needle"]),
        ({"path": "src/drop.log"}, ["src/drop.log:1:needle"]),
        ({"glob": "*.{ts,tsx}"}, ["src/deep/b.tsx:1:needle"]),
        ({"glob": "deep/*", "path": "src"}, ["src/deep/b.tsx:1:needle"]),
        ({"glob": "!src/**"}, ["a.py:3:needle \ufffd"]),
        ({"glob": "*.ts", "include_ignored": True}, ["node_modules/x.ts:1:needle", "src/local.ts:1:needle"]),
        ({"pattern": "", "glob": "**/*.py"}, ["a.py"]),
        ({"pattern": "^needle$", "ignore_case": True, "path": "a.py"}, ["a.py:2:Needle"]),
        ({"pattern": "Needle|one", "context": 1}, ["a.py:1:one", "a.py:2:Needle", "a.py-3-needle \ufffd"]),
    ],
)
async def test_search_finds_what_git_would_track_unless_told_otherwise(use, arguments, lines):
    assert (await use("search", **{"pattern": "needle", **arguments})).split("\n") == lines


async def test_search_says_when_it_found_nothing_or_left_something_out(use, work):
    assert (await use("search", pattern="absent")).startswith("No matches.")
    assert "more than these 2 results" in await use("search", pattern="needle", limit=2)
    (work / "huge").write_bytes(b"x" * (17 << 20))
    assert "over 16 MiB: 1" in await use("search", pattern="needle")


async def test_a_match_in_a_long_line_is_shown_with_its_surroundings(use, work):
    (work / "min.js").write_text("x" * 9000 + "thimble" + "y" * 9000)
    found = await use("search", pattern="thimble")
    assert "xthimbley" in found
    assert len(found) < 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"pattern": "f("}, "not a valid regular expression"), ({"glob": "a\\"}, "glob"), ({"path": "scr"}, "mean src")],
)
async def test_a_bad_search_says_what_is_wrong(use, arguments, message):
    with pytest.raises(ToolError, match=message):
        await use("search", **arguments)


async def test_a_pattern_that_never_ends_is_stopped(use, ctx, work):
    (work / "z").write_text("a" * 100 + "!")
    with pytest.raises(ToolError, match=r"stopped after 0\.5 s"):
        await use("search", ctx=dataclasses.replace(ctx, _timeout_s=0.5), pattern="(a+)+$")


async def test_search_imports_nothing_from_the_workspace(use, work, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(work))
    (work / "json.py").write_text("raise SystemExit(1)")
    assert await use("search", pattern="Needle") == "a.py:2:Needle"
