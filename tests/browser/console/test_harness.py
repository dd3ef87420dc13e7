"""A run whose steps are folded from a coding harness."""

from playwright.async_api import expect

from outlast import Agent, Worker
from tests.harnesses.conftest import home  # noqa: F401 - a fixture
from tests.harnesses.scripted import do, table


async def test_a_harness_streams_asks_and_shows_its_own_sub_agents(world, console, send, request):
    request.getfixturevalue("home")
    page = console.page
    child = [["begin_turn", "scout"], ["say", "Found it.", "scout"], ["end_turn", "scout"]]
    script = do(["stream", "Looking"], ["wait", "gate"], ["say", "Looked."], *child, ["run", "make"], ["say", "Built."])
    async with Worker(Agent(name=world.name, harness=table("codex")), grace=0):
        turn = await send(script)
        await console.open(turn.run)
        await expect(page.locator(".reply .markdown")).to_have_text(["Looking"])
        world.open_gate("gate")
        await expect(page.get_by_role("article").locator("pre")).to_have_text("make")
        await console.press("Approve")
        await expect(console.conversation).to_contain_text("Turn 1 completed")

    await expect(page.locator(".rows > .childs")).to_contain_text(["A sub-agent began", "Found it.", "finished"])
    await expect(page.locator(".reply").last).to_contain_text("Built.")
    await expect(page.locator(".call").last).to_contain_text("shellmakecompleted")
    await expect(page.locator(".rows .icon-busy:visible")).to_have_count(0)
    assert world.lines() == ["make"]
