"""Our default models, our docs and our requests, held against the installed SDKs and Pydantic AI's profiles.

Their makers check those against the live APIs, which we cannot call. So a test here fails after an upgrade that
retires a model we name or brings a new rule. Then teach the rule to the mock (tests/support/mock_catalog.py and
mock_rules.py) and to Outlast, or name a newer model in outlast/default_models.py.
"""

import inspect
import json
import re
import tomllib
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import get_args

import anthropic
import openai
import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from openai.types.shared import chat_model
from pydantic import TypeAdapter
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from outlast import Agent
from outlast.core.spec import ModelSpec
from outlast.default_models import CLAUDE, GPT
from outlast.models.catalog import has_price, window_of
from tests.docs.pages import BLOCKS, PAGES, ROOT
from tests.models.talk import ask, stored, stream, text, user
from tests.support.mock_catalog import MODELS, claude_traits, gpt_traits
from tests.support.mock_model import Listing, Step, call

EXAMPLES = sorted(path for path in (ROOT / "examples").iterdir() if path.is_file())
MODEL_NAME = re.compile(r"\b(?:claude-(?:[a-z]+-)?|gpt-)\d(?:[\w.-]*\w)?")


def sdk_ends():
    """Each model that an SDK lists, with its last day, a remark if it has no date, or None if it is current."""
    ends = dict.fromkeys([*get_args(get_args(anthropic.types.Model)[0]), *get_args(chat_model.ChatModel)])
    for name, day in DEPRECATED_MODELS.items():
        ends[name] = datetime.strptime(re.sub(r"(?<=\d)[a-z]{2},", "", day), "%B %d %Y").date().isoformat()
    # OpenAI's are only in a docstring: - "gpt-5", "gpt-5-mini": Announced shutdown date: 2026-12-11. See …
    for entry in inspect.getsource(chat_model).partition("Deprecated values:")[2].split("\n- ")[1:]:
        names, _, remark = " ".join(entry.split()).partition('": ')
        day = re.search(r"\d{4}-\d\d-\d\d", remark)
        ends |= dict.fromkeys(re.findall(r'"([^"]+)"', names + '"'), day[0] if day else remark)
    return ends


SDK_ENDS = sdk_ends()
CURRENT = [name for name, end in SDK_ENDS.items() if end is None]
SERVED = sorted({*CURRENT, *(name for name, each in MODELS.items() if name != "mock" and not each.retired)})


def profile_of(name):
    return (AnthropicProvider if name.startswith("claude-") else OpenAIProvider).model_profile(name)


@pytest.mark.parametrize("default", [CLAUDE, GPT])
def test_a_default_model_is_current_and_its_window_and_price_are_known(default):
    assert default.partition(":")[2] in CURRENT
    assert has_price(ModelSpec(name=default))
    assert window_of(ModelSpec(name=default)) != window_of(ModelSpec(name="openai:unheard-of"))


def test_the_docs_and_the_examples_name_only_current_models():
    named = {(path.name, name) for path in (*PAGES, *EXAMPLES) for name in MODEL_NAME.findall(path.read_text("utf-8"))}
    assert {name for _, name in named} >= {CLAUDE.partition(":")[2], GPT.partition(":")[2]}
    assert [(page, name) for page, name in sorted(named) if name not in CURRENT] == []


def test_the_examples_use_the_default_model():
    specs = [Agent.from_file(path)._bindings.spec for path in EXAMPLES]
    assert {model.name for spec in specs if not spec.harness for model in spec.models} == {CLAUDE}


def test_the_mock_retires_models_when_the_sdks_do():
    for name, listing in MODELS.items():
        if name in SDK_ENDS:
            assert listing.ends == SDK_ENDS[name], name
        else:
            assert listing.retired or name == "mock", f"{name} has left its SDK's list"


@pytest.mark.parametrize("name", SERVED)
def test_the_mock_s_rules_for_a_model_agree_with_its_profile(name):
    profile = profile_of(name)
    if name.startswith("claude-"):
        assert claude_traits(name)._asdict() == {
            "binds_thinking": profile["anthropic_binds_thinking_blocks"],
            "always_thinks": profile["thinking_always_enabled"],
            "refuses_adaptive_thinking": not profile["anthropic_supports_adaptive_thinking"],
            "refuses_thinking_budget": profile["anthropic_disallows_budget_thinking"],
            "refuses_sampling": profile["anthropic_disallows_sampling_settings"],
            "refuses_forced_tool": not profile["supports_forced_tool_choice"],
            # The profiles have no flag for this. It came with Opus 4.7, as the end of thinking budgets did.
            "hides_thinking": profile["anthropic_disallows_budget_thinking"],
            "max_output_tokens": profile["anthropic_max_output_tokens"],
        }
    else:
        assert gpt_traits(name)._asdict() == {
            "can_reason": profile["openai_supports_reasoning"],
            "reasons_by_default": profile["thinking_enabled_by_default"],
            "always_reasons": profile["thinking_always_enabled"],
            "chat_tools_need_reasoning_off": profile["openai_chat_function_tools_require_reasoning_off"],
        }


# The flags that the mock enforces or a test here checks, whatever their value.
CHECKED_FLAGS = """
    anthropic_binds_thinking_blocks anthropic_disallows_budget_thinking anthropic_disallows_sampling_settings
    anthropic_max_output_tokens anthropic_supports_adaptive_thinking openai_chat_function_tools_require_reasoning_off
    openai_responses_stable_instructions_as_input openai_supports_reasoning rejects_unpaired_tool_calls
    supports_forced_tool_choice thinking_always_enabled thinking_enabled_by_default
"""
# Flags that Outlast is right for only while they have these values.
ASSUMED_FLAGS = {
    "anthropic_rejects_max_tokens_beyond_context_window": False,
    "may_tokenize_special_tokens_in_content": False,
    "openai_supports_encrypted_reasoning_content": True,
    "openai_system_prompt_role": None,
    "supported_image_media_types": {"image/gif", "image/jpeg", "image/png", "image/webp"},
    "supports_cache": True,
    "supports_thinking": True,
}
# Flags whose value does not matter to Outlast, by the reason why.
OTHER_FLAGS = {
    "It always does what these ask for": """
        drops_carried_thinking mimics_assistant_message_formatting openai_responses_rejects_cut_off_reasoning
        openai_supports_phase
    """,
    "It sends effort, sampling and tool choice only as a user's `params`": """
        anthropic_disables_thinking_with_between_tools anthropic_disallows_temperature_with_top_p
        anthropic_disallows_top_effort_when_thinking_disabled anthropic_restricts_sampling_with_thinking
        anthropic_supports_effort anthropic_supports_fast_speed anthropic_supports_max_effort
        anthropic_supports_task_budgets anthropic_supports_xhigh_effort forced_tool_choice_disables_thinking
        openai_chat_supports_allowed_tools openai_reasoning_efforts openai_responses_supports_max_reasoning_effort
        openai_responses_supports_reasoning_context openai_responses_supports_reasoning_mode
        openai_responses_tool_choice_accepts_additional_tools openai_supports_minimal_reasoning_effort
        openai_supports_reasoning_effort_none supports_mid_conversation_effort
    """,
    "It uses no strict schemas, and asks for structured output in the prompt": """
        anthropic_enforces_strict_schema_limits anthropic_max_strict_optional_parameters anthropic_max_strict_tools
        anthropic_max_strict_union_parameters json_schema_transformer supports_json_object_output
        supports_json_schema_output
    """,
    "It sends no system message after the first": """
        anthropic_distrusts_system_after_tool_result needs_sealed_system_blocks supports_inline_system_prompts
        supports_request_scoped_system_prompts
    """,
    "It uses none of these features of the providers": """
        anthropic_computer_tool_version anthropic_default_code_execution_tool_version
        anthropic_supported_code_execution_tool_versions anthropic_supports_dynamic_filtering compaction_instructions
        default_cache_retention openai_chat_supports_web_search openai_responses_background_items_expire
        openai_responses_supports_audio_input openai_responses_supports_prompt_cache_diagnostics
        openai_supports_batch_api openai_supports_prompt_cache_breakpoints supported_cache_retentions
        supported_native_tools supports_audio_file_input supports_auto_cache supports_compaction_on_demand
        supports_image_output tool_addition_mode tool_deferral_mode
    """,
    "The default GPT model does not use Chat Completions": """
        openai_chat_completion_tokens_omit_reasoning openai_chat_streaming_repeats_usage_totals
    """,
    "These describe how a model behaves, and not what its API takes": """
        delegates_unprompted ignores_stated_runtime_constraints omits_handoff_evidence reinterprets_malformed_inputs
        thinking_tags
    """,
}


@pytest.mark.parametrize("default", [CLAUDE, GPT])
def test_every_flag_of_a_default_model_s_profile_has_been_considered(default):
    profile = profile_of(default.partition(":")[2])
    considered = {*CHECKED_FLAGS.split(), *ASSUMED_FLAGS, *" ".join(OTHER_FLAGS.values()).split()}
    assert sorted(profile.keys() - considered) == [], "read what these flags mean, and add each to a list above"
    assumed = ASSUMED_FLAGS.keys() & profile.keys()
    assert {flag: profile[flag] for flag in assumed} == {flag: ASSUMED_FLAGS[flag] for flag in assumed}


async def converse(mock, model):
    """A round with a call, and an answer. Returns the deltas of the first reply."""
    mock.script = [Step("Looking.", calls=[call("ls", path=".")], reasoning="Let me see."), "Done."]
    mock.allow("use /v1/responses")  # From this, `openai:` learns which protocol to use behind another address.
    deltas, reply = await stream(model)
    assert text(await ask(model, user("Hi"), *stored(reply), user("And then?"))) == "Done."
    return deltas


@pytest.mark.parametrize("name", SERVED)
async def test_every_model_takes_our_requests_and_shows_that_it_is_working(mock, connect, name):
    mock.models[name] = Listing()
    profile = profile_of(name)
    deltas = await converse(mock, connect("anthropic" if name.startswith("claude-") else "openai-responses", name))
    last = mock.requests[-1]
    assert sum(delta.kind == "arguments" and bool(delta.text) for delta in deltas) == 2, "arguments were held back"
    if profile["thinking_enabled_by_default"]:
        assert "".join(delta.text for delta in deltas if delta.kind == "reasoning") == "Let me see."
        assert last.messages[1].reasoning == ("Let me see.",)
    if profile.get("openai_responses_stable_instructions_as_input"):
        assert last.prompt == "Be brief." and "instructions" not in last.raw, "the prompt would not be cached"


def models_with_params(value):
    if isinstance(value, dict) and {"name", "params"} <= value.keys():
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from models_with_params(inner)


async def test_the_params_that_the_docs_show_are_ones_that_their_models_take(mock, connect):
    blocks = [tomllib.loads(block.text) for block in BLOCKS if block.language == "toml"]
    tables = [table for table in models_with_params(blocks) if MODEL_NAME.search(table["name"])]
    assert tables
    for table in tables:
        await converse(mock, connect(*table["name"].split(":"), **table["params"]))


@cache
def request_type(protocol):
    types = {
        "anthropic": MessageCreateParamsStreaming,
        "openai": CompletionCreateParamsStreaming,
        "openai-responses": ResponseCreateParamsStreaming,
    }
    return TypeAdapter(types[protocol])


def read_through(value):
    """The SDKs declare their lists as `Iterable`, whose items Pydantic checks only as they are read."""
    if isinstance(value, dict):
        return {key: read_through(inner) for key, inner in value.items()}
    return [read_through(inner) for inner in value] if isinstance(value, list | Iterator) else value


@pytest.mark.parametrize("model", [CLAUDE, GPT, "openai-chat:gpt-5.5"])
async def test_our_requests_have_only_the_fields_and_values_that_the_sdks_declare(mock, connect, model):
    await converse(mock, connect(*model.split(":")))
    for request in mock.requests:
        body = json.loads(json.dumps(request.raw))
        if request.protocol == "openai":
            for message in body["messages"]:
                message.pop("reasoning_content", None)  # Only servers other than OpenAI's give it, and get it back.
        # Validation leaves out the fields that a type does not have.
        assert read_through(request_type(request.protocol).validate_python(body)) == body


async def test_our_requests_ask_for_the_version_of_anthropics_api_that_its_sdk_does(mock, connect):
    await converse(mock, connect(*CLAUDE.split(":")))
    with anthropic.Anthropic(api_key="k") as client:
        assert mock.requests[0].headers["anthropic-version"] == client.default_headers["anthropic-version"]


def test_the_sdks_read_the_mock_s_model_lists(mock):
    with anthropic.Anthropic(base_url=mock.url, api_key="k", _strict_response_validation=True) as client:
        assert client.models.retrieve("claude-sonnet-4-5").lifecycle == "retired"
        listed = {model.id: model for model in client.models.list(limit=5)}
    assert "claude-sonnet-4-5" not in listed and listed[CLAUDE.partition(":")[2]].lifecycle == "active"
    assert listed["claude-opus-4-5"].retires_at.date().isoformat() == SDK_ENDS["claude-opus-4-5"]

    with openai.OpenAI(base_url=mock.base_url(), api_key="k", _strict_response_validation=True) as client:
        assert client.models.retrieve("gpt-5.1").shutdown_date == SDK_ENDS["gpt-5.1"]
        assert GPT.partition(":")[2] in {model.id for model in client.models.list()}
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("gpt-5")


HI = {"role": "user", "content": "Hi"}
CALLED = [
    HI,
    {"role": "assistant", "tool_calls": [{"id": "abc123XYZ", "function": {"name": "ls", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "abc123XYZ", "content": "a.py"},
]


def with_schema(**schema):
    return {"tools": [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object", **schema}}}]}


@pytest.mark.parametrize(
    ("model", "fields", "problem"),
    [
        ("gpt-5", {}, "has been deprecated"),
        ("gpt-6-sol", with_schema(), "use /v1/responses"),
        ("gpt-6-sol", {"max_tokens": 100}, "max_completion_tokens"),
        ("mock", with_schema(anyOf=[{"required": ["a"]}]), "at the top level"),
        ("mock", with_schema(properties={"a": {"anyOf": [{"type": "array"}]}}), "missing items"),
        ("mistral-large", {"messages": [*CALLED, HI]}, "after role 'tool'"),
        ("mistral-large", {"messages": json.loads(json.dumps(CALLED).replace("abc123XYZ", "c1-1"))}, "length of 9"),
        ("deepseek-v4-pro", {"messages": CALLED}, "reasoning_content"),
        ("gemini-3-pro", {"messages": CALLED}, "thought_signature"),
    ],
)
def test_the_mock_refuses_what_a_chat_server_would(mock, model, fields, problem):
    mock.allow(problem)
    with (
        openai.OpenAI(base_url=mock.base_url(), api_key="k") as client,
        pytest.raises(openai.APIStatusError) as caught,
    ):
        client.chat.completions.create(model=model, stream=True, **{"messages": [HI], **fields})
    assert problem in caught.value.response.text


def test_the_mock_binds_thinking_as_claude_does(mock):
    mock.script = lambda request: Step("Yes.", reasoning="Hm.")
    mock.allow("bound to a different conversation")

    def without_thinking(*places):
        return [{**each, "content": each["content"][1:]} if at in places else each for at, each in enumerate(history)]

    with anthropic.Anthropic(base_url=mock.url, api_key="k") as client:

        def reply(messages, system="Be brief.", **more):
            fields = {"model": CLAUDE.partition(":")[2], "max_tokens": 100, "system": system, "messages": messages}
            with client.beta.messages.stream(**fields, **more) as events:
                return events.get_final_message()

        history = [HI]
        for _ in range(3):
            history += [{"role": "assistant", "content": [block.to_dict() for block in reply(history).content]}, HI]
        assert history[1]["content"][0]["thinking"] == ""  # No summary was asked for.

        reply(history, system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}])
        reply(without_thinking(1))
        reply(without_thinking(5))
        reply(without_thinking(1, 3, 5), system="Be long.")
        for messages, changes in [
            (history, {"system": "Be long."}),
            (history, {"tools": [{"name": "ls", "input_schema": {"type": "object"}}]}),
            ([{"role": "user", "content": "Hello"}, *history[1:]], {}),
            (without_thinking(3), {}),
        ]:
            with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
                reply(messages, **changes)

        thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        dropped = reply(without_thinking(3), thinking=thinking, betas=["thinking-binding-controls-2026-08-01"])
        assert [each.path for each in dropped.input_transformations] == ["messages.5.content.0"]
