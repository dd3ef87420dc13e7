import pytest

from outlast.models.providers import PROVIDERS
from outlast.models.registry import make_model
from tests.support.mock_model import PROTOCOLS, MockModel


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for provider in PROVIDERS.values():
        for name in (provider.url_env, *provider.key_envs):
            monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def mock():
    """A test sets its script. No test may send a request that the real API would refuse."""
    with MockModel(lambda request: "Fine.") as mock:
        yield mock
    assert not mock.rejected


@pytest.fixture
async def connect(mock):
    models = []

    def connect(protocol, name="mock", api_key=None, **params):
        models.append(make_model(mock.spec(protocol, name, **params), api_key))
        return models[-1]

    yield connect
    for model in models:
        await model.aclose()


@pytest.fixture
def model(connect, protocol):
    return connect(protocol)
