"""The `shell` tool."""

import asyncio
import codecs
import os
import re
import shutil
import signal
import subprocess
from collections import deque
from typing import Annotated, cast

from pydantic import BeforeValidator, Field

from outlast.core.base import MAX_OUTPUT_BYTES
from outlast.core.settings import parse_duration
from outlast.errors import UsageError
from outlast.tools import guard, processes
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.environment import environment, withheld_logins
from outlast.tools.sandbox import SandboxSettings, sandbox_for
from outlast.tools.sandbox.command import ConfinedCommand
from outlast.worker_secrets import current_redactor

DEFAULT_TIMEOUT_S = 120.0
MAX_COMMAND_BYTES = 128_000
"""Linux takes no single argument over 128 KiB."""
_TAIL_BYTES = 64 * 1024
_NOTES_BYTES = 1024
_STOP_S = 1.5
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_duration)]
_WANTS_LOGIN = re.compile(r"\b40[137]\b|authenticat|unauthori[sz]ed|credentials|user(name)? for", re.IGNORECASE)


class _Output:
    """A command's output as text. Past the limit it keeps the start and the end, where the verdict usually is."""

    def __init__(self, ctx: ToolContext) -> None:
        self._ctx = ctx
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._redactor = current_redactor()
        self._unfinished = ""
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._read_bytes = self._tail_bytes = self._cut_bytes = 0

    def add(self, data: bytes, *, final: bool = False) -> None:
        text = self._decoder.decode(data, final)
        self._read_bytes += len(data)
        if data:
            self._ctx.progress(self._read_bytes, units="bytes")
        if text:
            self._ctx.output(text)
        if final:
            text = self._redactor.redact(self._unfinished + text)
        else:
            text, self._unfinished = self._redactor.split(self._unfinished + text)
        # The limit is on what is stored, and one bad byte becomes three.
        valid = text.encode()
        room = MAX_OUTPUT_BYTES - _TAIL_BYTES - _NOTES_BYTES - len(self._head)
        self._head += valid[:room]
        if rest := valid[room:]:
            self._tail.append(rest)
            self._tail_bytes += len(rest)
            while self._tail_bytes - len(self._tail[0]) >= _TAIL_BYTES:
                dropped = len(self._tail.popleft())
                self._tail_bytes -= dropped
                self._cut_bytes += dropped

    def finish(self) -> str:
        self.add(b"", final=True)
        tail = b"".join(self._tail)
        cut = self._cut_bytes + max(0, len(tail) - _TAIL_BYTES)
        if not cut:
            return (self._head + tail).decode()
        note = f"\n[Output is over the limit: {cut:,} bytes were cut here.]\n"
        return self._head.decode(errors="ignore") + note + tail[-_TAIL_BYTES:].decode(errors="ignore")


class _Command(asyncio.SubprocessProtocol):
    """Receives a command's output, and reports its exit separately from the end of that output.

    A process that escaped could keep the output open for ever.
    """

    def __init__(self, output: _Output) -> None:
        self.output = output
        self.report = b""
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 1:
            self.output.add(data)
        else:
            self.report += data

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def _within(seconds: float, event: asyncio.Event) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return event.is_set()


async def _start(
    ctx: ToolContext, command: str, variables: dict[str, str], protocol: _Command, wrapper: list[str]
) -> asyncio.SubprocessTransport:
    loop = asyncio.get_running_loop()
    env = guard.marked({**variables, "PWD": os.path.abspath(ctx.workspace)})
    if os.name != "posix":
        transport, _ = await loop.subprocess_shell(
            lambda: protocol, command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, cwd=ctx.workspace, env=env
        )
        return transport
    program = processes.command_line("supervise", str(os.getpid()), *wrapper, shutil.which("bash") or "/bin/sh")
    # In a session of its own, a Ctrl-C on the worker's terminal does not cut the command off.
    transport, _ = await loop.subprocess_exec(
        lambda: protocol, *program, cwd=ctx.workspace, env=env, start_new_session=True
    )
    cast(asyncio.WriteTransport, transport.get_pipe_transport(0)).write(command.encode() + b"\0")
    return transport


async def _stop(transport: asyncio.SubprocessTransport, protocol: _Command, root: processes.Process | None) -> None:
    try:
        if control := transport.get_pipe_transport(0):
            control.close()
            await _within(_STOP_S, protocol.exited)
    finally:
        if not protocol.exited.is_set() and root:
            processes.end(None, [root], root[1])


async def shell(ctx: ToolContext, command: str, timeout: Timeout | None = None) -> str:
    """Run a bash command (cmd.exe on Windows) in the workspace. Returns stdout and stderr, and the exit status.

    Each call starts a new shell, so `cd` and variables do not carry over. There is no input and no terminal.
    Background processes are stopped when the command ends: start a server and use it in the same command.
    To read, search or change files, prefer the file tools.

    Args:
        command: The command. It may have several lines.
        timeout: Seconds after which the command is stopped. The default is 120.
    """
    return await run_command(ctx, command, timeout, ctx._sandbox)


def _confined(ctx: ToolContext, settings: SandboxSettings, variables: dict[str, str]) -> ConfinedCommand | None:
    try:
        sandbox = sandbox_for(settings)
        return ConfinedCommand(sandbox, settings, ctx.workspace, variables) if sandbox else None
    except (UsageError, OSError) as error:
        raise ToolError(f"{error} Nothing was run.") from None


async def run_command(ctx: ToolContext, command: str, timeout: float | None, sandbox: SandboxSettings | None) -> str:
    if not command.strip() or "\0" in command:
        raise ToolError("The command is empty or holds a NUL character. Nothing was run.")
    if len(command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError(f"The command is over {MAX_COMMAND_BYTES:,} bytes. Write it to a file, and run the file.")
    if not os.path.isdir(ctx.workspace):
        raise ToolError(f"The workspace {ctx.workspace} is not a directory on this worker. Nothing was run.")
    limit_s = min(timeout or DEFAULT_TIMEOUT_S, ctx._timeout_s or float("inf"))
    protocol = _Command(_Output(ctx))
    variables = environment(os.environ, ctx._secret_names, ctx._shell_env)
    confined = await asyncio.to_thread(_confined, ctx, sandbox, variables) if sandbox else None
    given, wrapper = (confined.variables, confined.command_line) if confined else (variables, [])
    try:
        transport = await _start(ctx, command, given, protocol, wrapper)
    except OSError as error:
        raise ToolError(f"The shell could not be started: {error}. Nothing was run.") from None
    root = processes.identify(transport.get_pid())
    try:
        try:
            in_time = await _within(limit_s, protocol.exited)
        finally:
            await _stop(transport, protocol, root)
        await _within(_STOP_S, protocol.drained)
    finally:
        transport.close()
        note = await asyncio.shield(asyncio.to_thread(confined.finish)) if confined else ""

    text = protocol.output.finish()
    if text and not text.endswith("\n"):
        text += "\n"
    text += note
    if not in_time:
        advice = "That is the most this agent allows." if limit_s == ctx._timeout_s else "Pass a larger `timeout`."
        raise ToolError(f"{text}[Timed out after {limit_s:g} s and was stopped. {advice}]")
    status, left = _read_report(protocol.report) if os.name == "posix" else (transport.get_returncode() or 0, 0)
    if left:
        noun = "processes" if left > 1 else "process"
        text += f"[Stopped {left} background {noun} that the command left running.]\n"
    if status < 0:
        raise ToolError(f"{text}[Killed by signal {-status}: {signal.strsignal(-status)}]")
    if status:
        text += confined.note_on_failure(text[-_TAIL_BYTES:]) if confined else ""
        if _WANTS_LOGIN.search(text[-_TAIL_BYTES:]) and (names := withheld_logins(os.environ, variables)):
            text += f"[The login in {', '.join(names)} was left out. To pass it, add that to `env` in [tool.shell].]\n"
        raise ToolError(f"{text}[Exit status {status}]")
    return f"{text}[Exit status 0]"


def _read_report(report: bytes) -> tuple[int, int]:
    if found := re.search(rb"\n(-?\d+) (\d+)\n\Z", report):
        return int(found[1]), int(found[2])
    # Not a ToolError: nobody saw how the command ended, so the call is uncertain.
    cause = report.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
    raise RuntimeError(f"The process that watched the command ended before it: {cause}")
