"""The console in Chromium on one long run, and on a large fleet. Each is timed by turns against a small one."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from playwright.async_api import Browser, Page, async_playwright

from benchmarks.bench import report, scratch_world
from outlast import Agent, Client, Worker, local, tool
from outlast.models import ScriptedModel, call
from outlast.web import create_app
from tests.browser.chromium import find_chromium
from tests.browser.conftest import BROWSER_ARGS, NO_ANIMATION
from tests.support.stored_runs import apply, new_run
from tests.support.world import World
from tests.web.serving import TOKEN, listening

Row = tuple[str, str] | tuple[str, str, bool]
TRIALS = 7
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


@tool(effect="write", approval="ask")
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}."


async def shown(page: Page, selector: str, more_than: int = 0) -> None:
    """Checked at each frame. Playwright's own waits back off, which would be timed too."""
    script = """([selector, least]) => new Promise(function look(found) {
        document.querySelectorAll(selector).length > least ? found() : requestAnimationFrame(() => look(found));
    })"""
    await page.evaluate(script, [selector, more_than])


async def medians_ms(
    *acts: Callable[[], Awaitable[None]], before: Sequence[Callable[[], Awaitable[None]]] = ()
) -> list[float]:
    """Time the acts by turns. Each of `before` prepares for the act in its place, and is not timed."""
    times: list[list[float]] = [[] for _ in acts]
    for _ in range(TRIALS):
        for at, act in enumerate(acts):
            if before:
                await before[at]()
            began = time.perf_counter()
            await act()
            times[at].append((time.perf_counter() - began) * 1000)
    return [statistics.median(each) for each in times]


def ratio(name: str, large_ms: float, small_ms: float) -> tuple[str, str, bool]:
    return name, f"{large_ms:.0f} ms and {small_ms:.0f} ms: {large_ms / small_ms:.2f} times", large_ms <= 2 * small_ms


async def signed_in(browser: Browser, url: str) -> Page:
    page = await browser.new_page()
    page.set_default_timeout(600_000)
    await page.add_init_script(NO_ANIMATION + WATCH)
    await page.goto(f"{url}/#token={TOKEN}")
    await page.get_by_label("Your name").fill("The benchmark")
    await page.keyboard.press("Enter")
    await page.get_by_role("heading", name="Inbox").wait_for()
    await page.goto("about:blank")
    return page


async def load(page: Page, address: str, selector: str) -> None:
    await page.goto(address)
    await shown(page, selector)


async def fill_store(client: Client, agent: Agent, name: str, runs: int) -> None:
    """A tenth of the runs wait for an approval, in Temporal. The rest have ended, and are only in the store."""
    for number in range(runs - runs // 10):
        labels = {"customer": f"c-{number}", "team": "needle" if number < 5 else "hay"}
        await apply(new_run(client._backend.store, f"{name}-ended-{number}", labels=labels), "send", "cancel")
    for first in range(0, runs // 10, 10):
        sends = (client.send(agent, f"Refund order {first + at}.", run=f"{name}-{first + at}") for at in range(10))
        await asyncio.gather(*(turn.run.wait() for turn in await asyncio.gather(*sends)))


async def measure_fleet(browser: Browser, world: World, runs: int) -> list[Row]:
    async with AsyncExitStack() as stack:
        urls, pages = [], []
        for name, size in (("large", runs), ("small", 100)):
            store = f"sqlite:///{world.folder / name}.db"
            agent = Agent(name=name, model=ScriptedModel([call("refund", order="A-1")]), tools=[refund])
            await stack.enter_async_context(Worker(agent, store=store, grace=0))
            client = await stack.enter_async_context(await Client.connect(store=store))
            await fill_store(client, agent, name, size)
            urls.append(await stack.enter_async_context(listening(create_app(client, token=TOKEN))))
            if name == "large":
                began = time.perf_counter()
                await client.runs_with_counts(search="needle")
                first_ms = (time.perf_counter() - began) * 1000
            pages.append(await signed_in(browser, urls[-1]))

        async def opening_ms(path: str, selector: str) -> list[float]:
            async def leave() -> None:
                await asyncio.gather(*(page.goto("about:blank") for page in pages))

            loads = [partial(load, page, url + path, selector) for page, url in zip(pages, urls, strict=True)]
            return await medians_ms(*loads, before=[leave, leave])

        sizes = f"{runs:,} runs and 100"
        rows: list[Row] = [
            ratio(f"The inbox, with {sizes}", *await opening_ms("/#/", "article")),
            ratio("A search of the inbox, with one match", *await opening_ms("/#/?search=order+7.", "article")),
            ratio("A search of all runs, with five", *await opening_ms("/#/runs?search=needle", "tbody tr")),
            ratio("The list of runs", *await opening_ms("/#/runs", "tbody tr")),
            ("A server's first search, which reads every run", f"{first_ms:.0f} ms"),
        ]
        for page in pages:
            await page.close()
        return rows


async def measure_long_run(browser: Browser, steps: int) -> list[Row]:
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
    async with local(agent) as client, listening(create_app(client, token=TOKEN)) as url:
        page = await signed_in(browser, url)
        await (await client.send(agent, "Read a little.", run="short")).result()
        turn = await client.send(agent, "Read it all.", run="long")
        await page.goto(f"{url}/#/runs/long")
        await turn.result()
        await page.locator(".rule", has_text="Turn 1 completed").wait_for()
        most = await page.evaluate("most")
        leave = partial(page.goto, "about:blank")

        async def visit(run: str) -> None:
            await leave()
            await load(page, f"{url}/#/runs/{run}", ".point")
            await shown(page, ".regions li")

        async def opening_ms(selector: str) -> list[float]:
            loads = [partial(load, page, f"{url}/#/runs/{run}", selector) for run in ("long", "short")]
            return await medians_ms(*loads, before=[leave, leave])

        async def show_earlier() -> None:
            rows = await page.locator(".rows > li").count()
            await page.locator(".column > .more").dispatch_event("click")
            await shown(page, ".rows > li", rows)

        async def open_dialog() -> None:
            await page.locator(".point").last.dispatch_event("click")
            await shown(page, "dialog .notice.good")

        async def preview_from_start() -> None:
            await turn.run.preview(1)

        visits = [partial(visit, run) for run in ("long", "short")]
        rows: list[Row] = [
            ratio(f"The conversation, at {steps:,} steps and 100", *await opening_ms(".call")),
            ratio("The context's figures too", *await opening_ms(".regions li")),
            ratio("The restore dialog, ten moments back", *await medians_ms(open_dialog, open_dialog, before=visits)),
            ("Its preview, back to the first checkpoint", f"{(await medians_ms(preview_from_start))[0]:.0f} ms"),
            ("200 earlier events", f"{(await medians_ms(show_earlier, before=visits))[0]:.0f} ms"),
            ("Most elements in the page while following it", f"{most['elements']:,}", most["elements"] <= 10_000),
            ("Longest task of the page meanwhile (under 50 ms reads 0)", f"{most['taskMs']:.0f} ms"),
        ]
        await page.close()
        return rows


async def measure(world: World, steps: int, runs: int) -> None:
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=find_chromium(), args=BROWSER_ARGS)
        rows = await measure_long_run(browser, steps) + await measure_fleet(browser, world, runs)
        await browser.close()
    report(*rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=10_000)
    args = parser.parse_args()
    with scratch_world() as scratch:
        asyncio.run(measure(scratch, max(args.steps, 1000), max(args.runs, 100)))
