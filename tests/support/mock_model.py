"""A model server for tests. It speaks Chat Completions, Responses and Messages over real HTTP, from one script.

    with MockModel([Step("Looking.", calls=[call("read_file", path="a.py")]), "Done."]) as mock:
        spec = mock.spec("anthropic")       # a ModelSpec for this server; it needs no key
        env = {**os.environ, **mock.env()}  # or point every provider of a subprocess here
        ...
        assert mock.requests[-1].messages[-1].results[0].text == "..."
        assert not mock.rejected

`PROTOCOLS` lists the three by their provider names; `mock.spec("ollama")` works too.

A script is a list, picked by the number of assistant messages in the request, or a sync or async function of the
`Request`. A function runs on the server's loop, so it must not block. Either gives a step: a `Step`, a `str`, a
`call(...)`, or a list of text and calls. `Tries(a, b, c)` gives `a` the first time it is picked, then `b`, and from
then on `c`:

    Tries(Step(status=429, headers={"Retry-After": "5"}), "Hello")       an HTTP error, then an answer
    Step("one two three", block_after=2)                                 two words, then wait for `mock.release()`
    Step("one two", ping_after=1)                                        the same, sending pings as it waits
    Step("one two", cut_after=1)                                         one word, then drop the connection
    Step(reasoning=[Thinking("Hm."), Redacted()], calls=[call("ls")])    signed and redacted reasoning
    Step(raw=[b"data: ...", b"..."])                                     these writes as the body

`mock.requests` holds every `Request` (see mock_requests.py), with `.at`, its arrival by `time.monotonic()`. Wait with
`mock.wait_for_requests(n)`, `mock.wait_until_blocked()` or `mock.wait_until(lambda: mock.requests[0].gone)`. These
block, so in an async test use `await asyncio.to_thread(...)`.

What the real APIs refuse gets a 400 and is listed in `mock.rejected`: unpaired or misordered calls, repeated ids,
altered reasoning, empty content. So does a request past the script's end. `MockModel(script, key="k")` refuses other
keys; `window=8000` refuses input plus `max_tokens` past that, at four bytes a token. An exception in a script function
is raised again when the `with` block ends.
"""

import asyncio
import inspect
import json
import threading
import time
from contextlib import suppress

from aiohttp import web

from outlast.core.spec import ModelSpec
from tests.support.mock_replies import PINGS, WRITERS, Call, Redacted, Step, Thinking, as_step, call, error_body
from tests.support.mock_requests import RejectedError, Request, read_request

__all__ = ["PROTOCOLS", "Call", "MockModel", "Redacted", "Request", "Step", "Thinking", "Tries", "call"]

_PATHS = {"/v1/chat/completions": "openai", "/v1/responses": "openai-responses", "/v1/messages": "anthropic"}
PROTOCOLS = tuple(_PATHS.values())
KEY = "sk-mock-0123456789abcdef"
_PING_EVERY_S = 0.05


class Tries:
    def __init__(self, *steps):
        self.steps = steps


class MockModel:
    def __init__(self, script, *, key=None, window=None):
        self.script = script
        self.key = key
        self.window = window
        self.requests: list[Request] = []
        self.rejected: list[str] = []
        self._tries: dict[Tries, int] = {}
        self._issued: dict[str, tuple] = {}
        self._changed = threading.Condition()
        self._gates: set[asyncio.Event] = set()
        self._handlers: set[asyncio.Task] = set()
        self._script_error = None

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mock-model", daemon=True)
        self._thread.start()
        self._on_loop(self._start())
        return self

    def __exit__(self, *_):
        self._on_loop(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._script_error:
            raise self._script_error

    def spec(self, protocol="openai", model="mock", **params) -> ModelSpec:
        return ModelSpec(name=f"{protocol}:{model}", base_url=self.base_url(protocol), params=params)

    def base_url(self, protocol="openai") -> str:
        return f"{self.url}/v1" if protocol.startswith("openai") else self.url

    def env(self) -> dict[str, str]:
        return {
            "OPENAI_BASE_URL": self.base_url("openai"),
            "ANTHROPIC_BASE_URL": self.url,
            "OLLAMA_HOST": self.url,
            "OPENAI_API_KEY": self.key or KEY,
            "ANTHROPIC_API_KEY": self.key or KEY,
        }

    def release(self):
        """Let the replies that are blocked now go on."""
        self._on_loop(self._release())

    def wait_until(self, condition, timeout_s=60):
        with self._changed:
            if not self._changed.wait_for(condition, timeout_s):
                raise TimeoutError(f"the mock model had {len(self.requests)} requests, and rejected {self.rejected}")

    def wait_for_requests(self, count, timeout_s=60):
        self.wait_until(lambda: len(self.requests) >= count, timeout_s)

    def wait_until_blocked(self, count=1, timeout_s=60):
        self.wait_until(lambda: len(self._gates) >= count, timeout_s)

    def _on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _notify(self):
        with self._changed:
            self._changed.notify_all()

    async def _start(self):
        app = web.Application(client_max_size=1 << 30)
        for path in _PATHS:
            app.router.add_post(path, self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self):
        for handler in self._handlers:
            handler.cancel()
        await self._runner.cleanup()

    async def _release(self):
        while self._gates:
            self._gates.pop().set()

    async def _handle(self, http):
        at = time.monotonic()
        body = await http.read()
        request = Request(_PATHS[http.path], len(self.requests) + 1, at, http.headers.copy(), len(body))
        request.client_port = http.transport.get_extra_info("peername")[1]
        problem = None
        try:
            read_request(request, body, self._issued, self.requests[-1] if self.requests else None)
        except RejectedError as error:
            problem = str(error)
        self.requests.append(request)
        self._handlers.add(task := asyncio.current_task())
        try:
            self._notify()
            step = self._reject(problem) if problem else self._refusal(request) or await self._pick(request)
            return await self._answer(http, request, step)
        except (asyncio.CancelledError, ConnectionError):
            request.gone = True
            raise asyncio.CancelledError from None
        finally:
            self._handlers.discard(task)
            self._notify()

    def _reject(self, problem):
        self.rejected.append(problem)
        return Step(status=400, error=problem)

    def _refusal(self, request):
        if self.key and request.key != self.key:
            return Step(status=401, error=f"Incorrect API key provided: {request.key}")
        limits = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        tokens = request.size_bytes // 4 + sum(request.raw.get(limit, 0) for limit in limits)
        if not self.window or tokens <= self.window:
            return None
        if request.protocol == "anthropic":
            return Step(status=400, error=f"prompt is too long: {tokens} tokens > {self.window} maximum")
        return Step(status=400, error=f"The maximum context length is {self.window} tokens, and you sent {tokens}.")

    async def _pick(self, request):
        try:
            if callable(self.script):
                step = self.script(request)
                step = await step if inspect.isawaitable(step) else step
            elif request.replies < len(self.script):
                step = self.script[request.replies]
            else:
                return self._reject(f"the mock's script has {len(self.script)} steps, and needs one more")
            if isinstance(step, Tries):
                tried = self._tries[step] = self._tries.get(step, 0) + 1
                step = step.steps[min(tried, len(step.steps)) - 1]
            return as_step(step)
        except Exception as error:
            self._script_error = self._script_error or error
            return self._reject(f"the mock's script raised {error!r}")

    async def _answer(self, http, request, step):
        if step.status != 200:
            body = error_body(request.protocol, step)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            return web.Response(body=body, status=step.status, headers=step.headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **step.headers})
        await response.prepare(http)
        if step.raw is None:
            writes = WRITERS[request.protocol](step, request, self._issued)
        else:
            writes = [(data, True) for data in ([step.raw] if isinstance(step.raw, bytes) else step.raw)]
        stops = [after for after in (step.block_after, step.ping_after, step.cut_after) if after is not None]
        stop_after = min(stops, default=None)
        tokens = 0
        pending = []
        for data, is_token in [*writes, (b"", False)]:
            if stop_after is not None and (tokens >= stop_after or not data):
                stop_after = None
                await response.write(b"".join(pending))
                pending = []
                if step.cut_after is not None:
                    http.transport.close()
                    return response
                await self._block(response, PINGS[request.protocol] if step.ping_after is not None else b"")
            pending.append(data)
            tokens += is_token
            if step.raw is not None and data:
                await response.write(pending.pop())
                await asyncio.sleep(0)
        await response.write_eof(b"".join(pending))
        return response

    async def _block(self, response, ping):
        self._gates.add(gate := asyncio.Event())
        try:
            self._notify()
            while not gate.is_set():
                if ping:
                    await response.write(ping)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_EVERY_S if ping else None):
                        await gate.wait()
        finally:
            self._gates.discard(gate)
