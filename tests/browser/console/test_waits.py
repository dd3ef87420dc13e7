"""Waits on a run's page: results, sleeps, scheduled messages, edits, and messages that come meanwhile."""

from playwright.async_api import expect

from outlast.models import call
from tests.support.tools import append
from tests.support.world import until_state
from tests.waits.tools import pay, told


async def test_each_wait_shows_until_when_and_can_be_ended(world, console, serve, send):
    first = [call("pay"), call("append", line="asked"), call("sleep", duration="3d")]
    options = {"approvals": {"append": "ask"}, "deadlines": {"approval": "4h"}}
    await serve([first, call("append", line="never"), "Done."], tools=[pay, "sleep", append], **options)
    run, page = (await send()).run, console.page
    await until_state(run, "waiting_approval")
    await run.send("<b>Remind</b> the customer.", delay="2d")
    await console.open(run)

    for words in ("Waiting for the result of pay until", "Sleeping until", "This waits until", "“<b>Remind</b> the"):
        await expect(console.conversation).to_contain_text(words)
    await run.send("Only half, please.", by="the customer")
    request = page.get_by_role("article").filter(has_text="Only half, please.")
    await expect(request).to_contain_text("the customer has since written")

    await console.press("Withdraw")
    await console.press(request.get_by_role("button", name="Edit…"))
    await page.get_by_label("Arguments, as JSON").fill('{"line": ')
    await console.button("Approve with changes").click()
    await expect(page.get_by_role("dialog")).to_contain_text("The arguments cannot be read")
    await page.get_by_label("Arguments, as JSON").fill('{"line": "edited"}')
    await console.button("Approve with changes").click()
    await expect(console.conversation).to_contain_text("Approved with changes")
    await console.press("Give a result")
    await page.get_by_label("What the agent is told").fill("Paid.")
    await console.button("Give the result").click()
    await expect(page.get_by_role("article").filter(has_text="never")).to_be_visible()
    await page.get_by_label("Stop the calls that wait for approval").check()
    await page.get_by_role("textbox", name="Message").fill("No more.")
    await console.button("Send").click()

    assert (await run.wait("ended")).result == "Done."
    assert sorted(world.lines())[1:] == ["edited"] and told(world, run)[0] == "Paid."
    assert console.posts() == ["withdraw", "approve", "complete", "send"]
