import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.content import File, Image, Text
from outlast.errors import UsageError
from outlast.models.history import from_chat
from tests.models.talk import ask, text


def calling(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "ls", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def answer(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


MESSY = [
    {"role": "system", "content": "Dropped."},
    {"role": " User", "content": [{"type": "text", "text": "Hi"}]},
    calling("a", "b", "c"),
    answer("b", {"rows": 2}),
    {"role": "user", "content": "Hurry."},
    answer("a", "A"),
    answer("a", "Again"),
    {"role": "assistant", "content": "Old.", "function_call": {"name": "ls", "arguments": {"path": "."}}},
    {"role": "function", "name": "ls", "content": None},
    {"role": "assistant", "content": ""},
    calling("", ""),
    answer("", "1"),
    answer("", "2"),
]


async def test_a_messy_history_is_paired_and_accepted_by_every_protocol(model):
    messages = from_chat(MESSY)
    results = {m.parts[0].call: m.text[:20] for m in messages if m.role == "tool"}
    missing = "The imported history"
    assert results == {"h2-1": "A", "h2-2": '{"rows": 2}', "h2-3": missing, "h7-1": "", "h10-1": "1", "h10-2": "2"}
    assert [m.parts[0].call for m in messages if m.role == "tool" and m.parts[0].is_error] == ["h2-3"]
    assert [m.text.splitlines()[-1] for m in messages if m.role == "user"] == ["Hi", "Hurry.", "Again"]
    assert text(await ask(model, *messages)) == "Fine."


def test_attachments_are_decoded_and_addresses_become_notes():
    content = [
        {"type": "image_url", "image_url": {"url": "data:image/PNG;base64,aG\nk"}},
        {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain,a%20b"}},
        {"type": "image_url", "image_url": "https://example.com/a.png"},
    ]
    assert from_chat([{"role": "user", "content": content}])[0].parts == (
        Image(media_type="image/png", data=b"hi"),
        File(name="a.txt", media_type="text/plain", data=b"a b"),
        Text(text="[Image at https://example.com/a.png]"),
    )


@pytest.mark.parametrize(
    "message",
    [
        "Hi",
        {"content": "Hi"},
        {"role": "user", "content": 3},
        {"role": "user", "content": [{"type": "video"}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,!"}]},
        {"role": "assistant", "tool_calls": [{"id": "a"}]},
    ],
)
def test_what_cannot_be_read_is_named_by_its_index(message):
    with pytest.raises(UsageError, match="index 1 cannot be read"):
        from_chat([MESSY[0], message])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MESSY), max_size=12))
def test_in_any_order_each_call_is_followed_by_its_result(history):
    due, ids = [], []
    for message in from_chat(history):
        if message.role == "tool":
            assert message.parts[0].call == due.pop(0)
        else:
            assert not due
            due = [call.id for call in message.calls]
            ids += due
    assert not due
    assert len(ids) == len(set(ids))
