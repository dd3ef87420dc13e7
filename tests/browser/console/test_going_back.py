"""Restoring and forking from a run's page."""

import re
from pathlib import Path

from playwright.async_api import expect

from outlast.models import call
from tests.support.tools import append

SNAPSHOTS = {"workspace": {"snapshots": True}, "approvals": {"shell": "allow", "write_file": "allow"}}


def pay(ask):
    return "Paid." if ask.messages[-1].role == "tool" else call("append", line=ask.messages[-1].text)


async def remembered(run):
    return " ".join(entry.text for region in (await run.show()).regions for entry in region.entries)


async def test_going_back_to_before_a_message_names_what_stays_marks_what_is_forgotten_and_can_be_undone(
    world, console, serve, send
):
    await serve(pay, tools=[append])
    await (turn := await send("rent")).result()
    await (await turn.run.send("yacht")).result()
    page, run, dialog = console.page, turn.run, console.page.get_by_role("dialog")
    await console.open(run)
    moments = ["The end of turn 2", "Before append: yacht", "Before the message “yacht”", "Before append: rent"]
    await expect(page.locator(".point .clipped")).to_have_text([re.compile(f"^{each[:13]}") for each in moments])

    await console.button("Go back to before this message").click()
    await expect(dialog).to_contain_text("The agent forgets 1 message, 1 reply, and 1 call.")
    await expect(dialog).to_contain_text("1 write will not be undone")
    await expect(dialog.get_by_role("listitem")).to_have_text(["append line: yacht"])
    await console.button("Restore").dblclick()
    forgotten = page.locator(".forgotten:has(.forgotten-mark)")
    await expect(forgotten).to_contain_text(["yacht", "yacht", "Paid."])
    assert (await forgotten.count(), console.posts()) == (3, ["restore"])
    assert "rent" in await remembered(run) and "yacht" not in await remembered(run)

    await console.button("Undo…").click()
    await expect(dialog).to_contain_text("The agent forgets nothing.")
    await console.button("Restore").click()
    await expect(forgotten).to_have_count(0)
    assert "yacht" in await remembered(run) and world.lines() == ["rent", "yacht"]
    world.check(run)


async def test_the_preview_lists_the_very_files_that_then_change_and_no_write_that_is_undone(
    world, console, serve, send
):
    writes = [call("write_file", path=path, content="new") for path in ("./old.txt", "made.txt", "shared.txt")]
    for name in ("old.txt", "shared.txt"):
        (world.workspace / name).write_text("old")
    await serve([call("shell", command="touch log"), writes, "Done."], tools=["shell", "write_file"], **SNAPSHOTS)
    await (turn := await send()).result()
    for name in ("mine", "shared.txt"):
        (world.workspace / name).write_text("by hand")
    page, dialog = console.page, console.page.get_by_role("dialog")
    planned, done, stay = (
        page.get_by_role("list", name=name, exact=True).get_by_role("listitem")
        for name in ("Files that will change or be left", "Files", "Writes that stay")
    )
    await console.open(turn.run)
    await page.locator("summary").first.click()
    await console.button("Go back to before this call").click()
    await expect(stay).to_have_count(4)

    await page.get_by_label("this run's changes").check()
    rows = ["mine.*left", "shared.txt.*left: both", "log.*removed", "made.txt.*removed", "old.txt.*put back"]
    await expect(planned).to_have_text([re.compile(row) for row in rows])
    await expect(stay).to_have_text(["shell touch log", "write_file shared.txt"])
    await console.button("Restore").click()
    await expect(done).to_have_text([re.compile(row) for row in rows])
    await expect(console.conversation).to_contain_text("2 writes not undone")

    await console.button("Undo the restore…").click()
    await expect(dialog).to_contain_text("3 files will change")
    await console.button("Restore").click()
    await console.button("Close").click()
    assert (world.workspace / "made.txt").read_text() == "new"

    await page.get_by_role("button", name="Before shell").click()
    for box in ("this run's changes", "everyone else's"):
        await page.get_by_label(box).check()
    await expect(dialog).to_contain_text("5 files will change")
    promised = await planned.all_inner_texts()
    await console.button("Restore").click()
    await expect(done).to_have_text(promised, use_inner_text=True)
    assert {each.name: each.read_text() for each in world.workspace.iterdir()} == {
        "old.txt": "old",
        "shared.txt": "old",
    }


async def test_a_write_that_is_still_under_way_is_named_though_it_has_not_ended(world, console, serve, send):
    await serve([call("append", line="rent", gate="never")], tools=[append])
    run, page = (await send()).run, console.page
    await world.until_line("rent")
    await console.open(run)
    await page.get_by_role("button", name="Before append").click()
    await expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text([re.compile("rent.*uncertain")])


async def test_a_fork_has_files_of_its_own_shows_what_it_inherits_and_is_linked_both_ways(
    world, console, client, serve, send
):
    await serve(pay, tools=[append], workspace={"snapshots": True})
    await (turn := await send("rent")).result()
    await (await turn.run.send("yacht")).result()
    page, run, dialog = console.page, turn.run, console.page.get_by_role("dialog")
    await console.open(run)
    await console.button("Go back to before this message").click()
    await dialog.get_by_role("radio", name="Fork a copy").check()
    await expect(dialog).to_contain_text("It gets a folder of its own")
    await dialog.get_by_label("Id of the new run").fill(copy := f"{world.name}:copy")
    await console.button("Fork").click()

    await expect(page.get_by_role("heading", name=copy)).to_be_visible()
    await page.get_by_role("textbox", name="Message").fill("bike")
    await console.button("Send").click()
    await expect(console.conversation).to_contain_text("Turn 2 completed")
    await expect(page.locator(".said .prose")).to_have_text(["rent", "bike"])
    await expect(page.locator(".call .gist")).to_have_text(["line: rent", "line: bike"])
    folder = Path(await page.locator(".rule code").inner_text())
    assert (world.lines(folder / "ledger"), world.lines()) == (["rent", "bike"], ["rent", "yacht"])

    await page.locator(".run-head").get_by_role("link", name=run.id).click()
    await page.get_by_role("complementary").get_by_role("link", name=copy).click()
    await expect(page.get_by_role("heading", name=copy)).to_be_visible()
    world.check(client.run(copy))
