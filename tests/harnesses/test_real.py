"""The real Codex, Claude Code and an ACP agent, against a mock model."""

import asyncio
import base64
import json
import os
import shutil
import signal

import pytest

from outlast.core.content import File, Image
from outlast.errors import TurnError
from outlast.harnesses.files import Files
from tests.harnesses import real
from tests.harnesses.looking import agent_file, processes_in, stored_values, story
from tests.support import mcp_servers
from tests.support.mock_model import KEY, Call, MockModel, Step, call
from tests.support.world import until, until_state

every_harness = pytest.mark.parametrize("kind", real.KINDS)
# One child leaves its session and its environment, and is orphaned: nothing but the launcher can tell whose it is.
SLOW = "(setsid env -i sleep 600 >/dev/null 2>&1 &); echo began >> ledger; sleep 600; echo ended >> ledger"
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def said(request):
    return "\n".join(message.text for message in request.messages if message.role == "user")


def obeying(kind, replies):
    """A model that gives the reply for the last of these words that the user has said, and then `Done.`"""

    def script(request):
        if request.messages[-1].role == "tool":
            return "Done."
        return replies[max(replies, key=said(request).rfind)]

    return MockModel(script, key=KEY)


@pytest.fixture
def harness(kind, codex_acp):
    return lambda mock: real.table(kind, mock, codex_acp)


@every_harness
async def test_a_shell_call_is_approved_and_another_machine_reopens_the_conversation(
    world, home, supervise, send, kind, harness
):
    command = "echo one >> ledger; cat ledger; echo $OPENAI_API_KEY$ANTHROPIC_API_KEY"
    with obeying(kind, {"ALPHA": ["Looking.", real.shell(kind, command)], "BRAVO": "Again."}) as mock:
        await supervise(harness(mock), prompt="Be brief.")
        turn = await send("ALPHA")
        (pending,) = (await until_state(turn.run, "waiting_approval")).pending
        assert (pending.tool, pending.arguments["command"], world.lines()) == ("shell", command, [])
        await turn.run.approve(pending.call)
        assert await turn.result() == "Done."
        assert world.lines() == ["one"] and not processes_in(world.workspace)
        first = story(world.events(turn.run))
        assert first == ["reply completed", "shell completed", "reply completed", "harness completed", "turn completed"]
        assert next(end for end in world.events(turn.run, "step.ended") if end.tool).output.startswith("one")
        assert "Be brief." in mock.requests[0].prompt + said(mock.requests[0])

        first_machine = home.rename(world.folder / "away")
        home.mkdir()
        assert (await (await send("BRAVO", run=turn.run.id)).result()).endswith("Again.")
        shutil.rmtree(home)
        first_machine.rename(home)  # Its copy of the conversation is now a turn behind.
        assert (await (await send("BRAVO again", run=turn.run.id)).result()).endswith("Again.")
    last = mock.requests[-1]
    assert said(last).count("BRAVO") == 2 and "happened so far" not in said(last)
    assert said(last).count("ALPHA") == 1 and "one" in last.results[0].text and not mock.rejected
    assert story(world.events(turn.run))[len(first) :] == ["reply completed", "harness completed", "turn completed"] * 2
    state = world.check(turn.run)
    assert state.head.model_calls == len(mock.requests) == 4
    assert (state.head.spent.input_tokens > 0) == (kind != "acp")
    assert not [key for key, value in stored_values().items() if KEY.encode() in value]


@every_harness
async def test_a_denied_call_does_not_run_and_the_model_goes_on(world, supervise, send, kind, harness):
    with obeying(kind, {"ALPHA": real.shell(kind, "echo no >> ledger"), "Go on without it": "Done."}) as mock:
        await supervise(harness(mock))
        turn = await send("ALPHA")
        await turn.run.deny((await until_state(turn.run, "waiting_approval")).pending[0].call, why="Not today.")
        assert (await turn.result()).endswith("Done.")
    assert world.lines() == [] and not mock.rejected
    assert [each for each in story(world.events(turn.run)) if "shell" in each] == ["shell denied denied"]
    # Codex's protocol has no place for the reason.
    assert ("Not today." in json.dumps(mock.requests[-1].raw)) == (kind != "codex")
    world.check(turn.run)


@every_harness
async def test_an_interrupt_keeps_partial_text_and_ends_a_running_tool(world, supervise, send, kind, harness):
    replies = {"ALPHA": Step("one two three", block_after=2), "BRAVO": real.shell(kind, SLOW), "CHARLIE": "Fine."}
    with obeying(kind, replies) as mock:
        await supervise(harness(mock), approvals={"shell": "allow"})
        turn, text = await send("ALPHA"), ""
        async for event in turn.events():
            text += event.text if event.type == "text.delta" else ""
            if event.type == "text.delta" and text.endswith("two "):
                await turn.run.interrupt()
        reply = next(end for end in world.events(turn.run, "step.ended") if end.kind == "model_call")
        assert (reply.status, reply.partial.text) == ("interrupted", text)

        second = await send("BRAVO", run=turn.run.id)
        await world.until_line("began")
        await turn.run.interrupt()
        with pytest.raises(TurnError, match="interrupted"):
            await second.result()
        assert not processes_in(world.workspace)
        ends = story(world.events(turn.run))[-3:]
        assert ends == [f"{each} interrupted interrupted" for each in ("shell", "harness", "turn")]
        assert (await (await send("CHARLIE", run=turn.run.id)).result()).endswith("Fine.")
    assert len(mock.requests) == 3 and not mock.rejected
    world.check(turn.run)


@every_harness
async def test_sigkill_during_a_tool_leaves_nothing_running_and_the_next_turn_remembers(
    world, home, send, kind, harness
):
    with obeying(kind, {"ALPHA": real.shell(kind, SLOW), "BRAVO": "I recall."}) as mock:
        agent_file(world, harness(mock), 'approvals.shell = "allow"')
        worker = world.worker(start_new_session=True)
        turn = await send("ALPHA")
        await world.until_line("began")
        os.killpg(worker.pid, signal.SIGKILL)  # Its group too, which a harness's tools are never in.
        worker.wait()
        await until(lambda: not processes_in(world.workspace), "the harness and its tools to die")
        assert len(mock.requests) == 1

        world.worker()
        assert (await turn.run.wait("ended")).state == "interrupted"
        assert story(world.events(turn.run))[-3:] == [
            "shell uncertain worker_restarted",
            "harness interrupted worker_restarted",
            "turn interrupted worker_restarted",
        ]
        assert len(mock.requests) == len(world.events(turn.run, "turn.ended")) == 1
        assert (await (await send("BRAVO", run=turn.run.id)).result()).endswith("I recall.")
    last = mock.requests[-1]
    assert said(last).count("ALPHA") == 1 and "cut off" in said(last) and "happened so far" not in said(last)
    assert world.lines() == ["began"] and len(mock.requests) == 2 and not mock.rejected
    assert sum(end.tool == "shell" for end in world.events(turn.run, "step.ended")) == 1
    world.check(turn.run)


@every_harness
async def test_an_approval_outlasts_the_worker_and_the_harness(world, supervise, send, kind, harness):
    with obeying(kind, {"ALPHA": real.shell(kind, "echo one >> ledger")}) as mock:
        worker = await supervise(harness(mock))
        turn = await send("ALPHA")
        (pending,) = (await until_state(turn.run, "waiting_approval")).pending
        await worker.__aexit__(None, None, None)
        assert not processes_in(world.workspace) and len(mock.requests) == 1
        assert (await turn.run.status()).pending == (pending,)
        await turn.run.approve(pending.call)
        await supervise(harness(mock))
        assert await turn.result() == "Done."
    assert world.lines() == ["one"] and len(world.events(turn.run, "input.requested")) == 1 and not mock.rejected
    assert [end.call for end in world.events(turn.run, "step.ended") if end.tool] == [pending.call]
    world.check(turn.run)


def namespaced(namespace, name, **arguments):
    """Codex's form for calls of its sub-agents and of MCP tools."""
    item = {"type": "function_call", "call_id": name, "namespace": namespace, "name": name}
    events = [
        {"type": "response.output_item.done", "item": item | {"arguments": json.dumps(arguments)}},
        {"type": "response.completed", "response": {"id": name}},
    ]
    return Step(raw=[f"data: {json.dumps(event)}\n\n".encode() for event in events])


@pytest.mark.parametrize("kind", ["codex", "claude"])
async def test_a_harness_s_own_sub_agent_is_in_the_log_and_under_the_policy(world, supervise, send, kind, harness):
    claude = call("Agent", description="Help", prompt="CHILD", subagent_type="general-purpose")
    replies = {
        "ALPHA": claude if kind == "claude" else namespaced("multi_agent_v1", "spawn_agent", message="CHILD"),
        "CHILD": real.shell(kind, "echo c >> ledger"),
    }
    with obeying(kind, replies) as mock:
        await supervise(harness(mock))
        turn = await send("ALPHA")
        await turn.run.approve((await until_state(turn.run, "waiting_approval")).pending[0].call)
        assert await turn.result() == "Done."
    inner = [event for event in world.events(turn.run) if event.thread]
    assert [each.rpartition("/")[2] for each in story(inner)] == [
        "shell completed",
        "reply completed",
        "turn completed",
    ]
    assert len({event.thread for event in inner}) == 1 and {event.parent_turn for event in inner} == {1}
    assert world.lines() == ["c"]
    world.check(turn.run)


@pytest.mark.parametrize("kind", ["claude"])
async def test_claude_s_unfinished_json_is_kept(world, supervise, send, kind, harness):
    with MockModel([Step(calls=[Call("Bash", {"command": "echo never >> ledger"})], block_after=1)]) as mock:
        await supervise(harness(mock))
        turn = await send()
        await asyncio.to_thread(mock.wait_until_blocked)
        await until(lambda: any(b"command" in value for key, value in stored_values().items() if "/partial/" in key))
        await turn.run.interrupt()
        await turn.run.wait("ended")
    (cut,) = world.events(turn.run, "step.ended")[0].partial.calls
    assert cut.tool == "shell" and cut.arguments.startswith('{"command"') and not cut.arguments.endswith("}")


@pytest.mark.parametrize("kind", ["claude"])
async def test_claude_uses_the_workspace_unasked_but_nothing_else_and_runs_no_safe_command_unasked(
    world, supervise, send, kind, harness
):
    (inside := world.workspace / "in.txt").write_text("inside")
    (outside := world.folder / "out.txt").write_text("outside")
    (link := world.workspace / "link.txt").symlink_to(outside)
    script = [
        call("Read", file_path=str(inside)),
        call("Read", file_path=str(link)),
        call("Bash", command="ls"),
        call("Write", file_path=str(world.workspace / "new.txt"), content="new"),
        call("Write", file_path=str(beyond := world.folder / "new.txt"), content="new"),
        "Done.",
    ]
    with MockModel(script) as mock:
        await supervise(harness(mock), approvals={"Bash": "deny", "Write": "allow"})
        turn = await send()
        async for event in turn.events():
            if event.type == "input.requested":
                await turn.run.deny(event.call)
        assert await turn.result() == "Done."
    asked = [(each.tool, each.arguments["path"]) for each in world.events(turn.run, "input.requested")]
    assert asked == [("read_file", str(link)), ("write_file", str(beyond))]
    assert world.lines("new.txt") == ["new"] and not beyond.exists()
    calls = [each for each in story(world.events(turn.run)) if each.startswith(("read_file", "shell"))]
    assert calls == ["read_file completed", "read_file denied denied", "shell denied policy"]
    assert world.check(turn.run).head.spent.cost_usd > 0


@pytest.mark.parametrize("kind", ["codex"])
async def test_codex_asks_about_patches_mcp_tools_and_commands_that_look_safe(world, supervise, send, kind, harness):
    patch = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: new.txt\n+hello\n*** End Patch\nEOF"
    mcp = namespaced("mcp__small", "append", path=str(world.workspace / "ledger"), text="by mcp")
    with MockModel([real.shell(kind, patch), mcp, real.shell(kind, "ls"), "Done."]) as mock:
        table, (program, *arguments) = harness(mock), mcp_servers.small()["command"]
        table["options"]["mcp_servers"] = {"small": {"command": program, "args": arguments, "required": True}}
        await supervise(table, approvals={"shell": "deny"})
        turn = await send()
        async for event in turn.events():
            if event.type == "input.requested":
                assert world.lines() == [] and (event.tool != "edit_file" or not world.lines("new.txt"))
                await turn.run.approve(event.call)
    assert story(world.events(turn.run))[:3] == [
        "edit_file completed",
        "small__append completed",
        "shell denied policy",
    ]
    asked = world.events(turn.run, "input.requested")
    assert [each.tool for each in asked] == ["edit_file", "small__append"] and "hello" in asked[0].preview
    assert (world.lines("new.txt"), world.lines()) == (["hello"], ["by mcp"])


@every_harness
async def test_attachments_reach_the_model_and_its_refusal_fails_the_turn(world, supervise, send, kind, harness):
    image, notes = Image(media_type="image/png", data=base64.b64decode(DOT)), File(name="a.txt", data=b"Some notes.")
    with obeying(kind, {"ALPHA": Step(status=400, error="Not that."), "BRAVO": "Fine."}) as mock:
        await supervise(harness(mock))
        turn = await send("ALPHA", attachments=[image, notes])
        with pytest.raises(TurnError, match="Not that"):
            await turn.result()
        assert (await (await send("BRAVO", run=turn.run.id)).result()).endswith("Fine.")
    first = mock.requests[0]
    assert "Some notes." in said(first) and [each for m in first.messages for each in m.attachments] == ["image/png"]
    world.check(turn.run)


@pytest.mark.parametrize("kind", ["claude"])
async def test_claude_is_told_the_past_and_its_instructions_when_it_cannot_read_its_transcript(
    world, home, supervise, send, monkeypatch, kind, harness
):
    with obeying(kind, {"ALPHA": "One.", "BRAVO": "Two."}) as mock:
        (table := harness(mock))["options"]["system_prompt"] = "You are terse."
        await supervise(table, prompt="Be brief.")
        turn = await send("ALPHA")
        await turn.result()
        for path in home.rglob("*.jsonl"):  # As when it is killed before it has written the first message down.
            path.write_text('{"type": "queue-operation"}\n')
        monkeypatch.setattr(Files, "restore", lambda *_: None)
        assert await (await send("BRAVO", run=turn.run.id)).result() == "Two."
    assert "The user: ALPHA" in said(mock.requests[-1]) and "You are terse.\n\nBe brief." in mock.requests[-1].prompt
