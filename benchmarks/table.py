"""From the rows' results to Markdown, with each target judged."""

import statistics

from benchmarks.arena import ENTRIES
from benchmarks.loads import THINK_S
from benchmarks.start import RELEASED

Line = tuple[str, str, bool | None]
"""A target, what was measured, and whether that meets it. None if a contestant that it names did not run."""
_FLAT = 1.1
_AT_REST_CORES = 0.01


def _finished(result: dict, name: str) -> list[dict]:
    trials = result["trials"].get(name, [])
    return [] if any(each["failure"] for each in trials) else trials


def _ms(result: dict, *names: str) -> float | None:
    """The median of the fastest of them."""
    done = [trials for name in names if (trials := _finished(result, name))]
    return min((statistics.median(each["ms"] for each in trials) for trials in done), default=None)


def _versus(result: dict, target: str, names: tuple[str, ...], judge) -> Line:
    ours, theirs = _ms(result, "outlast"), _ms(result, *names)
    if ours is None or theirs is None:
        return target, "Not measured", False if ours is None and "outlast" in result["trials"] else None
    return target, *judge(ours, theirs)


def _stored_mb(trial: dict) -> float:
    return (trial["store_bytes"] + trial["history_bytes"]) / 1e6


def _short(result: dict) -> tuple[str, list[Line]]:
    def floor(ours, theirs):
        return f"{ours:.1f} ms against {theirs:.1f}: {ours / theirs:.2f} times", ours <= 0.6 * theirs

    def peer(ours, theirs):
        return f"{ours:.1f} ms against {theirs:.1f}: {theirs / ours:.2f} times as fast", theirs >= 2 * ours

    def graph(ours, theirs):
        return f"{ours:.1f} ms against {theirs:.1f}", ours < theirs

    on_temporal = ("pydantic-temporal", "pydantic-temporal-long")
    return f"{result['rounds']:,} rounds", [
        _versus(result, "A round takes at most 0.6 times bare Temporal's", ("floor",), floor),
        _versus(result, "Faster than LangGraph", ("langgraph", "langgraph-long"), graph),
        _versus(result, "At least twice as fast as Pydantic AI on Temporal", on_temporal, peer),
    ]


def _medium(result: dict) -> tuple[str, list[Line]]:
    def peer(ours, theirs):
        return f"{ours:.1f} ms against {theirs:.1f}", ours < theirs

    lines = [_versus(result, "Faster than Pydantic AI on DBOS", ("pydantic-dbos", "pydantic-dbos-long"), peer)]
    if trials := _finished(result, "outlast"):
        stored_mb = max(map(_stored_mb, trials))
        lines.append(("History and store at most 1.0 MB", f"{stored_mb:.2f} MB", stored_mb <= 1))
    return f"{result['rounds']:,} rounds", lines


def _parallel(result: dict) -> tuple[str, list[Line]]:
    def floor(ours, theirs):
        return f"{1000 / ours:.0f} against {1000 / theirs:.0f}: {theirs / ours:.2f} times", theirs >= 1.3 * ours

    target = "At least 1.3 times bare Temporal's rounds a second"
    return f"{result['runs']:,} runs at once", [_versus(result, target, ("floor",), floor)]


def _slow(result: dict) -> tuple[str, list[Line]]:
    each = result["activities"] / result["rounds"]
    return f"{result['rounds']} rounds, the model answering in {THINK_S} s", [
        ("At most 1.1 activities a round", f"{each:.2f}: {result['activities']} in all", each <= 1.1)
    ]


def _start(result: dict) -> tuple[str, list[Line]]:
    today, released = (statistics.median(result["seconds"][name]) for name in ("today", "released"))
    took = f"{today:.2f} s against {released:.2f}: {today / released:.2f} times"
    return "`outlast run` to its first request, for `anthropic:`", [
        (f"At most half the time of commit {RELEASED}", took, today <= released / 2)
    ]


def _first_page(result: dict, page: str, name: str) -> Line:
    pages = result["first_pages"]
    few, many = (statistics.median(pages["seconds"][page][size]) * 1000 for size in ("few", "many"))
    took = f"{many:.0f} ms against {few:.0f}: {many / few:.2f} times"
    return f"The first page of {name} within twice the time with {pages['few']} runs", took, many <= 2 * few


def _long(result: dict) -> tuple[str, list[Line]]:
    (first, *_, last), (early, *_, late) = result["ms_by_tenth"], result["memory_mb_by_tenth"]
    is_whole = result["rounds_done"] == result["rounds"]
    took = f"{last:.1f} ms against {first:.1f}: {last / first:.2f} times"
    return f"{result['rounds_done']:,} rounds in one turn, {result['compactions']:,} compactions", [
        ("The last tenth within 1.15 times the first", took, is_whole and last <= 1.15 * first),
        ("Worker memory flat", f"{early:.0f} MB after a tenth, {late:.0f} MB at the end", late <= _FLAT * early),
    ]


def _crowd(result: dict) -> tuple[str, list[Line]]:
    runs, seen, steps = result["runs"], result["operations_seen"], result["steps"]
    done, stale = result["turns"].get("completed", 0), seen.get("stale", 0) + seen.get("stalled", 0)
    broken, (before, peak) = sum(steps.values()) - steps.get("completed", 0), result["memory_mb"]
    health = f"{stale} of {sum(seen.values()):,} looks; {broken} of {sum(steps.values()):,} steps did not complete"
    each_mb = (peak - before) / runs
    return f"{runs:,} runs at once, the model answering in {THINK_S} s", [
        ("All finish", f"{done:,}, in {result['seconds']:.0f} s", done == runs),
        ("None falsely stale or uncertain", health, not stale and not broken),
        ("At most 0.5 MB of worker memory a run", f"{each_mb:.2f} MB: from {before:.0f} to {peak:.0f}", each_mb <= 0.5),
    ]


def _waiting(result: dict) -> tuple[str, list[Line]]:
    runs, memory, cores = result["runs"], result["memory_mb_by_tenth"], result["cores_at_rest"]
    asking = result["states"].get("waiting_approval", 0)
    grew = f"{memory[0]:.0f} MB with none, {memory[5]:.0f} with half, {memory[10]:.0f} with all"
    used = f"{cores['worker']:.1%} of a core; the server {cores['server']:.1%}"
    asleep = result["sleeping"]
    sleeping, its_cores = asleep["states"].get("waiting_timer", 0), asleep["cores_at_rest"]
    its_mb, late_s = asleep["memory_mb_by_tenth"][10], asleep["late_s"]
    return f"{asking:,} runs waiting for a person, and {sleeping:,} asleep", [
        ("Worker memory bounded by its cache", grew, asking == runs and memory[10] <= _FLAT * memory[5]),
        ("No CPU at rest", used, cores["worker"] < _AT_REST_CORES),
        _first_page(result, "ps", "`ps`"),
        _first_page(result, "inbox", "the inbox"),
        ("Asleep: no activity", f"{asleep['activities']} activities", sleeping == runs and not asleep["activities"]),
        (
            "Asleep: at most 1% of a core",
            f"{its_cores['worker']:.1%}; the server {its_cores['server']:.1%}",
            its_cores["worker"] <= _AT_REST_CORES,
        ),
        ("Asleep: no more memory", f"{its_mb:.0f} MB, {its_mb / memory[10]:.2f} times", its_mb <= memory[10]),
        (
            "Woken within 1 s",
            f"{statistics.median(late_s):.2f} s late, and at most {max(late_s):.2f} s, of {len(late_s)}",
            max(late_s) <= 1,
        ),
    ]


_JUDGES = {
    "short": _short,
    "medium": _medium,
    "parallel": _parallel,
    "slow": _slow,
    "long": _long,
    "crowd": _crowd,
    "waiting": _waiting,
    "start": _start,
}
ROWS = tuple(_JUDGES)


def is_met(results: dict[str, dict]) -> bool:
    return all(line[2] is not False for row, result in results.items() for line in _JUDGES[row](result)[1])


def markdown(results: dict[str, dict]) -> str:
    lines = ["| Work | Target | Measured | Met |", "|---|---|---|---|"]
    for row, result in results.items():
        work, judged = _JUDGES[row](result)
        for at, (target, measured, met) in enumerate(judged):
            verdict = {True: "Yes", False: "**No**", None: ""}[met]
            lines.append(f"| {'' if at else work} | {target} | {measured} | {verdict} |")
    if races := {row: result for row, result in results.items() if "trials" in result}:
        titles = [_title(row, result) for row, result in races.items()]
        lines += ["", f"| | {' | '.join(titles)} |", "|---" * (len(titles) + 1) + "|"]
        for name in (name for name in ENTRIES if any(name in result["trials"] for result in races.values())):
            cells = [_cell(row, result, name) for row, result in races.items()]
            lines.append(f"| {ENTRIES[name].title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _title(row: str, result: dict) -> str:
    if row == "parallel":
        return f"{result['runs']} runs of {result['rounds']} rounds: rounds a second"
    return f"{result['rounds']} rounds: ms a round{', and stored' * (row == 'medium')}"


def _cell(row: str, result: dict, name: str) -> str:
    if not (trials := result["trials"].get(name)):
        return ""
    if failure := (last := trials[-1])["failure"]:
        at = f" after {last['calls']} rounds" if "calls" in last else ""
        return f"Failed{at}: {failure.replace('|', '/')}"
    figures = sorted(1000 / each["ms"] if row == "parallel" else each["ms"] for each in trials)
    spread = f"{figures[0]:.1f} to {figures[-1]:.1f}, n={len(figures)}" if len(figures) > 1 else "n=1"
    return f"{statistics.median(figures):.1f} ({spread}){f', {_stored_mb(last):.1f} MB' * (row == 'medium')}"
