"""Ways to type a command: with pipes, in the background, or at a terminal."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import struct
import subprocess
import sys
import termios
import time
from contextlib import chdir, suppress
from typing import NamedTuple

import psutil

from outlast.cli import main

OUTLAST = (sys.executable, "-m", "outlast")
_TAKE_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.SIG_DFL)  # It is ignored if the tests run as a background job.
os.execv(sys.argv[1], sys.argv[1:])
"""


def wait_for(condition, what="a condition", timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.03)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def exits(self, code):
        assert self.code == code and "Traceback" not in self.err, self
        return self

    def offered(self, start):
        """The words of the command that it said to type."""
        found = re.search(rf"outlast ({re.escape(start)}[^#\n]*)", self.out + self.err)
        assert found, self
        return shlex.split(found[1])


class Job:
    def __init__(self, world, name, argv, **options):
        self._out, self._err = world.folder / f"{name}.out", world.folder / f"{name}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = world.spawn(*OUTLAST, *argv, **{"stdout": out, "stderr": err} | options)

    def shown(self):
        return self._out.read_text() + self._err.read_text()

    def expect(self, text):
        wait_for(lambda: text in self.shown(), lambda: f"{text!r} in {self.shown()!r}")

    def end(self, signal=None):
        if signal:
            self.process.send_signal(signal)
        return Done(self.process.wait(120), self._out.read_text(), self._err.read_text())


class Terminal:
    """A command with a controlling terminal, where Ctrl-C is a keystroke."""

    def __init__(self, world, argv, **options):
        self.keys, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = world.spawn(*argv, env={"TERM": "xterm"}, start_new_session=True, **streams | options)
        os.close(theirs)
        self.raw, self._seen = b"", 0

    @property
    def text(self):
        with suppress(OSError):
            while select.select([self.keys], [], [], 0)[0] and (data := os.read(self.keys, 65536)):
                self.raw += data
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw.decode(errors="ignore"))

    def expect(self, text):
        wait_for(lambda: text in self.text[self._seen :], lambda: f"{text!r} in {self.text!r}")
        self._seen = self.text.index(text, self._seen) + len(text)

    def type(self, keys):
        os.write(self.keys, keys.encode())

    def end(self):
        wait_for(lambda: self.text is not None and self.process.poll() is not None, lambda: f"an exit: {self.text!r}")
        assert "Traceback" not in self.text
        return self.process.returncode


class Shell:
    def __init__(self, world, capfd):
        self.world, self._capfd = world, capfd
        self._jobs, self._terminals, self._detached = 0, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for terminal in self._terminals:
            os.close(terminal.keys)
        for process in self._detached:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def __call__(self, *argv, input=None, **options):
        """A process of its own, to its end."""
        if input is None:
            return self.job(*argv, **options).end()
        job = self.job(*argv, stdin=subprocess.PIPE, **options)
        job.process.communicate(input)
        return job.end()

    def quick(self, *argv):
        """The same entry in this process, which saves the imports. For commands that serve nothing."""
        self._capfd.readouterr()
        try:
            with chdir(self.world.workspace):
                code = main([str(each) for each in argv])
        except SystemExit as exit:
            code = exit.code
        return Done(code, *self._capfd.readouterr())

    def job(self, *argv, **options):
        self._jobs += 1
        return Job(self.world, f"job{self._jobs}", argv, **options)

    def terminal(self, *argv, script='exec "$@"'):
        """`script` is the shell line that runs the command, which is "$@"."""
        command = (sys.executable, "-c", _TAKE_TERMINAL, "/bin/sh", "-c", script, "sh", *OUTLAST, *argv)
        self._terminals.append(Terminal(self.world, command))
        return self._terminals[-1]

    def detached(self, done):
        """The background process that a command said it started. It is killed when the test ends."""
        self._detached.append(psutil.Process(int(re.search(r"by process (\d+)", done.exits(0).err)[1])))
        return self._detached[-1]

    def status(self, run):
        return self.quick("status", "--json", "--", run).exits(0).json

    def until_state(self, run, state):
        return wait_for(lambda: (now := self.status(run))["state"] == state and now, f"{run} to be {state}")

    def until_line(self, line, file="ledger"):
        wait_for(lambda: line in self.world.lines(file), f"{line!r} in {file}")
