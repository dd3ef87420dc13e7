"""Long runs and large values."""

import random
import re

from outlast import ToolContext, tool
from outlast.models.scripted import ScriptedModel, call
from tests.support.histories import histories
from tests.support.tools import look


def noise(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


async def test_a_long_turn_on_a_large_conversation_adds_the_same_history_each_round(
    world, client, serve, send, monkeypatch
):
    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "1")

    @tool(effect="read")
    def page(number: int) -> str:
        return noise(number, 5000)

    def script(request):
        return (
            call("page", number=request.replies) if 1 <= request.replies <= 110 else f"{len(request.messages)} messages"
        )

    model = ScriptedModel(script)
    model.window = 10**6
    await serve(model, tools=[page])
    first = await send(noise("long", 800_000))
    await first.result()

    assert await (await send(run=first.run.id)).result() == "223 messages"

    executions = await histories((await client._backend.connection()).temporal, first.run.id)
    assert len(executions) > 1, "it never continued as new"
    assert max(event.ByteSize() for each in executions for event in each.events) < 1000
    assert sum(event.ByteSize() for each in executions for event in each.events) < 110 * 3000
    assert await (await send(run=first.run.id)).result() == "225 messages"
    assert world.check(first.run).version > 256, "no full checkpoint was checked"


async def test_large_results_are_made_once_stored_by_reference_and_can_be_paged(world, serve, send):
    text, binary, ran = noise("text", 3_000_000), b"\xff" + random.Random(1).randbytes(1_600_000), []

    @tool(effect="write")
    def dump(ctx: ToolContext, kind: str) -> str | bytes:
        ran.append(kind)
        return text if kind == "text" else binary

    requests = []

    def script(request):
        requests.append(request)
        if request.replies == 0:
            return [call("dump", kind="text"), call("dump", kind="binary")]
        name = re.search(r'id="(\w+)"', request.messages[2].text)[1]
        pages = [call("read_output", id=name, offset=1_000_000, length=50), call("read_output", id="../run")]
        return pages if request.replies == 1 else "Done."

    await serve(script, tools=[dump])
    turn = await send()

    assert await turn.result() == "Done."
    assert sorted(ran) == ["binary", "text"]
    _, _, shown, attached, _, page, missing = requests[-1].messages
    assert len(shown.text) <= 30_000
    assert shown.text.startswith(text[:10_000])
    assert shown.text.endswith(text[-10_000:])
    assert attached.parts[0].content[0].data == binary
    assert page.text.startswith(text[1_000_000:1_000_050] + "\n")
    assert missing.parts[0].is_error
    assert [len(request.tools) for request in requests] == [2, 2, 2]
    assert (await turn.run._stored()).checkpoints.load().size_bytes < 100_000
    assert await (await send(run=turn.run.id)).result() == "Done."


async def test_a_message_past_temporals_payload_limit_and_the_most_calls_a_reply_may_have(world, serve, send):
    await serve(
        lambda request: request.messages[0].text[-3000:] if request.replies else [call("look", line="a")] * 128,
        tools=[look],
    )
    message = noise("message", 5_000_000)
    turn = await send(message)

    assert await turn.result() == (await turn.run.wait()).result == message[-3000:]
    assert len(world.lines("looks")) == 128
    world.check(turn.run)
