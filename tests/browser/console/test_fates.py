"""A card says what the log says, when two people answer at once and when parts of the system are down."""

import asyncio

from playwright.async_api import expect

from outlast import Agent, Client, Worker
from outlast.models import ScriptedModel, call
from tests.browser.console.conftest import PHONE
from tests.support.proxy import Proxy
from tests.support.tools import append, look
from tests.support.world import until, until_state
from tests.web.serving import TOKEN

ASK = {"append": "ask"}
REFUND = [call("append", line="refund"), "Done."]


async def hold(page, address):
    """Keep the page's requests to `address` on their way until the event that is returned is set."""
    released = asyncio.Event()

    async def late(route):
        await released.wait()
        await route.continue_()

    await page.route(address, late)
    return released


async def test_whoever_loses_a_race_is_told_who_won_and_that_stays_on_the_page(world, console, serve, send):
    await serve(REFUND, tools=[append], approvals=ASK)
    turn, loser = await send(), await console.colleague("Ana", **PHONE)
    loser.may_fail = True
    for each in (console, loser):
        await each.open()
    released = await hold(loser.page, "**/deny")
    await loser.page.get_by_role("article").get_by_role("textbox").fill("Looks like fraud")
    await loser.press("Deny")
    await expect(loser.page.get_by_role("alert")).to_contain_text("nothing is known to be saved")
    await console.press("Approve")
    await turn.result()
    released.set()

    await expect(console.card("refund").locator(".fate.good")).to_contain_text("Approved by Mira. The call completed.")
    told = "Your answer was not applied. It came too late: Approved by Mira. The call completed."
    await expect(loser.card("refund").locator(".fate.bad")).to_have_text(told)
    await expect(loser.card("refund")).to_contain_text("You had typed: Looks like fraud")
    await loser.page.get_by_role("link", name="Runs").click()
    await loser.page.get_by_role("link", name="Inbox").click()
    await loser.page.reload()
    await expect(loser.card("refund").locator(".fate.bad")).to_have_text(told)
    await loser.button("Clear answered").click()
    await expect(loser.page.get_by_role("article")).to_have_count(0)
    assert world.lines() == ["refund"]


async def test_a_stale_limit_card_cancels_nothing_and_a_fresh_one_does(world, console, serve, send):
    await serve(lambda ask: call("look", line=str(ask.replies)), tools=[look], limits={"max_steps": 1})
    run, late = (await send()).run, await console.colleague("Ana")
    late.may_fail = True
    for each in (console, late):
        await each.open()
    released = await hold(late.page, "**/cancel")
    await late.press("Cancel the run")
    await console.press("Raise the limit")
    await expect(console.page.get_by_role("article")).to_have_count(2)
    async with late.page.expect_response("**/cancel") as answer:
        released.set()

    assert (await answer.value).status == 409
    await expect(late.page.locator(".fate.bad")).to_contain_text("too late: The limit was raised by Mira.")
    assert (await run.status()).state == "waiting_input"
    await late.press("Cancel the run")
    await expect(late.page.locator(".fate.good")).to_contain_text("The run is cancelled.")
    await expect(console.page.get_by_role("article").last).to_contain_text("This no longer waits for an answer.")


async def test_an_approval_in_a_paused_run_says_that_the_call_has_not_run(world, console, serve, send):
    await serve(REFUND, tools=[append], approvals=ASK)
    run = (await send()).run
    await until_state(run, "waiting_approval")
    await run.pause()
    await until_state(run, "paused")
    await console.open()
    await console.press("Approve")

    await expect(console.page.locator(".fate.warn")).to_contain_text("The call has not run yet. The run is paused.")
    assert world.lines() == []
    await run.resume()
    await expect(console.page.locator(".fate.good")).to_contain_text("The call completed.")


async def test_an_approval_while_temporal_is_down_hangs_is_shown_as_saved_and_needs_no_resume(world, console, temporal):
    agent = Agent(name=world.name, model=ScriptedModel(REFUND), tools=[append], approvals=ASK)
    async with Worker(agent, grace=0):
        turn = await console.server.client.send(agent, "Go.", workspace=world.workspace)
        await until_state(turn.run, "waiting_approval")
        await turn.run.let_workflow_settle()
    with Proxy(int(temporal.address.rpartition(":")[2])) as proxy:
        async with await Client.connect(proxy.before(temporal.address)) as cut_off:
            await console.server.stop()
            console.server.client, console.may_fail = cut_off, True
            await console.server.start()
            await console.open()
            proxy.cut()
            await console.press("Approve")

            fate = console.page.locator(".fate")
            await expect(fate).to_contain_text("Saved, but not applied yet. Approved by Mira. Temporal does not answer")
            async with Worker(agent, grace=0):
                await expect(fate).to_contain_text("Approved by Mira. The call completed.")
            await console.page.goto("about:blank")
            proxy.heal()
            await console.server.stop()
    assert world.lines() == ["refund"]


async def test_a_second_click_on_the_spot_of_a_tall_card_answers_no_other(world, console, serve, send):
    await serve(
        lambda ask: "Done." if ask.replies else call("append", line=ask.messages[0].text), tools=[append], approvals=ASK
    )
    for message in ("tall\n" * 8, "second", "third"):
        await until_state((await send(message)).run, "waiting_approval")
    await console.open()
    page, buttons = console.page, console.page.locator("article .primary")
    await expect(buttons).to_have_count(3)
    before = await buttons.evaluate_all(places := "all => all.map((each) => each.getBoundingClientRect().top)")
    box = await buttons.first.bounding_box()

    await page.mouse.click(box["x"] + 5, box["y"] + 5)
    await expect(page.locator(".fate.good")).to_contain_text("The call completed.")
    await expect(page).to_have_title("(2) Inbox · Outlast")
    await page.mouse.click(box["x"] + 5, box["y"] + 5)

    assert await buttons.evaluate_all(places) == before
    await console.press(console.card("third").get_by_role("button", name="Deny"))
    await expect(console.card("third")).to_contain_text("Denied by Mira")
    assert console.posts() == ["approve", "deny"]


async def test_a_button_that_has_just_moved_takes_no_tap_and_one_that_was_scrolled_to_does(world, console, serve, send):
    await serve(
        lambda ask: "Done." if ask.replies else call("append", line=ask.messages[0].text), tools=[append], approvals=ASK
    )
    runs = []
    for message in ("first", "second", "third", "fourth"):
        await until_state(run := (await send(message)).run, "waiting_approval")
        runs.append(run)
    phone = await console.colleague("Ana", **PHONE)
    for each in (console, phone):
        await each.open()
    second = phone.card("second").get_by_role("button", name="Approve")
    await second.scroll_into_view_if_needed()
    await phone.page.evaluate(
        "() => { const now = performance.now(); performance.now = () => now; }"
    )  # A slow machine.

    await console.card("first").get_by_role("textbox").fill("A long reason, which makes the card grow. " * 8)
    await console.press(console.card("first").get_by_role("button", name="Deny"))
    await expect(phone.card("first")).to_contain_text("Denied by Mira")
    await expect(second).to_have_attribute("aria-disabled", "true")
    await second.tap(force=True)
    await expect(phone.page.get_by_text("That button had just moved")).to_be_attached()
    assert phone.posts() == []

    await phone.page.evaluate("delete performance.now")
    await expect(second).to_be_enabled()
    last = phone.card("fourth").get_by_role("button", name="Approve")
    await expect(last).to_be_enabled()
    await last.scroll_into_view_if_needed()
    await last.tap(force=True)
    await until(lambda: world.lines() == ["fourth"])


async def test_a_card_has_the_users_message_labels_and_the_sub_agent_and_keeps_a_draft(world, console, serve, send):
    payer = Agent(name="payer", model=ScriptedModel(REFUND), tools=[append], approvals=ASK)
    await serve(["Which order?", call("payer", task="Refund order A-7 in full."), "Paid."], tools=[payer])
    await (first := await send("My kettle came broken.", labels={"customer": "c-207"})).result()
    turn, page = await first.run.send("It is A-7."), console.page
    await console.open()

    card = console.card("Allow append?")
    for words in ("It is A-7.", "customer=c-207", "The sub-agent payer asks. Its task is", "Refund order A-7 in full."):
        await expect(card).to_contain_text(words, use_inner_text=True)
    await card.get_by_text("Earlier messages").click()
    await expect(card.get_by_text("My kettle came broken.")).to_be_visible()
    await expect(card.get_by_role("textbox")).to_have_accessible_description(
        "The agent is told this only if you deny. If you approve, it goes into the log alone."
    )
    await card.get_by_role("textbox").fill("Photo checked")
    await card.get_by_role("link", name=turn.run.id, exact=True).click()
    await page.get_by_role("textbox", name="Message").fill("Half a thought")
    await page.reload()
    await expect(page.get_by_role("textbox", name="Message")).to_have_value("Half a thought")
    await page.go_back()
    await expect(card.get_by_role("textbox")).to_have_value("Photo checked")
    await console.press("Approve")
    await expect(card).to_contain_text("Approved by Mira: “Photo checked”. The call completed.")


async def test_the_link_asks_for_a_name_and_signing_out_leaves_nothing_in_any_tab(console, serve, send):
    await serve(REFUND, tools=[append], approvals=ASK)
    await send()
    page, (other, asleep) = console.page, [await console.tab() for _ in range(2)]
    for each in (other, asleep):
        await each.open()
        await each.page.get_by_role("article").get_by_role("textbox").fill("A private note")
    await asleep.page.goto(f"{console.url}console/logo.svg")
    await page.goto(f"{console.url}#token={TOKEN}")
    await console.button("Continue").click()
    await expect(page.get_by_role("alert")).to_have_text("Type your name first.")
    await page.get_by_label("Stay signed in").check()
    await page.get_by_label("Your name").fill("Ana")
    await console.button("Continue").click()

    await console.button("Ana").click()
    await console.button("Sign out").click()
    await asleep.page.goto(console.url)
    for each in (page, other.page, asleep.page):
        await expect(each.get_by_label("Access token")).to_be_visible()
        await expect(each.get_by_label("Your name")).to_have_value("")
        kept = await each.evaluate("[sessionStorage, localStorage].flatMap(Object.keys)")
        assert [key.rpartition(":")[2] for key in kept] == ["signed-out"]
    await other.open()
    await expect(other.page.get_by_role("article").get_by_role("textbox")).to_have_value("")
