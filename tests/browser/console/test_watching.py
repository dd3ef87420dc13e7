"""A run's page: following it, steering it and taking it back."""

import asyncio
import re

from playwright.async_api import expect

from outlast import ToolContext, tool
from outlast.core.content import Reply, Text
from outlast.models import call
from outlast.models.base import Delta
from tests.support.world import until_state
from tests.web.serving import TOKEN

HOSTILE = "<script>alert(1)</script><img src=planted onerror=alert(1)> [a](planted) <a href=planted>b</a>"


class Typist:
    """Writes what it is handed, piece by piece, until it is handed None."""

    name = "typist"

    def __init__(self):
        self.pieces = asyncio.Queue()

    async def stream(self, request):
        text = ""
        while (piece := await self.pieces.get()) is not None:
            text += piece
            yield Delta(piece)
        yield Reply(parts=(Text(text=text),))


async def test_text_streams_through_a_restart_of_the_server_and_leaves_typing_alone(console, serve, send):
    await serve(typist := Typist())
    turn, page = await send(), console.page
    reply, box = page.locator(".reply .markdown"), page.get_by_role("textbox", name="Message")
    await console.open(turn.run)
    await expect(console.conversation).to_contain_text("Thinking…")
    await box.press_sequentially("half a th")

    typist.pieces.put_nowait("One 😀, ")
    await expect(reply).to_have_text("One 😀,")
    console.may_fail = True
    await console.server.stop()
    await expect(page.get_by_text("Reconnecting…")).to_be_visible()
    typist.pieces.put_nowait("two, ")
    await console.server.start()
    await expect(reply).to_have_text("One 😀, two,")
    await expect(page.get_by_text("Reconnecting…")).to_be_hidden()
    for piece in ("three.", None):
        typist.pieces.put_nowait(piece)
    await expect(console.conversation).to_contain_text("Turn 1 completed")
    await expect(reply).to_have_text("One 😀, two, three.")

    await page.keyboard.type("ought\n")
    await expect(page.locator(".said").last).to_contain_text("half a thought")
    await expect(box).to_have_value("")
    await expect(page.get_by_text("Not read yet")).to_be_hidden()
    typist.pieces.put_nowait("Again")
    await expect(reply.last).to_have_text("Again")
    await console.button("Interrupt").click()
    await console.button("Interrupt the turn").click()
    await expect(console.conversation).to_contain_text("Turn 2 interrupted by Mira")
    await expect(reply.last).to_have_text("Again")


async def test_markup_from_models_tools_and_people_stays_text(console, serve, send):
    shown = asyncio.Event()

    @tool(effect="read", approval="ask")
    async def fetch(ctx: ToolContext, address: str) -> str:
        """Fetch a page."""
        ctx.output(f"so far {HOSTILE}")
        await shown.wait()
        return f"output {HOSTILE}{' filler' * 4000} the end"

    await serve([call("fetch", address=HOSTILE), f"reply {HOSTILE}"], tools=[fetch])
    turn, page = await send(f"message {HOSTILE}", labels={"note": HOSTILE}), console.page

    async def shows_as_text(*texts):
        for text in texts:
            await expect(page.get_by_role("main")).to_contain_text(text, use_inner_text=True)
        assert await page.locator("main :is(script, img, [href*=planted]:not(.label))").count() == 0

    await console.open(turn.run)
    await expect(page.get_by_role("article")).to_contain_text(HOSTILE)
    await console.press("Approve")
    await shows_as_text(f"so far {HOSTILE}")
    shown.set()
    await shows_as_text(f"message {HOSTILE}", f"reply {HOSTILE}")
    await page.locator("summary").click()
    await shows_as_text(f"output {HOSTILE}", "filler the end")
    await page.get_by_role("navigation").get_by_role("link", name="Runs").click()
    await expect(page.get_by_role("table")).to_contain_text("reply <script>")
    await shows_as_text()


async def test_a_run_is_started_paused_resumed_and_cancelled(world, console, client, serve, temporal):
    await serve(Typist())
    page, run = console.page, client.run(f"{world.name}-1")
    await console.open()
    await page.get_by_role("link", name="Runs").click()
    await expect(page.get_by_text("No runs here")).to_be_visible()
    await console.button("Start a run").click()
    await expect(page.get_by_role("dialog").get_by_label("Agent")).to_have_value(world.name)
    await page.get_by_label("Message").fill("Begin.")
    await page.get_by_label("Run id").fill(f" {run.id} ")
    await console.button("Start").click()

    await expect(console.conversation).to_contain_text("Thinking…")
    link = f"{temporal.ui}/namespaces/default/workflows/{run.id}"
    await expect(page.get_by_role("link", name="Open in Temporal")).to_have_attribute("href", link)
    await expect(page.get_by_role("complementary")).to_contain_text(
        re.compile(r"conversation[\d.K]+ of [\d.K]+ tokens")
    )
    await console.press("Pause")
    await expect(page.get_by_text("The run will pause when")).to_be_visible()
    await console.press("Resume")
    await expect(console.conversation).to_contain_text("Resumed by Mira")
    await console.press("Pause")
    await expect(console.button("Resume")).to_be_visible()
    await console.button("Cancel run").click()
    await page.keyboard.press("Escape")
    await console.button("Cancel run").click()
    await page.keyboard.type("Wrong customer\n")
    await until_state(run, "cancelled")
    await expect(console.button("Cancel run")).to_be_hidden()
    await expect(console.conversation).to_contain_text("The pause was ended by Mira: “Wrong customer”")
    assert [each.decision for each in world.events(run, "input.resolved")] == ["resumed", "withdrawn"]
    assert console.posts() == ["runs", "pause", "resume", "pause", "cancel"]


async def test_a_long_run_opens_at_its_end_and_keeps_the_page_small(console, serve, send):
    def script(ask):  # A call of a tool that does not exist is a step that needs no worker's time.
        return [call("nothing", number=ask.replies * 100 + at) for at in range(100)] if ask.replies % 6 < 5 else "Done."

    await serve(script)
    await (turn := await send("The first message")).result()
    page, calls = console.page, console.page.locator(".call")
    await console.open(turn.run)
    await expect(console.conversation.get_by_text("Turn 1 completed")).to_be_in_viewport()
    assert await calls.count() <= 100

    await (await send("More", run=turn.run.id)).result()
    await expect(console.conversation.get_by_text("Turn 2 completed")).to_be_in_viewport()
    count = await calls.count()
    assert count <= 300
    await console.button("Show earlier").scroll_into_view_if_needed()
    reading = page.get_by_text(await calls.nth(2).locator(".gist").inner_text(), exact=True)
    top = (await reading.bounding_box())["y"]
    await console.button("Show earlier").click()
    await expect(calls.nth(count + 90)).to_be_attached()
    assert abs((await reading.bounding_box())["y"] - top) < 2
    numbers = [int(text.split()[1]) for text in await calls.locator(".gist").all_inner_texts() if text]
    assert numbers == list(range(numbers[0], 1100))
    versions = page.locator(".timeline .version")
    moments = [f"Checkpoint {each.version}" for each in reversed(await turn.run.moments())]
    await expect(versions).to_have_text(moments[:10])
    await console.button("Show older").click()
    await expect(versions).to_have_text(moments)
    await console.button("Latest").click()
    await expect(console.conversation.get_by_text("Turn 2 completed")).to_be_in_viewport()


async def test_a_wrong_token_a_missing_run_and_a_replaced_token_are_each_explained(console):
    page, console.may_fail = console.page, True
    token = page.get_by_label("Access token")
    await page.goto(f"{console.url}#/runs/no-such-run")
    for wrong in ("not-the-token-0123456789", "töken 😀"):
        await token.fill(wrong)
        await token.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("That token is not accepted")
    await token.fill(TOKEN)
    await page.get_by_label("Your name").fill("Mira")
    await token.press("Enter")
    await expect(page.get_by_role("heading", name="There is no such run")).to_be_visible()

    await console.open()
    assert page.url == console.url
    await page.reload()
    await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    await console.server.stop()
    await console.server.start(token="another-token-0123456789")
    await expect(page.get_by_role("alert")).to_have_text("That token is not accepted. Sign in again.")
    assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
