import pytest


@pytest.fixture
async def own(client):
    """Temporal's own client, as a user's program would have it."""
    return (await client._backend.connection()).temporal
