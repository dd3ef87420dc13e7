"""Finding requests and runs among more than a page of them."""

import asyncio
import re

from playwright.async_api import expect

from outlast import tool
from outlast.models import call
from tests.support.stored_runs import apply, ask, new_run
from tests.support.tools import append
from tests.support.world import until, until_state


async def test_the_inbox_counts_150_requests_keeps_the_oldest_first_and_finds_any(console, client, serve, send):
    store, start_ms, page = client._backend.store, client._backend.now_ms() - 10**6, console.page
    for number in range(150):
        options = {"labels": {"team": f"t{number % 3}"}, "clock_ms": lambda number=number: start_ms + number}
        await ask(new_run(store, f"ticket-{149 - number}", "support", **options), f"Look into order {number:03}.")
    await serve([call("append", line="pay invoice 77"), "Done."], tools=[append], approvals={"append": "ask"})
    await console.open()
    runs, tally = page.locator("article .origin span a"), page.get_by_role("main").get_by_role("status")
    await expect(runs).to_have_text([f"ticket-{149 - number}" for number in range(50)])

    newest = (await send()).run
    await expect(tally).to_have_text("151 requests, the oldest first. 50 are shown.")
    await expect(page).to_have_title("(151) Inbox · Outlast")
    assert await page.locator(".closed").count() == 0
    await page.get_by_label("Kind").select_option(label="Approvals (1)")
    await expect(runs).to_have_text([newest.id])
    await console.press("Deny")
    await expect(page.locator(".fate")).to_contain_text("Denied by Mira")
    await send()
    await page.get_by_label("Kind").select_option(label="Any kind")
    await page.get_by_role("searchbox").fill("Invoice 77")
    await expect(runs).to_have_count(2)
    await expect(page.locator(".fate")).to_contain_text("Denied by Mira")
    await console.button("Clear answered").click()
    await expect(tally).to_have_text("1 of 151 requests, the oldest first.")
    await page.get_by_role("searchbox").fill("order 140")
    await expect(runs).to_have_text(["ticket-140", "ticket-9"])
    await page.get_by_role("article").last.get_by_role("link", name="team=t2").click()
    await page.get_by_label("Agent").select_option(label="support (150)")
    await page.reload()
    await expect(tally).to_have_text("50 of 151 requests, the oldest first.")
    await console.button("Remove the filter team=t2").click()
    await console.button("Show more").click()
    await expect(runs).to_have_text([f"ticket-{149 - number}" for number in range(100)])


async def test_a_stuck_run_comes_before_52_that_work_and_a_search_covers_every_run(world, console, client, serve, send):
    @tool(effect="read", stall_after=0.5)
    async def hang() -> str:
        """Never get anywhere."""
        return await asyncio.Future()

    @tool(effect="read", stall_after="1h")
    async def work() -> str:
        """Take a long time."""
        return await asyncio.Future()

    await serve(lambda request: call(request.messages[0].text), tools=[hang, work])
    month_ago_ms, page = client._backend.now_ms() - 30 * 86_400_000, console.page
    old = new_run(
        client._backend.store, "invoice-0042", "billing", labels={"customer": "Zoë"}, clock_ms=lambda: month_ago_ms
    )
    await apply(old, "send", "cancel")
    stuck = (await send("hang")).run
    await until(lambda: client.runs(health="stuck"))
    working = [turn.run for turn in await asyncio.gather(*(send("work") for _ in range(52)))]
    for run in working:
        await until_state(run, "running")
    await console.open()
    await page.get_by_role("link", name="Runs").click()

    rows, search = page.locator("tbody .name a:not(.label)"), page.get_by_role("searchbox")
    await expect(page.get_by_text("The first 50 of 54 runs.")).to_be_visible()
    await expect(console.button("In trouble 1")).to_be_visible()
    await expect(console.button("Active 53")).to_be_visible()
    await expect(page.locator("tbody tr").first).to_contain_text(f"In a terminal: outlast interrupt {stuck.id}")
    for words, run in (
        ("stuck", stuck.id),
        ("ZOË", "invoice-0042"),
        (stuck.id[-6:], stuck.id),
        ("bill", "invoice-0042"),
    ):
        await search.fill(words)
        await expect(rows).to_have_text([run])
    await rows.click()
    await expect(page.get_by_role("heading", name="invoice-0042")).to_be_visible()
    await page.go_back()
    await expect(search).to_have_value("bill")
    await page.get_by_label("Last changed").select_option("In the last week")
    await expect(page.get_by_text("No runs here")).to_be_visible()
    await search.fill("")
    await page.get_by_label("Health", exact=True).select_option(label="Stuck (1)")
    await expect(page).to_have_url(re.compile(r"#/runs\?since=7d&health=stuck$"))
    await page.reload()
    await expect(rows).to_have_text([stuck.id])
