"""A fan-out: one child for each item, and their results merged as they come.

An item remembers its child. If the fan-out is cut short and the item comes up again, the same child goes on with it.
Where it cannot, the new child is told what the old one did.
"""

from collections.abc import Sequence

from outlast.core import budgets, effects, stages, subagents
from outlast.core.assignment import FIRST_MESSAGE
from outlast.core.change import Change, text_entry
from outlast.core.content import text_of
from outlast.core.reasons import Reason
from outlast.core.record import RunRecord
from outlast.core.regions import put
from outlast.core.settings import Taint
from outlast.core.shares import Pool
from outlast.core.spec import CONVERSATION, FanOut
from outlast.core.state import ITEMS, SET_ASIDE, Entry, ItemChild, State
from outlast.core.subagents import ChildEnding
from outlast.core.text import clip
from outlast.core.tool_calls import Outcome
from outlast.core.turn import Child, FanOutProgress, Stop

MAX_ITEMS = 10_000
_MAX_AT_ONCE = 1000
_GO_ON = "[You began this task earlier, and the work was cut short. Finish it, and repeat nothing that is done.]"
NOTHING_KNOWN = "[It is not known what that one did. Check before you change anything.]"


def set_items(change: Change, items: list[str], taint: Taint = "public") -> None:
    progress = change.turn.visit.fan
    assert progress is not None
    if len(items) > MAX_ITEMS:
        progress.error = f"There are {len(items):,} items, and a fan-out may have {MAX_ITEMS:,}."
        items = []
    elif items and change.turn.limits.max_depth <= 0:
        progress.error = subagents.TOO_DEEP
        items = []
    progress.total = len(items)
    change.state.regions[ITEMS] = _with_earlier_children(change.state, items)
    change.raise_taint(ITEMS, taint)


def _with_earlier_children(state: State, items: list[str]) -> tuple[Entry, ...]:
    """Make the items' entries. One that a fan-out had begun before it was cut short keeps its child."""
    earlier: dict[str, list[Entry]] = {}
    for entry in state.regions.pop(SET_ASIDE, ()):
        earlier.setdefault(entry.message.text, []).append(entry)
    entries = [text_entry(item, child=earlier[item].pop(0).child if earlier.get(item) else None) for item in items]
    if unclaimed := tuple(entry for same in earlier.values() for entry in same):
        state.regions[SET_ASIDE] = unclaimed[-MAX_ITEMS:]
    return tuple(entries)


def advance(change: Change, progress: FanOutProgress) -> bool:
    """Keep as many children at work as the limits allow. Return True once the stage can go on."""
    turn, spec, position = change.turn, change.stage.fan_out, change.head.position
    assert spec is not None
    if progress.total is None and spec.glob:
        change.plan("gate")
        return False
    if progress.total is None:
        held = [entry.message.text for entry in change.state.regions.get(spec.region, ())]
        items = [item for item in spec.items or held if item.strip()]
        set_items(change, items, position.region_taints.get(spec.region, "public"))
    _start_items(change, progress, spec)
    count = len(change.state.regions[ITEMS])
    if turn.children or (progress.started < count and not progress.error):
        return False
    turn.visit.fan = None
    if progress.error:
        stages.fail(change, Reason.FAN_OUT, progress.error)
    else:
        where = "above" if spec.into == CONVERSATION else f"in the region {spec.into}, and above if it was full"
        failed = sum(not each.done or bool(each.child and each.child.is_lost) for each in change.state.regions[ITEMS])
        change.head.notes.append(
            f"[{spec.agent} has worked on {count} items; {failed} failed. The results are {where}.]"
        )
    return True


def _start_items(change: Change, progress: FanOutProgress, spec: FanOut) -> None:
    turn, items = change.turn, change.state.regions[ITEMS]
    at_once = min(spec.concurrency or turn.limits.max_children, _MAX_AT_ONCE)
    pool = Pool(change)
    while progress.started < len(items) and len(turn.children) < at_once and not progress.error:
        item = items[progress.started]
        if not item.done:
            if budgets.is_at_limit(change) or pool.is_empty:
                return
            earlier = item.child
            can_go_on = earlier and (earlier.parent, earlier.agent) == (change.record.uid, spec.agent)
            child = subagents.start(
                change,
                f"f{change.state.version}-{change.head.steps + 1}",
                spec.agent,
                {"item": clip(item.message.text, 400)},
                pool.take(min(at_once - len(turn.children), len(items) - progress.started)),
                taint=change.head.position.region_taints.get(ITEMS, "public"),
                again=earlier if earlier and can_go_on and not earlier.is_lost else None,
            )
            child.item = progress.started
        progress.started += 1


def earlier_effects_of(record: RunRecord, state: State, child: Child) -> str:
    """Return what other agents have done of an item, or of the whole task of the run that fans out."""
    earlier = state.regions[ITEMS][child.item].child
    reports = (record.parent.earlier_effects if record.parent else "", earlier.report if earlier else "")
    return "\n".join(filter(None, reports))


def is_item(child_id: str) -> bool:
    """Return whether a child works on an item. Any other has the id of the model's call, which begins with `c`."""
    return child_id.startswith("f")


def task_of(record: RunRecord, state: State, child: Child, spec: FanOut) -> str:
    text = state.regions[ITEMS][child.item].message.text
    task = spec.prompt.replace("{item}", text) if "{item}" in spec.prompt else f"{spec.prompt}\n\n{text}"
    if child.message != FIRST_MESSAGE:
        return f"{task}\n\n{_GO_ON}"
    if report := earlier_effects_of(record, state, child):
        return f"{task}\n\n[Another agent began this task. Repeat nothing that is done.]\n{report}"
    return task


def remember_child(change: Change, child: Child, report: str, *, is_done: bool = False, is_lost: bool = False) -> None:
    """Note on a child's item who has worked on it. `report` is what another child would have to be told."""
    assert child.record.parent is not None
    items, record = change.state.regions[ITEMS], child.record
    item = items[child.item]
    inherited = ""
    if item.child:  # A child that replaced another answers for that one's effects too.
        inherited = item.child.inherited if item.child.uid == record.uid else item.child.report
    kept = ItemChild(
        run=record.run,
        uid=record.uid,
        agent=record.agent,
        parent=child.record.parent.uid or change.record.uid,
        inherited=clip(inherited, 20_000),
        own=report,
        is_lost=is_lost,
    )
    item = item.model_copy(update={"child": kept, "done": is_done})
    change.state.regions[ITEMS] = (*items[: child.item], item, *items[child.item + 1 :])


def merge(change: Change, child: Child, ending: ChildEnding, outcome: Outcome) -> None:
    """Take the result of a child that has ended."""
    progress, spec = change.turn.visit.fan, change.stage.fan_out
    assert progress is not None and spec is not None
    report = NOTHING_KNOWN if ending.effects is None else effects.in_words(ending.effects, child.record.run)
    remember_child(change, child, report, is_done=ending.status == "completed", is_lost=ending.effects is None)
    item, text = _name_of(change, child.item), text_of(outcome.content)
    held = change.state.regions.get(spec.into, ())
    change.head.position.has_cut_output |= bool(outcome.blob)
    goes_to_conversation = spec.into == CONVERSATION
    if not goes_to_conversation:
        is_keyed = change.spec.region(spec.into).kind == "keyed"  # It takes them all: the model can page through it.
        key = _key_for(item, child.item, held)
        problem = put(change, spec.into, text, key=key, taint=outcome.taint, force=is_keyed, unseen=held)
        goes_to_conversation = bool(problem)
    if goes_to_conversation:
        change.add(text_entry(f"[The result for {item}:]\n{text}"), taint=outcome.taint)
    if outcome.is_error and spec.on_failure == "fail" and not progress.error:
        progress.error = f"{spec.agent} failed on {item}: {clip(text, 1000)}"
        change.raise_taint(CONVERSATION, outcome.taint)
        subagents.stop_children(change, Stop(status="cancelled", reason=Reason.FAN_OUT, detail="Another item failed."))


def add_result(change: Change, at: int, text: str, taint: Taint) -> None:
    """Give an item its result outside any turn."""
    spec, item = change.stage.fan_out, _name_of(change, at)
    assert spec is not None
    if spec.into == CONVERSATION:
        change.add(text_entry(f"[The result for {item}:]\n{text}"), taint=taint)
    else:
        key = _key_for(item, at, change.state.regions.get(spec.into, ()))
        change.add(text_entry(text, key=key), spec.into, taint=taint)


def _name_of(change: Change, at: int) -> str:
    return clip(change.state.regions[ITEMS][at].message.text, 200)


def _key_for(item: str, at: int, held: Sequence[Entry]) -> str:
    return f"{item} ({at + 1})" if any(entry.key == item for entry in held) else item
