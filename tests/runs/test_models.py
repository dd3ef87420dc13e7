"""Models that fail, stall or are sloppy, over real HTTP."""

import json

import pytest

from outlast import ToolContext, TurnError, tool
from tests.support.mock_model import PROTOCOLS, MockModel, Step, Tries, call
from tests.support.tools import append
from tests.support.world import until


def chat(*deltas, finish="stop"):
    chunks = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return Step(raw=[f"data: {json.dumps({'choices': [{'index': 0, **each}]})}\n\n".encode() for each in chunks])


async def operation_in(run, state):
    return next((each for each in (await run.status()).operations if each.state == state), None)


async def test_a_rate_limit_is_waited_out_and_shows_as_waiting(world, serve, send):
    with MockModel([Tries(Step(status=429, headers={"Retry-After": "5"}), "Hello."), "Again."]) as mock:
        await serve(mock.spec("openai").plain(), recovery={"stall_after": "3s"})
        turn = await send()

        waiting = await until(lambda: operation_in(turn.run, "waiting_on_lock"))

        assert "rate limit" in waiting.stall_reason
        assert not waiting.stalled
        assert waiting.subphase == f"next try at {world.events(turn.run, 'step.ended')[-1].retry_at}"
        assert await turn.result() == "Hello."
        assert mock.requests[1].at - mock.requests[0].at >= 5
        assert await (await send(run=turn.run.id)).result() == "Again."


async def test_a_stream_of_nothing_but_pings_is_stalled_and_then_retried(world, serve, send):
    with MockModel([Tries(Step("one two", ping_after=1), "Hello."), "Again."]) as mock:
        await serve(mock.spec("openai").plain(), recovery={"stall_after": "2s"})
        turn = await send()

        assert await turn.result() == "Hello."
        assert mock.requests[0].gone
        assert await (await send(run=turn.run.id)).result() == "Again."
    stalled = next(each for each in world.events(turn.run, "step.ended") if each.partial)
    assert (stalled.status, stalled.reason, stalled.partial.text.strip()) == ("failed", "stalled", "one")
    world.check(turn.run)


async def test_a_model_that_keeps_failing_gives_way_to_the_next(world, serve, send):
    with MockModel(lambda _: Step(status=503)) as down, MockModel([Tries(Step("a b", cut_after=1), "Hello.")]) as up:
        await serve((down.spec("openai").plain(), up.spec("openai-responses").plain()))
        turn = await send()

        assert await turn.result() == "Hello."
        assert (len(down.requests), len(up.requests)) == (3, 2)


async def test_the_last_model_is_tried_a_bounded_number_of_times(world, serve, send):
    with MockModel([Tries(Step(status=500), Step(status=500), "Back.")]) as mock:
        await serve(mock.spec("openai").plain(), recovery={"model_attempts": 2})
        turn = await send()

        with pytest.raises(TurnError, match="tried 2 times"):
            await turn.result()
        assert await (await send(run=turn.run.id)).result() == "Back."


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_wrong_key_fails_at_once_and_says_so(world, serve, send, protocol):
    with MockModel(["Hello."], key="right") as mock:
        await serve(mock.spec(protocol).plain(), api_key=lambda context: context["tenant"][::-1])
        turn = await send(context={"tenant": "gnorw"})

        status = await turn.run.wait()
        assert (status.state, world.ends(turn.run)) == ("error", ["model failed fatal"])
        assert "key" in status.error
        assert await (await send(context={"tenant": "thgir"})).result() == "Hello."


async def test_two_calls_with_an_empty_id_both_run(world, serve, send):
    calls = [
        {"index": at, "id": "", "function": {"name": "append", "arguments": f'{{"line": "{at}"}}'}} for at in (0, 1)
    ]
    with MockModel([chat({"tool_calls": calls}, finish="tool_calls"), "Done.", "Again."]) as mock:
        await serve(mock.spec("openai").plain(), tools=[append])
        turn = await send()

        assert await turn.result() == "Done."
        assert await (await send(run=turn.run.id)).result() == "Again."
        assert mock.requests[1].raw["messages"] == mock.requests[2].raw["messages"][:4]
    assert sorted(world.lines()) == ["0", "1"]
    assert len({each.id for each in world.check(turn.run).conversation[1].message.calls}) == 2


async def test_split_and_stray_surrogates_survive_everywhere(world, serve, send):
    @tool(effect="read")
    async def odd(ctx: ToolContext, text: str) -> str:
        ctx.output("\udc00" + text)
        ctx.progress(1, units="\ud800")
        with ctx.waiting_on("\ud800"):
            await until(lambda: (ctx.workspace / "go").exists())
        return f"{text} \udfff"

    reply = chat({"content": "smile \ud83d"}, {"content": "\ude00 stray \ud83d"})
    with MockModel([call("odd", text="\ud83d"), reply, "Again."]) as mock:
        await serve(mock.spec("openai").plain(), tools=[odd])
        turn = await send("half \ud83d", context={"\ud800": "\ud800"})

        async def tails():
            return [each.tail for each in (await turn.run.status()).operations if each.active_lock]

        assert await until(tails) == ["\ufffd\ufffd"]
        world.open_gate("go")
        assert await turn.result() == "smile 😀 stray \ufffd"
        assert await (await send(run=turn.run.id)).result() == "Again."
    assert world.check(turn.run).conversation[2].message.text == "\ufffd \ufffd"
