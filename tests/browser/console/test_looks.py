"""Every page, on a desk and on a phone, light and dark. With SCREENSHOTS=FOLDER, the pictures are saved."""

import os
import re
from itertools import product

from playwright.async_api import expect

from tests.browser.console.scene import RUNS, scene

SIZES = {"desktop": {"width": 1280, "height": 890}, "phone": {"width": 360, "height": 740}}
CONTROL_WITHOUT_A_NAME = re.compile(
    r"^\s*- (button|link|textbox|searchbox|checkbox|radio|combobox)( \[|:|$)", re.MULTILINE
)
TOO_WIDE = """() => [...document.querySelectorAll("*")]
    .filter((each) => each === document.documentElement || getComputedStyle(each).overflowX === "auto")
    .filter((each) => each.scrollWidth > each.clientWidth)
    .map((each) => each.tagName + "." + each.className)"""
# The contrast ratio of WCAG 2, of each piece of text against the nearest background behind it.
TOO_FAINT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const channels = (colour) => {
        canvas.clearRect(0, 0, 1, 1);
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        return canvas.getImageData(0, 0, 1, 1).data;
    };
    const linear = (value) => (value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
    const behind = (each) => {
        const colour = channels(getComputedStyle(each).backgroundColor);
        return colour[3] === 0 ? behind(each.parentElement) : colour;
    };
    return [...document.body.querySelectorAll("*")]
        .filter((each) => each.checkVisibility() && [...each.childNodes].some((node) => node.data?.trim()))
        .filter((each) => {
            const pair = [light(channels(getComputedStyle(each).color)), light(behind(each))];
            return Math.max(...pair) / Math.min(...pair) < 4.5;
        })
        .map((each) => each.textContent);
}"""


async def test_every_page_fits_its_screen_can_be_read_and_names_its_controls(world, console, client):
    page = console.page

    async def check(name, sizes=SIZES):
        for size, scheme in product(sizes, ("light", "dark")):
            await page.set_viewport_size(SIZES[size])
            await page.emulate_media(color_scheme=scheme)
            assert (await page.evaluate(TOO_WIDE), await page.evaluate(TOO_FAINT)) == ([], []), (name, size, scheme)
            if folder := os.environ.get("SCREENSHOTS"):
                await page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
                await expect(page.locator("[aria-disabled]")).to_have_count(0)  # The buttons have just moved.
                await page.screenshot(path=f"{folder}/{name}-{size}-{scheme}.png")
        assert not CONTROL_WITHOUT_A_NAME.search(await page.locator("body").aria_snapshot())

    async with scene(client, world.workspace):
        await page.goto(console.url)
        await expect(page.get_by_label("Access token")).to_be_visible()
        await check("sign-in")
        await console.open()
        await expect(page.get_by_role("article")).to_have_count(6)
        await check("inbox")

        await client.send("unserved", "Count the stock.", run="stocktake")
        await page.get_by_role("link", name="Runs").click()
        await expect(page.get_by_role("row", name="pricing-survey")).to_contain_text("14 of 40 pages")
        await expect(page.locator("tbody tr")).to_have_count(len(RUNS) + 1)
        await check("runs")
        await client.run("stocktake").cancel()
        await page.get_by_role("button", name="Waiting").click()
        await page.get_by_role("searchbox").fill(" FIXER ")
        await expect(page.locator("tbody a")).to_have_text(["fix-cart-total"])

        await page.keyboard.press("Enter")
        await expect(page.get_by_role("article")).to_be_visible()
        await expect(page.get_by_text("Context", exact=True)).to_be_attached()
        await check("run")
        await page.locator("summary").first.click()
        await expect(page.locator(".ansi").first).to_be_visible()
        await check("call")
        await console.press("Approve")
        await expect(console.conversation).to_contain_text("Turn 1")
        await console.button("Details").click()
        await check("details", ["phone"])
        await page.get_by_role("button", name="Checkpoint").last.click()
        await page.get_by_label("this run's changes").check()
        await expect(page.get_by_role("dialog")).to_contain_text("1 file will change")
        await check("restore")
        await console.button("Restore").click()
        await console.button("Close").click()
        await console.button("Conversation").click()
        await expect(page.get_by_text("Forgotten").last).to_be_visible()
        await check("restored")

        await page.get_by_role("link", name="Inbox").click()
        await console.press(console.card("Allow shell?").get_by_role("button", name="Deny"))
        await client.run("ticket-4821").resolve(
            (await client.run("ticket-4821").status()).pending[0].id, "done", by="Ana"
        )
        await expect(page.locator(".fate")).to_have_count(2)
        await check("answered")
