import json

import pytest

from outlast.core.content import Reply, Text, Usage
from outlast.core.spec import ModelSpec
from outlast.errors import UsageError
from outlast.models.registry import check_model, make_model
from outlast.models.scripted import ScriptedModel, call
from tests.models.talk import ask, assistant, calls, failure, stream, text, user


async def test_the_reply_is_picked_by_the_runs_count_so_the_model_has_no_state():
    model = ScriptedModel([["Looking.", call("ls", name="a")], call("ls"), "All is done now."])
    deltas, reply = await stream(model, replies=2)
    assert len(deltas) > 1 and "".join(delta.text for delta in deltas) == text(reply) == "All is done now."
    assert reply.usage.input_tokens and reply.usage.output_tokens
    first = await ask(model)
    assert (text(first), calls(first)) == ("Looking.", [("ls", {"name": "a"})])
    failed = await failure(model, replies=3)
    assert failed.kind == "fatal" and "needs reply 4" in str(failed)


async def test_a_script_may_be_a_sync_or_async_function():
    async def later(request):
        return request.messages[-1].text * 2

    for script in (later, lambda request: later(request), lambda request: "HiHi"):
        assert text(await ask(ScriptedModel(script))) == "HiHi"
    assert "scripted reply" in str(await failure(ScriptedModel(lambda request: None)))


async def test_a_whole_reply_keeps_its_usage_and_finish():
    reply = Reply(parts=(Text(text="So"),), usage=Usage(input_tokens=9), finish="length")
    assert await ask(ScriptedModel([reply])) == reply


@pytest.mark.parametrize("script", ["Hello", None, [3], [[["a"]]]])
def test_a_wrong_script_is_refused_at_once(script):
    with pytest.raises(UsageError):
        ScriptedModel(script)


@pytest.mark.parametrize("name", ["scripted:", "Scripted:Echo"])
async def test_echo_repeats_the_last_user_message(name):
    assert text(await ask(make_model(ModelSpec(name=name)), user("a"), assistant("b"), user("c"))) == "c"


async def test_a_script_file_may_have_a_bom_and_may_be_edited(tmp_path):
    path = tmp_path / "script.json"
    script = [{"text": "Café", "calls": [{"name": "shell", "arguments": {"command": "ls"}}]}]
    path.write_text(json.dumps(script, indent=1), "utf-8-sig", newline="\r\n")
    model = make_model(ModelSpec(name=f"scripted:{path}"))
    reply = await ask(model)
    assert (text(reply), calls(reply)) == ("Café", [("shell", {"command": "ls"})])
    assert "has run out" in str(await failure(model, replies=1))
    path.write_text(json.dumps([*script, "Done."]))
    assert text(await ask(model, replies=1)) == "Done."


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no script file"),
        (b"[", "line 1"),
        (b"\xff", "not valid"),
        (b"[]", "at least one reply"),
        (b'["a", 3]', "reply 2 is not an object"),
        (b'[{"txet": "a"}]', "'txet'"),
        (b'[{"calls": [{}]}]', "call 1 has no"),
        (b'[{"calls": [{"name": "ls", "arguments": []}]}]', "is not an object"),
    ],
)
async def test_a_wrong_script_file_is_named_with_its_fault(tmp_path, content, words):
    path = tmp_path / "script.json"
    if content is not None:
        path.write_bytes(content)
    spec = ModelSpec(name=f"scripted:{path}")
    with pytest.raises(UsageError, match=words) as caught:
        check_model(spec)
    assert str(path) in str(caught.value) and words in str(await failure(make_model(spec)))
