"""The console in Chromium on one long run: following it as it is made, and opening it afterwards."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

from playwright.async_api import Page, async_playwright

from benchmarks.bench import report, scratch_world
from outlast import Agent, local, tool
from outlast.models import ScriptedModel, call
from outlast.web import create_app
from tests.browser.chromium import find_chromium
from tests.browser.conftest import BROWSER_ARGS, NO_ANIMATION
from tests.web.serving import TOKEN, listening

CALLS_A_ROUND = 4
WATCH = """
window.most = { elements: 0, taskMs: 0 };
new PerformanceObserver((list) => {
  for (const task of list.getEntries()) most.taskMs = Math.max(most.taskMs, task.duration);
}).observe({ type: "longtask" });
setInterval(() => (most.elements = Math.max(most.elements, document.querySelectorAll("*").length)), 500);
"""


@tool(effect="read")
async def page_of(number: int) -> str:
    """Return 500 bytes."""
    return f"Line of page {number:06}\n" * 25


async def shown(page: Page, selector: str, more_than: int = 0) -> None:
    """Checked at each frame. Playwright's own waits back off, which would be timed too."""
    script = """([selector, least]) => new Promise(function look(found) {
        document.querySelectorAll(selector).length > least ? found() : requestAnimationFrame(() => look(found));
    })"""
    await page.evaluate(script, [selector, more_than])


async def median_ms(act: Callable[[], Awaitable[None]]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        await act()
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


async def measure(steps: int) -> None:
    def script(request):
        first = request.replies * CALLS_A_ROUND
        is_done = request.replies * (CALLS_A_ROUND + 1) >= (steps if request.run_id == "long" else 100)
        return (
            "Done."
            if is_done
            else ["Reading on.", *(call("page_of", number=first + at) for at in range(CALLS_A_ROUND))]
        )

    model = ScriptedModel(script)
    model.window = 10**8  # Nothing is compacted, so the state is as large as it can be.
    agent = Agent(name="bench", model=model, tools=[page_of], limits={"max_steps": steps + 100})
    async with local(agent) as client, listening(create_app(client, token=TOKEN)) as url, async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=find_chromium(), args=BROWSER_ARGS)
        page = await browser.new_page()
        await page.add_init_script(NO_ANIMATION + WATCH)
        await page.goto(f"{url}/#token={TOKEN}")
        await (await client.send(agent, "Read a little.", run="short")).result()
        turn = await client.send(agent, "Read it all.", run="long")
        await page.goto(f"{url}/#/runs/long")
        await turn.result()
        await page.locator(".rule", has_text="Turn 1 completed").wait_for()
        most = await page.evaluate("most")

        async def opening_ms(run: str, selector: str) -> float:
            async def load() -> None:
                await page.goto("about:blank")
                await page.goto(f"{url}/#/runs/{run}")
                await shown(page, selector)

            return await median_ms(load)

        async def show_earlier() -> None:
            rows = await page.locator(".rows > li").count()
            await page.locator(".column > .more").dispatch_event("click")
            await shown(page, ".rows > li", rows)

        async def open_dialog() -> None:
            await page.locator(".point").last.dispatch_event("click")
            await shown(page, "dialog .notice.good")
            await page.keyboard.press("Escape")

        short, short_all = [await opening_ms("short", each) for each in (".call", ".regions li")]
        long, long_all = [await opening_ms("long", each) for each in (".call", ".regions li")]
        earlier, dialog = await median_ms(show_earlier), await median_ms(open_dialog)
        await browser.close()
    report(
        (f"Conversation shown, at {steps:,} steps and at 100", f"{long:.0f} ms and {short:.0f} ms", long <= 2 * short),
        ("Details shown too", f"{long_all:.0f} ms and {short_all:.0f} ms"),
        ("200 earlier events shown", f"{earlier:.0f} ms"),
        ("The writes since a recent checkpoint listed", f"{dialog:.0f} ms"),
        ("Most elements in the page while following it all", f"{most['elements']:,}", most["elements"] <= 10_000),
        ("Longest task of the page meanwhile (under 50 ms reads 0)", f"{most['taskMs']:.0f} ms"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    with scratch_world():
        asyncio.run(measure(max(parser.parse_args().steps, 1000)))
