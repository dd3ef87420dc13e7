"""Points well-formed generated requests at runs and an agent that exist, so that they get past the 404."""

import itertools
import os
import re

import schemathesis

_AGENT = os.environ["FUZZED_AGENT"]
_RUNS = itertools.cycle([f"{_AGENT}-ended", f"{_AGENT}-waits"])
_MEANT = itertools.cycle([True, False, False])


def _swap(fields, name, pattern, value):
    if isinstance(fields, dict) and re.fullmatch(pattern, str(fields.get(name, ""))):
        fields[name] = value


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.method != "DELETE":
        _swap(case.path_parameters, "run", r"[\w.:-]{1,200}", next(_RUNS))
    if case.path == "/v1/runs":
        _swap(case.body, "agent", r"[\w.-]{1,64}", _AGENT)
        if isinstance(case.body, dict):  # The Temporal server is shared with other tests.
            _swap(case.body, "run", r"[\w.:-]{1,150}", f"{_AGENT}-{case.body.get('run')}")
    if case.path.endswith("/fork") and isinstance(case.body, dict):
        _swap(case.body, "id", r"[\w.:-]{1,150}", f"{_AGENT}-{case.body.get('id')}")
    if next(_MEANT):
        for fields, name in ((case.body, "to"), (case.query, "since"), (case.query, "at")):
            _swap(fields, name, r"(?s).+", "2")
    if isinstance(case.query, dict):  # Neither a wait nor a stream may go on for long.
        _swap(case.query, "wait", r"[1-9]\d?\d?(\.\d*)?", 0.01)
        if case.path.endswith("/stream") and re.search("never|ended", str(case.query.get("until") or "ended")):
            case.query["until"] = "now"
