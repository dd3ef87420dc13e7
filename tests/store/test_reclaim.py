"""Deleted values leave a SQLite store's files."""

import random
import sqlite3
from contextlib import closing

from outlast.store import sqlite
from outlast.store.sqlite import SqliteStore


def on_disk(folder):
    return sum(file.stat().st_size for file in folder.glob("store.db*"))


def test_the_file_and_its_wal_shrink_while_another_connection_has_the_store_open(tmp_path):
    with closing(SqliteStore(tmp_path / "store.db")) as store, closing(SqliteStore(tmp_path / "store.db")) as other:
        for number in range(20):
            store.create(f"big/{number}", random.randbytes(500_000))
        other.create("kept", b"kept")
        store.delete(store.keys("big/"))
        assert on_disk(tmp_path) > 10_000_000

        store.reclaim()

        assert on_disk(tmp_path) < 100_000
        assert other.get(["kept"]) == [b"kept"]


def test_deleted_values_cannot_be_read_from_the_files(tmp_path):
    sizes = random.Random(1)
    with closing(SqliteStore(tmp_path / "store.db")) as store:
        for number in range(150):
            store.create(f"gone/{number}", b"hunter2!" * sizes.choice([1, 30, 100, 2000]))
            store.create(f"kept/{number}", b"harmless" * sizes.choice([1, 30, 100, 2000]))
        store.delete(store.keys("gone/"))
        store.reclaim()
        found = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*"))
    assert b"harmless" in found and b"hunter2!" not in found


def test_a_reader_that_never_ends_is_named_and_stops_no_writer(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sqlite, "_BUSY_TIMEOUT_S", 0.3)
    with closing(SqliteStore(tmp_path / "store.db")) as store, closing(sqlite3.connect(tmp_path / "store.db")) as db:
        store.create("a", bytes(100_000))
        db.execute("BEGIN")
        db.execute("SELECT * FROM objects").fetchall()
        store.delete(["a"])
        store.reclaim()
        assert "Another program is reading" in caplog.text
        assert store.create("b", b"b")
