"""An uncertain activity of a user's own workflow, in the inbox."""

import os

from playwright.async_api import expect
from temporalio.client import Client as Temporal

from outlast.receipts import Receipts
from tests.receipts.serving import shop
from tests.receipts.test_plugin import Bank


async def test_a_receipt_is_shown_with_its_workflow_and_settled_with_a_result(world, console, temporal):
    plain, bank, page = await Temporal.connect(temporal.address), Bank(OSError("the bank hung up")), console.page
    console.may_fail = True
    async with shop(plain, world.name, Receipts("charge"), bank.charge) as start:
        handle = await start(("charge", "A-7", 4200))
        await console.open()
        card = console.card("Did charge take effect?")
        for words in ("A-7", "4200", "it raised an error", "OSError: the bank hung up"):
            await expect(card).to_contain_text(words)
        await expect(card.get_by_role("link")).to_have_attribute(
            "href", f"{temporal.ui}/namespaces/default/workflows/{handle.id}"
        )
        await expect(page).to_have_title("(1) Inbox · Outlast")
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/receipt.png")

        await console.press("It took effect")
        await expect(card.get_by_role("alert")).to_contain_text("charge needs a result")
        await card.get_by_label("What it returned").fill('"ch_1"')
        await console.press("It took effect")
        await expect(card).to_contain_text("Settled as done by Mira.")
        assert (await handle.result(), bank.charged) == (["ch_1"], ["A-7"])
