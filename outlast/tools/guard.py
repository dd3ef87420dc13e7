"""No process outlives the step or the worker that owns it.

Each process that a tool starts gets a mark in its environment, naming the worker's incarnation and the step, and its
descendants inherit it. The end of the step kills what carries the step's mark. A guardian process does the same for
the whole incarnation when the worker dies. The step is found in a context variable, so whatever the application
around the worker starts is left as it is.
"""

import asyncio
import functools
import hashlib
import os
import secrets
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any

from outlast.tools import processes
from outlast.tools.processes import Process

__all__ = ["Guard", "Step", "sweep"]

_current: ContextVar["Step | None"] = ContextVar("outlast_step", default=None)
_ENV_POSITION = 10
"""Where `env` is among the arguments of `subprocess.Popen`."""


def _variable(incarnation: str) -> str:
    """The incarnation is in the name, so that a worker that runs under another's tool passes on both marks."""
    return "OUTLAST_STEP_" + hashlib.sha256(incarnation.encode(errors="replace")).hexdigest()[:24].upper()


def sweep(incarnation: str) -> int:
    """End what an incarnation left running, and say how many processes that was. It must be proven dead."""
    return processes.end(f"{_variable(incarnation)}=")


class Guard:
    """Owns the processes that the tools of one worker start."""

    def __init__(self, incarnation: str) -> None:
        self._variable = _variable(incarnation)
        self._pid, self._since = processes.identify(os.getpid()) or (os.getpid(), 0)
        self._lock = threading.Lock()
        self._guardian: subprocess.Popen[bytes] | None = None
        self._children: set[Process] = set()
        self._closed = False
        _watch_process_starts()

    @contextmanager
    def step(self) -> Iterator["Step"]:
        """Processes started in this block, or in a task or thread with a copy of its context, end with it."""
        step = Step(self)
        token = _current.set(step)
        try:
            yield step
        except BaseException as error:
            step._cut_off |= isinstance(error, TimeoutError) or not isinstance(error, Exception)
            raise
        finally:
            step._over = True
            step._end()
            _current.reset(token)

    def close(self) -> None:
        """End every step's processes, and the guardian. Tools can start no more."""
        with self._lock:
            self._closed = True
            guardian, self._guardian = self._guardian, None
        if guardian:
            processes.end(f"{self._variable}=", set(self._children), self._since)
            _dismiss(guardian)

    def _start_guardian(self) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("The worker has stopped, so this tool call cannot start a process.")
            if self._guardian:
                if self._guardian.poll() is None:
                    return
                _dismiss(self._guardian)
            command = processes.command_line("guard", str(self._pid), f"{self._variable}=", str(self._since))
            # An empty context, or the guardian would belong to the step.
            self._guardian = Context().run(
                lambda: subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=os.path.abspath(os.sep),
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            )
        self._tell("+", set(self._children))

    def _tell(self, sign: str, children: Iterable[Process]) -> None:
        """The guardian is told of direct children, since one may drop its environment."""
        with self._lock:
            for child in children:
                (self._children.add if sign == "+" else self._children.discard)(child)
                if self._guardian and self._guardian.stdin:
                    with suppress(OSError):  # A guardian that was killed is replaced at the next start.
                        self._guardian.stdin.write(f"{sign} {child[0]} {child[1]}\n".encode())


def _dismiss(guardian: "subprocess.Popen[bytes]") -> None:
    with guardian:
        guardian.kill()


class Step:
    """The processes of one tool call."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._id = secrets.token_hex(8)
        self._lock = threading.RLock()
        self._children: set[Process] = set()
        self._used = self._cut_off = self._over = False
        self.has_started_any = False

    def kill(self) -> None:
        """End the step's processes now, and let it start no more. Safe to call from any thread."""
        self._cut_off = True
        self._end()

    def _end(self) -> None:
        if os.getpid() != self._guard._pid:
            return
        with self._lock:
            if self._used:
                processes.end(f"{self._guard._variable}={self._id}", self._children, self._guard._since)
                self._guard._tell("-", self._children)
                self._children, self._used = set(), False
                # Reaps the children whose Popen was dropped, which otherwise wait for the next Popen.
                getattr(subprocess, "_cleanup", lambda: None)()

    def _owns_caller(self) -> bool:
        """A task that a tool left behind belongs to the application. The thread of a call that was cut off does not."""
        return not self._over or (self._cut_off and asyncio._get_running_loop() is None)

    def _mark(self, env: Mapping[Any, Any] | None) -> dict[Any, Any]:
        if self._cut_off:
            raise RuntimeError("This tool call was stopped, so it cannot start a process.")
        if os.getpid() == self._guard._pid:
            self._guard._start_guardian()
            self._used = self.has_started_any = True
        return {**(os.environ if env is None else env), self._guard._variable: self._id}

    def _start(self, start: Callable[[Mapping[Any, Any] | None], int], env: Mapping[Any, Any] | None) -> None:
        if os.getpid() != self._guard._pid:  # In a fork the locks may be held by threads that are not there.
            start(self._mark(env))
            return
        # Under the lock, a kill comes either before the start, and prevents it, or after, and finds the process.
        with self._lock:
            if not self._owns_caller():
                start(env)
            elif child := processes.identify(start(self._mark(env))):
                self._children.add(child)
                self._guard._tell("+", [child])


def marked(env: Mapping[str, str]) -> Mapping[str, str]:
    """`env` with the current step's mark, for a process that may not be started through `subprocess`, as on uvloop."""
    step = _current.get()
    if step is None or not step._owns_caller():
        return env
    with step._lock:
        return step._mark(env)


@functools.cache
def _watch_process_starts() -> None:
    """Wrap `subprocess.Popen`, which asyncio uses too, and `os.system`. Outside a step they do as they always did."""
    popen: Callable[..., None] = subprocess.Popen.__init__
    system = os.system

    @functools.wraps(popen)
    def watched_popen(self: "subprocess.Popen[Any]", /, *args: Any, **kwargs: Any) -> None:
        step = _current.get()
        if step is None or not step._owns_caller():
            popen(self, *args, **kwargs)
            return
        by_position = len(args) > _ENV_POSITION

        def start(env: Mapping[Any, Any] | None) -> int:
            if by_position:
                popen(self, *args[:_ENV_POSITION], env, *args[_ENV_POSITION + 1 :], **kwargs)
            else:
                popen(self, *args, **{**kwargs, "env": env})
            return self.pid

        step._start(start, args[_ENV_POSITION] if by_position else kwargs.get("env"))

    @functools.wraps(system)
    def watched_system(command: Any) -> int:
        step = _current.get()
        if step is None or not step._owns_caller():
            return system(command)
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return code if os.name != "posix" else -code if code < 0 else code << 8

    subprocess.Popen.__init__ = watched_popen  # type: ignore[method-assign, assignment]
    os.system = watched_system
