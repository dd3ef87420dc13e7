"""What a run's page makes of replies, outputs, images, files and messages."""

import asyncio
import base64
from pathlib import Path

from playwright.async_api import expect

from outlast import File, Image, tool
from outlast.models import call
from tests.support.tools import look
from tests.support.world import script_call

# Two pixels wide and one high.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAABCAIAAAB7QOjdAAAAD0lEQVR4nGP4z8DAwPAfAAcAAf9+CLHQAAAAAElFTkSuQmCC"
)
REPLY = """## Plan
1. Read **all** of `a<b>.py`
2. See [the docs](https://example.com/docs) or [this](javascript:alert(1))

| Order | Cents |
|---|--:|
| A-7 | 4200 |

```html
<script>alert(1)</script>
```
<img src=x onerror=alert(1)> ![chart](https://example.com/pixel.png?secret=1) &#x202e;

[hidden]: https://example.com/aside
"""


async def test_a_reply_is_markdown_with_no_html_and_no_remote_image(console, serve, send):
    await serve([REPLY])
    await console.open((await send()).run)
    reply = console.page.locator(".reply")

    await expect(reply.get_by_role("heading")).to_have_text("Plan")
    await expect(reply.locator("ol > li")).to_have_text(
        ["Read all of a<b>.py", "See the docs or [this](javascript:alert(1))"]
    )
    await expect(reply.get_by_role("cell")).to_have_text(["A-7", "4200"])
    await expect(reply.get_by_role("cell").last).to_have_css("text-align", "right")
    await expect(reply.locator("pre")).to_have_text("<script>alert(1)</script>")
    await expect(reply).to_contain_text("<img src=x onerror=alert(1)> Image: chart \u2039U+202E\u203a")
    await expect(reply).to_contain_text("[hidden]: https://example.com/aside")
    links = await reply.get_by_role("link").evaluate_all("all => all.map((each) => each.href)")
    assert links == ["https://example.com/docs", "https://example.com/pixel.png?secret=1"]
    assert await reply.locator("img, script").count() == 0


async def test_a_shells_colours_are_colours_and_the_middle_of_a_long_output_can_be_read(console, serve, send):
    command = r"printf '\033[01;31m\033[KFAILED\033[m\033[K \033[32mok\033(B\033[m plain\n'; seq 1 40000"
    await serve([call("shell", command=command), "Done."], tools=["shell"], approvals={"shell": "allow"})
    await (turn := await send()).result()
    page = console.page
    await console.open(turn.run)
    await page.locator("summary").click()

    await expect(page.locator(".output")).to_contain_text("FAILED ok plain")
    await expect(page.locator(".output .ansi")).to_have_text(["FAILED", "ok"])
    hues = "all => all.map((each) => parseFloat(getComputedStyle(each).color.split(' ')[2]))"
    red, green = await page.locator(".output .ansi").evaluate_all(hues)
    assert (round(red, -1), round(green, -1)) == (30, 140)
    assert "\n20000\n" not in await page.locator(".output").text_content()
    await console.button("Show the whole output").click()
    await page.get_by_label("Find in the whole text").fill("20000")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog").locator("mark")).to_be_in_viewport()
    await expect(page.get_by_role("dialog").locator("pre")).to_contain_text("19999\n20000\n20001")
    async with page.expect_download() as download:
        await console.button("Download").click()
    saved = await asyncio.to_thread(Path(await (await download.value).path()).read_text)
    assert "".join(f"{number}\n" for number in range(1, 40_000)) in saved


async def test_images_are_shown_and_a_person_can_attach_files(console, serve, send):
    @tool(effect="read")
    def chart() -> Image:
        """Draw a chart."""
        return Image(media_type="image/png", data=PNG)

    given = []

    def script(ask):
        given[:] = [part for part in ask.messages[-1].parts if isinstance(part, Image | File)]
        return "Seen." if ask.replies else call("chart")

    await serve(script, tools=[chart])
    await (turn := await send()).result()
    page, notes = (
        console.page,
        {"name": "notes é.html", "mimeType": "text/html", "buffer": b"<script>alert(1)</script>"},
    )
    await console.open(turn.run)
    await page.locator("summary").click()
    await expect(page.locator(".call img")).to_have_js_property("naturalWidth", 2)

    picker = page.locator("input[type=file]")
    await picker.set_input_files({"name": "big.bin", "mimeType": "", "buffer": bytes(16 * 2**20 + 1)})
    await expect(page.get_by_role("alert")).to_contain_text("A message may hold 16 MiB")
    await picker.set_input_files([{"name": "shot.png", "mimeType": "image/png", "buffer": PNG}, notes])
    await console.button("Send").click()
    await expect(console.conversation).to_contain_text("Turn 2 completed")
    assert [(each.media_type, each.data) for each in given] == [("image/png", PNG), ("text/html", notes["buffer"])]
    await expect(page.locator(".said img")).to_have_js_property("naturalWidth", 2)
    async with page.expect_download() as download:
        await console.button("notes é.html").click()
    assert (await download.value).suggested_filename == "notes é.html"


async def test_messages_sent_during_a_long_step_show_to_everyone_until_they_are_read(world, console, serve, send):
    await serve([call("look", line="a", gate="gate"), "Done."], tools=[look])
    run, other = (await send()).run, await console.colleague("Ana")
    await world.until_line("a", "looks")
    for each in (console, other):
        await each.open(run)
    await console.page.get_by_role("textbox", name="Message").fill("Stop at ten.")
    await console.button("Send").click()
    await expect(other.page.locator(".queued")).to_have_text(["MiraNot read yetStop at ten."])
    for number in range(4):
        await run.send(f"More {number}.")
    await expect(console.page.locator(".queued")).to_have_count(5)

    world.open_gate("gate")
    await expect(other.conversation).to_contain_text("Turn 1 completed")
    await expect(other.page.locator(".queued")).to_have_count(0)
    await expect(other.conversation.get_by_text("Stop at ten.")).to_have_count(1)


async def test_calls_that_were_cut_off_on_a_dead_run_are_each_listed_once(world, console, send):
    calls = [script_call("look", line="a", gate="never"), script_call("append", line="b", gate="never")]
    worker = world.worker(world.agent_file([calls], tools=["look", "append"]))
    run, page = (await send()).run, console.page
    await world.until_line("a", "looks")
    await world.until_line("b")
    world.kill(worker)
    await console.open(run)
    await expect(page.locator(".run-title")).to_contain_text("Dead")
    await console.button("Cancel run").click()
    await console.button("Cancel the run").click()

    await expect(console.conversation).to_contain_text("Turn 1 cancelled by Mira")
    assert sorted(await page.locator(".call .tool").all_inner_texts()) == ["append", "look"]
    assert (await console.conversation.inner_text()).count("line: ") == 2
    assert len(world.events(run, "step.ended")) == 4, "the log closes the read with a step of its own"
