"""Which address is sent a provider's key, and the rest of what its variables hold."""

import pytest

from outlast.models.providers import is_providers_address
from outlast.models.registry import make_model
from tests.models.talk import ask, failure


@pytest.fixture(autouse=True)
def variables(no_ambient_settings, monkeypatch):
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_API_KEY", "made-up-key")
        monkeypatch.setenv(f"{maker}_CUSTOM_HEADERS", "X-Gate: made-up-header")
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "made-up-other")


def made_up(request):
    return {value.removeprefix("Bearer ") for value in request.headers.values() if "made-up" in value}


async def test_another_address_is_sent_nothing_and_its_refusal_names_the_fix(mock, model):
    mock.key = "right"
    assert "Set the model's `api_key_env`" in str(await failure(model))
    assert made_up(mock.requests[0]) == set()


async def test_api_key_env_sends_that_key_alone(mock, protocol):
    model = make_model(mock.spec(protocol).model_copy(update={"api_key_env": "OPENAI_API_KEY"}))
    await ask(model)
    await model.aclose()
    assert made_up(mock.requests[0]) == {"made-up-key"}


async def test_the_address_in_the_worker_s_variable_is_the_provider_s(mock, model, protocol, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL" if protocol == "anthropic" else "OPENAI_BASE_URL", mock.base_url(protocol))
    await ask(model)
    assert made_up(mock.requests[0]) >= {"made-up-key", "made-up-header"}


async def test_ollama_is_sent_nothing_of_openai_s(mock, connect, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", mock.url)
    monkeypatch.setenv("OLLAMA_API_KEY", "made-up-ollama")
    await ask(connect("ollama"))
    assert made_up(mock.requests[0]) == {"made-up-ollama"}


@pytest.mark.parametrize(
    ("provider", "address", "expected"),
    [
        ("openai", "https://API.openai.com:443/v1/", True),
        ("openai", "https://eu.api.openai.com/v1", True),
        ("openai", "https://gate.example/acme/v1/chat/completions", True),
        ("openai", "https://gate.example/acme-other/v1", False),
        ("openai", "https://gate.example/acme/../other/v1", False),
        ("openai", "http://api.openai.com/v1", False),
        ("openai", "https://api.openai.com.other.example/v1", False),
        ("anthropic", "https://api.openai.com/v1", False),
        ("ollama", "https://ollama.com", True),
        ("ollama", "http://localhost:11434/v1", True),
        ("ollama", "http://localhost:8080", False),
    ],
)
def test_an_address_is_the_provider_s_by_its_scheme_host_port_and_path(provider, address, expected, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gate.example/acme/v1")
    assert is_providers_address(provider, address) is expected


async def test_openais_own_address_is_sent_the_organization_and_the_project(mock, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", mock.base_url("openai"))
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-2")
    await ask(connect("openai"))
    headers = mock.requests[0].headers
    assert (headers["openai-organization"], headers["openai-project"]) == ("org-1", "proj-2")
