"""Models that fail, stall or are sloppy, over real HTTP."""

import json

import pytest

from outlast import ToolContext, TurnError, tool
from outlast.client.health import doing
from outlast.core.base import MAX_REPLY_CHARS
from outlast.models import Delta, Image, Reply, Text
from tests.support.mock_model import PROTOCOLS, MockModel, Step, Tries, call
from tests.support.tools import append
from tests.support.world import until


def chat(*deltas, finish="stop"):
    chunks = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return Step(raw=[f"data: {json.dumps({'choices': [{'index': 0, **each}]})}\n\n".encode() for each in chunks])


async def operation_in(run, state):
    return next((each for each in (await run.status()).operations if each.state == state), None)


async def test_a_rate_limit_is_waited_out_and_shows_as_waiting(world, serve, send):
    with MockModel([Tries(Step(status=429, headers={"Retry-After": "4.9"}), "Hello."), "Again."]) as mock:
        await serve(mock.spec("openai").plain(), recovery={"stall_after": "2s"})
        turn = await send()

        waiting = await until(lambda: operation_in(turn.run, "waiting_on_lock"))

        assert "rate limit" in waiting.stall_reason
        assert not waiting.stalled
        assert waiting.subphase == f"next try at {world.events(turn.run, 'step.ended')[-1].retry_at}"
        assert await turn.result() == "Hello."
        assert mock.requests[1].at - mock.requests[0].at >= 4.9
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


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_silent_thinking_shows_as_thinking_and_outlasts_stall_after(world, serve, send, protocol):
    with MockModel([Step("Hello.", think_silently=True)]) as mock:
        await serve(mock.spec(protocol).plain(), recovery={"stall_after": "2s"})
        turn = await send()

        async def long_silent():
            status = await turn.run.status()
            is_long = any(
                each.phase == "thinking" and each.since_forward_progress_ms > 3500 for each in status.operations
            )
            return status if is_long else None

        status = await until(long_silent)
        assert status.operations[0].state == "building" and "is thinking" in doing(status)
        mock.release()
        assert await turn.result() == "Hello." and len(mock.requests) == 1


async def test_thinking_has_a_bound_too_and_the_dropped_call_counts_against_the_budget(world, serve, send):
    with MockModel([Step("Hello.", think_silently=True)]) as mock:
        model = mock.spec("anthropic").plain() | {"usd_per_million": [1000, 10_000]}
        recovery = {"stall_after": "1s", "stall_after_thinking": "2s"}
        await serve(model, recovery=recovery, limits={"max_cost_usd": 0.5})
        turn = await send()

        status = await turn.run.wait()
    (dropped,) = world.events(turn.run, "step.ended")
    assert "stall_after_thinking" in dropped.detail and dropped.usage.output_tokens >= 100
    assert dropped.usage.estimated_tokens == dropped.usage.input_tokens + dropped.usage.output_tokens
    assert ([each.kind for each in status.pending], status.usage, len(mock.requests)) == (["limit"], dropped.usage, 1)


@pytest.mark.parametrize("piece", [lambda _: Delta("word " * 200), lambda number: Delta("", "arguments", number, "ls")])
async def test_a_reply_that_never_ends_is_cut_off_and_the_model_tries_again(world, serve, send, piece):
    class Babbler:
        name, sent = "mine:babbler", 0

        async def stream(self, request):
            while not request.replies:
                self.sent += 1
                yield piece(self.sent)
            yield Reply(parts=(Text(text="Short."),))

    await serve(model := Babbler())
    turn = await send()

    assert await turn.result() == "Short."
    assert world.ends(turn.run)[0] == "model failed endless" and model.sent <= MAX_REPLY_CHARS // 1000 + 1
    world.check(turn.run)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_refusal_runs_no_call_and_fails_the_turn_with_its_reason(world, serve, send, protocol):
    refusal = Step("So far", calls=[call("append", line="x")], refusal="It could do harm.")
    with MockModel([Tries(refusal, "Gladly.")]) as mock:
        await serve(mock.spec(protocol).plain(), tools=[append])
        turn = await send()

        with pytest.raises(TurnError, match="It could do harm"):
            await turn.result()
        assert await (await send(run=turn.run.id)).result() == "Gladly."
    assert not world.lines() and world.events(turn.run, "turn.ended")[0].reason == "refusal"
    world.check(turn.run)


@pytest.mark.parametrize(
    "first", [Step(refusal="No."), Step(status=404, error="model: mock"), Step(status=401), Step("So", finish="length")]
)
async def test_a_failure_of_one_model_goes_to_the_next_and_says_so(world, serve, send, first):
    with MockModel(lambda _: first) as down, MockModel(lambda _: "Hello.") as up:
        stages = {"only": {"max_iterations": 4 if first.finish == "length" else 1}}
        await serve((down.spec("anthropic").plain(), up.spec("openai").plain()), stages=stages)
        turn = await send()

        assert await turn.result() == "Hello."
    assert world.events(turn.run, "step.ended")[-2].detail.endswith("Going on with openai:mock.")


async def test_a_server_that_counts_nothing_is_still_held_to_a_budget(world, serve, send):
    with MockModel(lambda _: Step(calls=[call("append", line="x")], usage=(0, 0))) as mock:
        await serve(mock.spec("openai").plain(), tools=[append], limits={"max_tokens": 100})

        status = await (await send()).run.wait()
    assert (status.pending[0].call, len(mock.requests)) == ("max_tokens", 1)


async def test_a_fault_of_the_agents_own_is_not_tried_on_the_next_model(world, serve, send):
    with MockModel(["Hello."]) as mock:
        await serve((mock.spec("anthropic").plain(), mock.spec("openai").plain()), before_model=lambda _: 1 / 0)
        turn = await send()

        with pytest.raises(TurnError, match="ZeroDivisionError"):
            await turn.result()
    assert world.ends(turn.run) == ["model failed fatal"]


async def test_a_refused_image_is_told_once_and_later_ones_are_seen(world, serve, send):
    bad, good = (Image(media_type="image/png", data=b"\x89PNG\r\n\x1a\n" + name * 9) for name in (b"bad", b"good"))
    with MockModel(lambda _: "Seen.", bad_images=[bad.data]) as mock:
        await serve(mock.spec("anthropic").plain())
        turn = await send("Look.", attachments=[bad])
        await turn.result()
        sent = len(mock.requests)
        await (await send("And here.", attachments=[good], run=turn.run.id)).result()

    first, second = world.events(turn.run, "step.ended")
    assert "refused image/png" in first.detail and not second.detail
    assert [message.attachments for message in mock.requests[sent].messages][-1] == ("image/png",)
    assert len(mock.requests) == sent + 1


async def test_a_run_keeps_within_the_context_that_ollama_really_has(world, serve, send):
    calls = iter(range(12))

    def reply(request):
        if not request.tools:
            return "A summary."
        number = next(calls, None)
        return "Done." if number is None else ["word " * 400, call("append", line=f"line {number}")]

    with MockModel(reply, ollama_context=4096) as mock:
        await serve(mock.spec("ollama").plain(), tools=[append])
        turn = await send()

        assert await turn.result() == "Done."
    ends = world.events(turn.run, "step.ended")
    assert ["OLLAMA_CONTEXT_LENGTH" in each.detail for each in ends if each.detail] == [True]
    assert any(each.kind == "compaction" for each in ends)


@pytest.mark.parametrize(
    "replies",
    [
        ['<think>Perhaps {"n": 1}?</think>\n{"n": 2}'],
        ['Perhaps {"n": 1}?\n</think>\n{"n": 2}'],
        ['{"n": 2}\n<reasoning>Not {"n": 1}.</reasoning>'],
        ['Well.\n<think>Perhaps {"n": 1}?</think> I cannot tell.', '{"n": 2}'],
    ],
)
async def test_reasoning_left_in_the_text_is_not_taken_for_the_output(world, serve, send, replies):
    with MockModel(replies) as mock:
        await serve(mock.spec("openai").plain(), output={"type": "object", "required": ["n"]})

        assert json.loads(await (await send()).result()) == {"n": 2}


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
