import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from outlast.agent import Agent
from outlast.errors import UsageError

SCHEMA = {
    "type": "object",
    "required": ["n"],
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "$defs": {"n": {"type": "integer"}},
}


class Even(BaseModel):
    number: int = Field(alias="n")

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if 100 // number and number % 2:
            raise ValueError("must be even")
        return number


def bound(output):
    return Agent(model="scripted:", output=output)._bindings


def judge(output, text):
    bindings = bound(output)
    return bindings.output_problem(bindings.spec, text)


@pytest.mark.parametrize("output", [SCHEMA, Even])
@pytest.mark.parametrize(
    "reply",
    [
        '\ufeff {"n":2}\n',
        '```json\r\n{"n": 2}\r\n```',
        'In the form {"n": 4}:\n```JSON\n{"n": 2}\n```\nDone.',
        'As [1] and {these} show: {"n": 2}. Again, {"n":2}',
    ],
)
def test_one_value_is_found_in_a_fence_or_in_prose(output, reply):
    assert judge(output, reply) == ('{"n": 2}', "")


@pytest.mark.parametrize("output", [SCHEMA, Even])
@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("", "no JSON value"),
        ('{"n": "two"}', "$.n: "),
        ('{"n": 2} or {"n": 4}', "several JSON values"),
        ('{"all": [{"n": 2}, ', "not valid JSON"),
        ('{"a": 1,, "inner": {"n": 2}}', "not valid JSON"),
        ('{"n": 2, "x": NaN}', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        pytest.param("{x} " * 100_000, "too much text", id="brackets"),
        pytest.param('{"n": "' + "x" * 100_000 + '"}', "integer", id="long"),
    ],
)
def test_the_model_is_told_briefly_what_to_fix(output, reply, problem):
    value, said = judge(output, reply)
    assert value == "" and problem in said and len(said) < 500


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(['{"n": 2}', *'{}[]":,\n', "n", "1e999", "```", '"\\ud800"', "\ud800"])).map("".join))
def test_any_reply_gets_either_a_valid_value_or_a_problem(reply):
    value, problem = judge(SCHEMA, reply)
    assert bool(value.encode()) != bool(problem.encode())
    assert problem or type(json.loads(value)["n"]) is int


def test_a_models_own_validators_apply_unless_the_turn_began_with_another_schema():
    assert "must be even" in judge(Even, '{"n": 3}')[1]
    assert "ZeroDivisionError" in judge(Even, '{"n": 0}')[1]
    assert bound(Even).output_problem(bound(SCHEMA).spec, '{"n": 3}') == ('{"n": 3}', "")


def test_a_result_is_typed_by_the_output():
    assert bound(Even).parse_output('{"n": 2}') == Even(n=2)
    assert bound(SCHEMA).parse_output('{"n": 2}') == {"n": 2}
    assert bound(None).parse_output('{"n": 2}') == '{"n": 2}'
    assert judge(None, "words") == ("words", "")
    assert judge({"type": "boolean"}, "```json\nfalse\n```") == ("false", "")


def test_an_output_may_be_in_a_file(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    (tmp_path / "m.py").write_text("import pydantic\nclass Out(pydantic.BaseModel):\n    n: int")
    (tmp_path / "bad.json").write_text("{\n,}")
    assert bound(tmp_path / "s.json").spec.output == SCHEMA
    assert bound(f"{tmp_path}/m.py:Out").parse_output('{"n": 1}').n == 1
    with pytest.raises(UsageError, match=r"`output`: .*bad.json: line 2, column 1: not valid JSON"):
        bound(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("json", "`output`: must be a JSON Schema table"),
        (dict, "`output`: must be a JSON Schema table"),
        ({"type": "text"}, "`output.type`: not valid JSON Schema"),
        ({"$schema": 1}, "`output.$schema`: not valid JSON Schema"),
        ({"pattern": "("}, "`output.pattern`: not valid JSON Schema"),
        ({"items": {"$ref": "#/$defs/gone"}}, "#/$defs/gone is not in this schema"),
    ],
)
def test_a_bad_schema_is_refused_at_load(output, message):
    with pytest.raises(UsageError) as caught:
        bound(output)
    assert message in str(caught.value)


def test_a_remote_reference_is_never_fetched():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/s.json"}
        try:
            with pytest.raises(UsageError, match="nothing is fetched"):
                bound(remote)
            bindings = bound(SCHEMA)
            assert bindings.output_problem(bindings.spec.model_copy(update={"output": remote}), "{}")[0] == ""
        finally:
            server.shutdown()
    assert requests == []
