"""The one checker of a run's invariants. It reads the log and the state, and knows nothing of how they were made."""

from collections import Counter

from outlast.core.content import ToolResult
from outlast.core.delta import Delta, fold
from outlast.core.state import State
from outlast.core.summary import stored_summary


def read_events(stored):
    checkpoints = stored.checkpoints.between(0, stored.checkpoints.newest_version())
    return [event for each in checkpoints for event in each.events(stored.record)]


def check_run(stored, *, ended=True, messages=()):
    """`ended` is whether the run should be at rest with no open turn. `messages` are ids that it acknowledged."""
    checkpoints = list(stored.checkpoints.between(0, stored.checkpoints.newest_version()))
    state = stored.checkpoints.load_at(checkpoints[-1].header.version).state
    if not any(each.header.base for each in checkpoints):
        deltas = (Delta.model_validate_json(each.delta_json) for each in checkpoints)
        assert state == fold(State(), deltas), "a full checkpoint disagrees with the deltas"
    assert checkpoints[-1].header.summary == stored_summary(state), "the summary disagrees with the state"
    events = [event for each in checkpoints for event in each.events(stored.record)]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert len({event.id for event in events}) == len(events)
    check_log(events, ended=ended, messages=messages)
    check_pairing([entry.message for entry in state.conversation], still_open=set(state.calls))
    assert not ended or state.head.turn is None, "a turn is still open"
    return state


class HarnessLog:
    """A harness's steps lie within its own step, and those of its sub-agents end before their turns do."""

    def __init__(self):
        self.step, self._inner, self._sent, self._is_in_doubt = None, {}, set(), False

    def check(self, event):
        self._sent |= {said.command for said in event.messages or ()}
        is_own = event.kind == "harness_turn" and not event.thread
        if event.type == "turn.ended":
            self._sent, self._is_in_doubt = set(), False
        elif event.type == "step.started" and is_own:
            assert self.step is None, "two processes of a harness are at work at once"
            assert not self._is_in_doubt, "a prompt followed one that is uncertain, within its turn"
            self.step = event.step
        elif event.type == "step.ended" and is_own:
            assert not self._inner, f"the harness ended before its steps {list(self._inner)}"
            self.step, self._is_in_doubt = None, event.status == "uncertain"
        elif event.type == "step.started" and self.step:
            assert not event.thread or event.parent_turn == event.turn
            self._inner[event.step] = event.thread
        elif event.type == "step.ended" and self.step:
            self._inner.pop(event.step, None)
            assert event.kind != "harness_turn" or event.thread not in self._inner.values(), (
                f"the turn of {event.thread} ended before its steps"
            )

    def gives_up_on(self, failure):
        """The one way that a message may fail after its turn has begun, and only once."""
        is_fair = self._is_in_doubt and failure.command in self._sent
        self._sent.discard(failure.command)
        return is_fair


def check_log(events, *, ended=True, messages=()):
    turn, turns, open_steps, seen_steps, asked = None, 0, {}, set(), set()
    finished, written, delivered, waits = set(), set(), Counter(), set()
    harness = HarnessLog()
    for event in events:
        harness.check(event)
        delivered.update(said.command for said in event.messages or ())
        match event.type:
            case "turn.started":
                assert turn is None, f"turn {event.turn} started within another"
                turn = turns = turns + 1
                assert event.turn == turn
            case "run.restored":
                assert turn is None, f"the run was restored within turn {turn}"
                assert event.restored.origin or event.turn == turns
                turns = event.turn
                delivered[event.command] += 1
            case "turn.ended":
                assert turn == event.turn, f"turn {event.turn} ended twice, or never started"
                assert not open_steps, f"turn {turn} ended before its steps {list(open_steps)}"
                assert asked <= {("pause", None)}, f"turn {turn} ended with questions open: {asked}"
                assert not waits, f"turn {turn} ended before its waits {waits}"
                assert event.status == "completed" or event.reason
                turn = None
            case "step.started":
                assert turn == event.turn, f"step {event.step} started outside its turn"
                assert event.step not in seen_steps, f"step {event.step} started twice"
                assert not event.call or event.call not in finished, f"the finished call {event.call} was repeated"
                assert not event.call or event.call not in open_steps.values(), (
                    f"{event.call} is dispatched twice at once"
                )
                assert ("approval", event.call) not in asked, f"{event.call} ran with no approval"
                assert event.call or harness.step or not open_steps, "a model call started while another step was open"
                if event.effect == "write":
                    assert event.call not in written, f"the write {event.call} was repeated, and nobody chose that"
                    written.add(event.call)
                seen_steps.add(event.step)
                open_steps[event.step] = event.call
            case "step.ended":
                assert event.step in open_steps, f"step {event.step} ended twice, or never started"
                assert event.status == "completed" or event.reason
                del open_steps[event.step]
                if event.status in ("completed", "denied") or event.reason == "tool_error":
                    finished.add(event.call)
                if event.reason in ("needs_input", "needs_approval"):  # The tool has asked to be called again.
                    written.discard(event.call)
            case "wait.started":
                assert turn == event.turn and event.call not in waits, f"the wait of {event.call} started twice"
                waits.add(event.call)
            case "wait.ended":
                assert event.call in waits, f"the wait of {event.call} ended twice, or never started"
                waits.remove(event.call)
            case "input.requested":
                assert (event.kind, event.call) not in asked, f"{event.call} was asked about twice"
                asked.add((event.kind, event.call))
            case "input.resolved":
                assert (event.kind, event.call) in asked, f"{event.call} was answered twice, or never asked about"
                asked.remove((event.kind, event.call))
                if event.decision == "retry":
                    written.discard(event.call)
            case "command.failed":
                delivered[event.command] += not harness.gives_up_on(event)
    assert not ended or turn is None, f"turn {turn} never ended"
    assert not ended or asked <= {("pause", None)}, f"questions are still open: {asked}"
    assert not (twice := [command for command, count in delivered.items() if count > 1]), f"applied twice: {twice}"
    assert not (lost := set(messages) - set(delivered)), f"messages were lost: {lost}"


def check_pairing(messages, still_open=frozenset()):
    """Every call has one result, in order, straight after its reply."""
    awaited = []
    for message in messages:
        if message.role == "tool":
            (result,) = message.parts
            assert isinstance(result, ToolResult)
            assert awaited and result.call == awaited.pop(0), f"the result of {result.call} is out of place"
        else:
            assert not awaited, f"{awaited} have no result"
            awaited = [call.id for call in message.calls if call.id not in still_open]
    assert not awaited, f"{awaited} have no result"
