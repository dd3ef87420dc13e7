import pytest

from outlast.web import create_app
from tests.web.serving import READ_TOKEN, TOKEN, caller, listening


@pytest.fixture
async def api(world, client):
    """An HTTP client with the full token, and a server for it. Callers may choose workspaces in the world's folder."""
    app = create_app(client, token=TOKEN, read_token=READ_TOKEN, workspace_root=world.folder)
    async with listening(app) as url, caller(url) as http:
        http.app = app
        yield http


@pytest.fixture
def start(api, world):
    async def start(message="Go.", **fields):
        body = {"agent": world.name, "message": message, "workspace": "workspace", **fields}
        answer = await api.post("/v1/runs", json=body)
        assert answer.status_code == 202, answer.text
        return f"/v1/runs/{answer.json()['run']}"

    return start
