"""Real PostgreSQL and S3 servers for tests. They are installed from conda-forge into the user's cache on first use.

    with Postgres() as server:  server.new_store() is the address of an empty store; also stop(), start() and sql()
    with S3() as server:        the same, on SeaweedFS

`python tests/support/stores.py` installs them ahead of time.
"""

import asyncio
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import filelock
import platformdirs

PACKAGES = ["postgresql >=17,<19", "seaweedfs >=4.18,<5"]
PASSWORD = "hunter2-of-the-store"
_NOBODY = 65534


def install():
    """The folder of the programs. PostgreSQL will not run as root, and nobody else may enter root's cache."""
    cache = Path("/var/cache/outlast-tests") if os.geteuid() == 0 else platformdirs.user_cache_path("outlast-tests")
    prefix = cache / "stores"

    async def fetch():
        import rattler

        records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / "stores.lock"):
        if not (prefix / "installed").exists():
            with ThreadPoolExecutor() as pool:  # The caller may be on an event loop.
                pool.submit(asyncio.run, fetch()).result()
            subprocess.run(["chmod", "-R", "a+rX", cache], check=True)
            (prefix / "installed").touch()
    return prefix / "bin"


def free_ports(count):
    """From below the range that the system hands out, so that none is taken while its server restarts."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port := 10_000 + secrets.randbelow(20_000))))
                ports.append(port)
    return ports


class _Server:
    def __enter__(self):
        self.bin, self.folder, self._process = install(), Path(tempfile.mkdtemp(prefix="outlast-store-")), None
        try:
            self._set_up()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._process:
            self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _options(self):
        return {"cwd": self.folder, "env": {"HOME": str(self.folder), "LC_ALL": "C"}, "stdin": subprocess.DEVNULL}

    def _spawn(self, argv, is_ready):
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log, **self._options())
        deadline = time.monotonic() + 120
        while True:
            try:
                return is_ready()
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise AssertionError((self.folder / "log").read_text()[-3000:]) from error
            time.sleep(0.1)


class Postgres(_Server):
    """Its defaults are the worst that a store may meet: commits that are not durable, and a language's sort order."""

    def _options(self):
        as_nobody = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        return super()._options() | as_nobody

    def _set_up(self):
        (self.port,) = free_ports(1)
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        if os.geteuid() == 0:
            os.chown(self.folder, _NOBODY, _NOBODY)
        flags = "-D data -U outlast --pwfile=password -A scram-sha-256 -E UTF8 --no-sync"
        order = "--locale-provider=icu --icu-locale=en-US"
        argv = [self.bin / "initdb", *flags.split(), *order.split()]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, **self._options())

    def start(self):
        settings = "listen_addresses=127.0.0.1 unix_socket_directories= synchronous_commit=off wal_writer_delay=10s"
        argv = [self.bin / "postgres", "-D", "data", "-p", self.port, *(f"--{each}" for each in settings.split())]
        self._spawn(argv, lambda: self.sql("SELECT 1"))

    def stop(self):
        """As a crash does: no checkpoint, and what was not yet in the WAL's files is lost."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, database="postgres"):
        return f"postgresql://outlast:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as db:
            db.execute("SET synchronous_commit = on")
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_store(self):
        self.sql(f"CREATE SCHEMA {(name := 's' + secrets.token_hex(6))}")
        return f"{self.url()}?options=-csearch_path%3D{name}"


class S3(_Server):
    """Every address has keys and this server's endpoint, so that the client never looks elsewhere for either."""

    def _set_up(self):
        self.port, *self._ports = free_ports(8)
        users = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": PASSWORD}], "actions": actions}
            for name, actions in users.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def start(self):
        names = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("filer", "master", "volume") for kind in ("", ".grpc")),
        ]
        ports = [f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)]
        flags = (
            "-dir=. -ip=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false -master.peers=none "
            "-volume.max=20 -volume.minFreeSpace=0 "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        )
        self._spawn([self.bin / "weed", "server", *flags.split(), f"-s3.port={self.port}", *ports], self._make_bucket)

    def _make_bucket(self):
        from obstore.store import S3Store

        with suppress(OSError):  # It is there after a restart.
            build_opener(ProxyHandler({})).open(
                Request(f"http://127.0.0.1:{self._ports[1]}/buckets/runs/", method="POST"), timeout=10
            ).close()
        keys = {"access_key_id": "writer", "secret_access_key": PASSWORD, "endpoint": f"http://127.0.0.1:{self.port}"}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        for _ in range(2):  # It may take one write, and then none until it is 15 s old.
            S3Store("runs", **keys, **options).put(secrets.token_hex(8), b"ready", mode="create")

    def stop(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:  # It makes these in /tmp, whatever it is told.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def new_store(self):
        return f"s3://writer:{PASSWORD}@runs/{secrets.token_hex(6)}?endpoint=http://127.0.0.1:{self.port}"


if __name__ == "__main__":
    install()
