"""Calling a user's function, sync or async, so that it can neither block nor stop the worker."""

import asyncio
import contextvars
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from outlast.tools.activity_context import own_activity_context
from outlast.tools.context import ToolContext
from outlast.tools.current_step import users_step
from outlast.tools.parameters import is_context, parameters_of

T = TypeVar("T")


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def in_thread(function: Callable[[], T]) -> T:
    """Run `function` in a daemon thread of its own: a pool would fill up with stuck tools, and hold up exit."""
    outcome: Future[tuple[T] | Exception] = Future()
    outcome.set_running_or_notify_cancel()
    pid = os.getpid()

    def run() -> None:
        result: tuple[T] | Exception
        with own_activity_context(), _as_users_thread():
            try:
                result = (function(),)
                _exit_if_forked(pid, None)
            except BaseException as error:
                _exit_if_forked(pid, error)
                result = ordinary(error)
        outcome.set_result(result)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="outlast-tool", daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    if isinstance(result, Exception):
        raise result
    return result[0]


def _as_users_thread() -> ExitStack:
    stack = ExitStack()
    if users_step():
        from outlast.tools import wrappers  # Slow to import, and needed only where a worker has loaded it.

        # If the thread outlives the worker, the wrappers stay with it, and refuse it new processes.
        stack.enter_context(wrappers.installed())
        wrappers.threads.pass_for_ordinary_thread()
    return stack


def _exit_if_forked(pid: int, error: BaseException | None) -> None:
    """Exit as a program would if this is a tool's forked child, which must not go on as a second worker."""
    if os.getpid() == pid:
        return
    code: object = error
    if isinstance(error, SystemExit):
        code = error.code
    elif error:
        code = "".join(traceback.format_exception(error))
    with suppress(Exception):
        if code is not None and not isinstance(code, int):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    if isinstance(code, int):
        os._exit(code)
    os._exit(0 if code is None else 1)


async def invoke(function: Callable[..., Any], ctx: ToolContext, kwargs: Mapping[str, Any]) -> Any:
    """Call `function` with the arguments that it names, after `ctx` if it takes that."""
    call = _bind(function, ctx, kwargs)
    pid = os.getpid()
    try:
        with own_activity_context(ctx):
            result = call() if is_async(function) else await in_thread(call)
            # A plain wrapper around an async function looks sync, but returns a coroutine.
            if inspect.isawaitable(result):
                result = await result
    except BaseException as error:
        _exit_if_forked(pid, error)
        if isinstance(error, Exception | GeneratorExit):
            raise
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise ordinary(error) from error
    _exit_if_forked(pid, None)
    return result


def _bind(function: Callable[..., Any], ctx: ToolContext, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    parameters = parameters_of(function)
    values = dict(kwargs)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        values = {parameter.name: values[parameter.name] for parameter in parameters if parameter.name in values}
    args = []
    if parameters and is_context(parameters[0]):
        if parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
            values[parameters[0].name] = ctx
        else:
            args.append(ctx)
        del parameters[0]
    args += [values.pop(parameter.name) for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
    return partial(function, *args, **values)


def ordinary(error: BaseException) -> Exception:
    """Return `error` if it is safe to raise in a coroutine, or else a RuntimeError that it caused.

    SystemExit would stop the event loop, and StopIteration cannot cross a coroutine.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    text = f"the function raised {error!r}"
    if isinstance(error, SystemExit):
        text += ", as `sys.exit`, argparse and click do to end a program. Return a result or raise an error instead"
    replacement = RuntimeError(text)
    replacement.__cause__ = error
    return replacement
