"""Checks the three protocols against a real llama.cpp server: `python -m tests.real.llama`.

It is not part of CI. The first run installs llama.cpp from conda-forge and converts a small model from Hugging Face,
both into the user's cache folder. The model is too small to be useful; only the wire formats are checked.
"""

import asyncio
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from outlast.core.content import Message, Text, ToolResult
from outlast.core.spec import ModelSpec, ToolSpec
from outlast.core.text import one_line, parse_arguments
from outlast.models.base import ModelError, ModelRequest
from outlast.models.registry import make_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGES = ["llama.cpp[build=cpu*]", "python=3.12", "pip"]
CONVERTER_PACKAGES = ["gguf", "numpy", "huggingface_hub"]  # From PyPI: rattler cannot link conda-forge's gguf.
CACHE = platformdirs.user_cache_path("outlast") / "llama"
WINDOW_TOKENS = 2048
KEY = "llama-check-key"
WEATHER = ToolSpec(
    name="get_weather",
    description="Get the weather in a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    effect="read",
)

# The model's own template has no tools, and the model calls one only after it has seen an example.
TEMPLATE = r"""
{{- '<|im_start|>system\n' }}
{%- for message in messages if message.role == 'system' %}{{ message.content }}{% endfor %}
{%- if tools %}
    {{- '\nYou can call these tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '<|im_end|>\n<|im_start|>user\nWhat is the weather in Rome?<|im_end|>\n<|im_start|>assistant\n' }}
    {{- '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Rome"}}\n</tool_call>' }}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- for message in messages if message.role != 'system' %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


async def install(prefix):
    if (prefix / "installed").exists():
        return
    import rattler

    print(f"Installing llama.cpp into {prefix}", flush=True)
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)
    pip = [prefix / "bin" / "python", "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    subprocess.run([*pip, *CONVERTER_PACKAGES], check=True)
    (prefix / "installed").touch()


def convert(prefix):
    weights = CACHE / "model.gguf"
    if not weights.exists():
        print(f"Converting {MODEL}", flush=True)
        script, partial = Path(__file__).with_name("llama_convert.py"), weights.with_suffix(".partial")
        subprocess.run([prefix / "bin" / "python", "-I", script, MODEL, CACHE / "download", partial], check=True)
        partial.replace(weights)
    return weights


@contextmanager
def serve(prefix, weights):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    template, log = CACHE / "template.jinja", CACHE / "server.log"
    template.write_text(TEMPLATE)
    command = [prefix / "bin" / "llama-server", "--model", weights, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--chat-template-file", template, "--ctx-size", str(WINDOW_TOKENS), "--api-key", KEY]
    command += ["--threads", "1", "--parallel", "1"]
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start. See {log}.")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def is_ready(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def user(text):
    return Message(role="user", parts=(Text(text=text),))


async def ask(model, *messages, tools=()):
    *deltas, reply = [item async for item in model.stream(ModelRequest("You are helpful.", messages, tools))]
    assert reply.usage.input_tokens and reply.usage.output_tokens, f"no usage: {reply}"
    return deltas, reply, Message(role="assistant", parts=reply.parts)


async def failure(model, text):
    try:
        await ask(model, user(text))
    except ModelError as error:
        return error
    raise AssertionError("the request was not refused")


async def check(protocol, url):
    limit = "max_output_tokens" if protocol == "openai-responses" else "max_tokens"
    base_url = url if protocol == "anthropic" else f"{url}/v1"
    spec = ModelSpec(name=f"{protocol}:smol", base_url=base_url, params={"temperature": 0, limit: 48})
    model, stranger = make_model(spec, lambda _: KEY), make_model(spec, lambda _: "wrong-key")
    try:
        deltas, reply, said = await ask(model, user("What is the capital of France?"))
        assert len(deltas) > 1 and "".join(delta.text for delta in deltas) == said.text, (deltas, reply)
        print(f"  text      {len(deltas)} deltas, {reply.usage.input_tokens} tokens in: {one_line(said.text, 60)}")

        question = user("What is the weather in Paris?")
        deltas, reply, said = await ask(model, question, tools=[WEATHER])
        assert said.calls and said.calls[0].name == WEATHER.name, reply
        call = said.calls[0].model_copy(update={"id": "c1-1"})
        streamed = [delta.text for delta in deltas if delta.kind == "arguments" and delta.index == 0]
        assert "city" in parse_arguments(call.arguments) and "".join(streamed).strip() == call.arguments, deltas
        print(f"  call      {len(streamed)} deltas: {call.name} {call.arguments}")

        result = Message(role="tool", parts=(ToolResult(call=call.id, content=(Text(text="Sunny, 21 C."),)),))
        _, after, _ = await ask(model, question, Message(role="assistant", parts=(call,)), result, tools=[WEATHER])
        assert after.usage.input_tokens > reply.usage.input_tokens, after
        print(f"  result    accepted, {after.usage.input_tokens} tokens in, {after.usage.cache_read_tokens} cached")

        _, reply, _ = await ask(model, user("Write a very long story about a dragon."))
        print(f"  limit     {reply.usage.output_tokens} tokens out, finish={reply.finish}")
        assert reply.finish == "length", reply

        error = await failure(model, "word " * WINDOW_TOKENS * 2)
        assert error.kind == "overflow", error
        error = await failure(stranger, "Hello")
        assert error.kind == "fatal" and "key was refused" in str(error), error
        print("  errors    too much input is an overflow; a wrong key is fatal")
    finally:
        await model.aclose()
        await stranger.aclose()


async def main():
    prefix = CACHE / "env"
    await install(prefix)
    print(*(record.stem for record in (prefix / "conda-meta").glob("llama.cpp-*.json")), MODEL)
    failed = []
    with serve(prefix, convert(prefix)) as url:
        for protocol in ("openai", "openai-responses", "anthropic"):
            print(protocol, flush=True)
            try:
                await check(protocol, url)
            except (AssertionError, ModelError) as error:
                print(f"  FAILED    {error}")
                failed.append(protocol)
    return f"Failed: {', '.join(failed)}" if failed else print("All three protocols passed.")


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
