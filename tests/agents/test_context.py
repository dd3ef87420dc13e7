"""A context that never overflows, against a server that counts."""

import json

import pytest

from outlast import TurnError, tool
from tests.support.mock_model import PROTOCOLS, MockModel, Step, call


@tool(effect="read")
def page(number: int, size: int = 2000) -> str:
    return f"page {number} ".ljust(size, "x")


def is_compaction(request):
    return request.prompt.startswith("You compact")


@pytest.mark.timeout(900)
async def test_a_thousand_rounds_finish_in_a_window_of_8000_with_no_settings(world, serve, send):
    rounds = iter(range(1000))

    def script(request):
        if is_compaction(request):
            return "Pages were read."
        assert any(each.text == "Read them all." for each in request.messages), "the task was lost"
        number = next(rounds, None)
        return "Done." if number is None else call("page", number=number, size=600)

    with MockModel(script, window=8000) as mock:
        await serve(mock.spec("openai").plain(), tools=[page])
        turn = await send("Read them all.")

        assert await turn.result() == "Done."
        assert not mock.rejected
    assert world.ends(turn.run).count("model failed overflow") <= 2
    ends = world.events(turn.run, "step.ended")
    assert [end.output.split()[1] for end in ends if end.tool] == [str(number) for number in range(1000)]
    assert len(world.check(turn.run).conversation) < 100


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_result_larger_than_the_window_is_cut_and_no_refused_request_is_repeated(world, serve, send, protocol):
    def script(request):
        if is_compaction(request):
            return "Pages were read."
        return (
            "Done."
            if "page 1" in json.dumps(request.raw)
            else [call("page", number=1, size=10**5), call("page", number=2, size=10**5)]
        )

    with MockModel(script, window=8000) as mock:
        await serve(mock.spec(protocol).plain(), tools=[page])
        turn = await send()

        assert await turn.result() == "Done."
        assert await (await send(run=turn.run.id)).result() == "Done."
    overflows = world.ends(turn.run).count("model failed overflow")
    assert 0 < overflows <= 8
    assert not mock.rejected
    assert len({json.dumps(request.raw) for request in mock.requests}) == len(mock.requests)
    world.check(turn.run)


async def test_a_server_that_refuses_every_size_ends_the_turn(world, serve, send):
    with MockModel(lambda _: Step(status=413)) as mock:
        await serve(mock.spec("openai").plain())

        with pytest.raises(TurnError):
            await (await send("x" * 100_000)).result()
        sizes = [len(json.dumps(request.raw)) for request in mock.requests]
    assert 1 < len(sizes) <= 9
    assert sizes == sorted(set(sizes), reverse=True)


async def test_a_prompt_that_one_model_has_no_room_for_goes_to_the_next(world, serve, send):
    with MockModel(["Small."], window=1000) as small, MockModel(["Large."]) as large:
        await serve((small.spec("openai").plain(), large.spec("openai").plain()), prompt="word " * 2000)

        assert await (await send()).result() == "Large."


async def test_a_call_that_cannot_be_prepared_evicts_nothing(world, serve, send):
    prompts = iter(["Be brief."])  # The function fails from the second turn on.
    await serve(["x" * 60_000], prompt=lambda _: next(prompts), regions={"conversation": {"kind": "temporary"}})
    await (await send(run=world.name)).result()

    with pytest.raises(TurnError):
        await (await send(run=world.name)).result()

    assert [len(each.message.text) for each in world.check(world.name).conversation] == [3, 60_000, 3]


async def test_writing_a_region_leaves_the_start_of_the_request_as_it_was(world, serve, send):
    script = [call("write_region", key="k", text=f"value {number}") for number in range(3)]
    with MockModel([*script, "Done."]) as mock:
        regions = {"rules": {"text": "Be kind.", "writable": False}, "facts": {"kind": "keyed"}}
        await serve(mock.spec("openai").plain(), regions=regions)
        await (await send()).result()

    *_, before, after = (request.raw["messages"] for request in mock.requests)
    assert after[: len(before) - 1] == before[:-1]
    assert "Be kind." in str(after[0])
    assert ("k: value 2" in str(after[-1]), "value 1" in str(after[-1])) == (True, False)


async def test_a_run_starts_from_a_chat_history(world, serve, send):
    lookup = {"id": "x", "type": "function", "function": {"name": "page", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Earlier."},
        {"role": "assistant", "content": None, "tool_calls": [lookup]},
        {"role": "tool", "tool_call_id": "x", "content": "Found."},
    ]
    with MockModel(lambda request: "Carrying on.") as mock:
        await serve(mock.spec("openai").plain(), tools=[page])
        turn = await send("Now.", history=history)

        assert await turn.result() == "Carrying on."
        assert [each.get("content") for each in mock.requests[0].raw["messages"]][-2:] == ["Found.", "Now."]
        with pytest.raises(TurnError, match="only begin a run"):
            await (await send(run=turn.run.id, history=history)).result()
    world.check(turn.run)
