"""Temporal's own Web UI, in a real browser. With SCREENSHOT=PATH, the first test also saves the docs' picture."""

import os
import re
from urllib.parse import urlencode

from playwright.async_api import expect

from outlast import Agent, Worker, tool
from outlast.activities.lane import Lane
from outlast.models.scripted import ScriptedModel, call
from outlast.workflows.visibility import as_text, details
from tests.support.world import until

HOSTILE = [
    "<script>alert(1)</script>",
    "<img src=/planted onerror=alert(1)>",
    "![a](/planted) [b](/planted)",
    "` [b](/planted) `` ![a](/planted) `",
]
PLANTED = "[href*=planted], [src*=planted], script:text('alert(1)')"
PYTEST_THAT_HANGS = "#!/bin/sh\nprintf '........F..... [ 58%%]'\nexec sleep 600\n"


async def open_tab(page, name):
    await page.get_by_role("tab", name=name).click()


async def until_output(run, text):
    async def has_output():
        return any(text in (each.tail or "") for each in (await run.status()).operations)

    await until(has_output, "a heartbeat with output")


async def test_the_ui_tells_the_story_of_a_live_run(world, client, page, monkeypatch):
    (world.workspace / "cart.py").write_text("total = price + count\n")
    (program := world.folder / "pytest").write_text(PYTEST_THAT_HANGS)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{world.folder}{os.pathsep}{os.environ['PATH']}")
    script = [
        call("shell", command="grep -n total *.py | head"),
        call("read_file", path="cart.py"),
        [call("shell", command="pytest -q"), call("write_file", path="NOTES.md", content="Multiply.")],
    ]
    # As with a real model, a reply is slow and these tools are quick.
    monkeypatch.setattr(Lane, "_is_young", lambda _, ended: ended.tracker.operation == "tool_call")
    tools = ["read_file", "write_file", "shell"]
    agent = Agent(name="cart-fixer", model=ScriptedModel(script), tools=tools, approvals={"shell": "allow"})
    async with Worker(agent, name="laptop", grace=0):
        run = (await client.send(agent, "Fix the tests.", workspace=world.workspace)).run
        await until_output(run, "58%")
        (pending,) = (await run.status()).pending

        temporal = (await client._backend.connection()).temporal
        query = 'OutlastAgent="cart-fixer" AND OutlastState="running" AND OutlastStage="main"'

        async def is_indexed():
            return run.id in [each.id async for each in temporal.list_workflows(query)]

        await until(is_indexed, "the run to be indexed")
        await page.goto("/namespaces/default/workflows?" + urlencode({"query": query.replace("running", "paused")}))
        await expect(page.get_by_text("No Workflows Found")).to_be_visible()
        await page.goto("/namespaces/default/workflows?" + urlencode({"query": query}))
        await page.get_by_role("link", name=run.id).click()

        await open_tab(page, "Timeline")
        for summary in (
            "shell: grep -n total *.py | head, then maybe reply 2",
            "read_file: cart.py, then maybe reply 3",
            "shell: pytest -q, then maybe reply 4",
        ):
            await expect(page.get_by_role("button", name=f"outlast.tool_call • {summary}")).to_be_visible()
        await expect(
            page.get_by_role("button", name="outlast.model_call • reply 1, then maybe its calls")
        ).to_be_visible()
        if path := os.environ.get("SCREENSHOT"):
            await page.set_viewport_size({"width": 1400, "height": 1140})
            await page.get_by_role("button", name="Descending").click()
            await expect(page.get_by_role("button", name="Ascending")).to_be_visible()
            await page.get_by_role("button", name="shell: pytest -q").click(position={"x": 12, "y": 12})
            await expect(page.get_by_text("58%")).to_be_visible()
            await page.screenshot(path=path)

        await page.get_by_role("button", name="read_file: cart.py").click(position={"x": 8, "y": 12})
        await expect(page.get_by_role("main")).to_contain_text(
            re.compile(r'"did": \[\s*"read_file: cart.py",\s*"reply 3"')
        )

        await open_tab(page, "Pending Activities")
        for progress in ('"label": "shell: pytest -q"', '"current": 21', '"units": "bytes"', "F..... [ 58%]"):
            await expect(page.get_by_role("main")).to_contain_text(progress)

        await open_tab(page, "User Metadata")
        summary, current = (page.get_by_role("main").locator("iframe").nth(n).content_frame for n in (0, 1))
        await expect(summary.locator("body")).to_contain_text("Agent cart-fixer")
        for line in ("Agent: cart-fixer", "State: running", "Stage: main", f"outlast status {run.id}"):
            await expect(current.locator("body")).to_contain_text(line)
        await expect(current.locator("body")).to_contain_text(
            re.compile(f"Waits for: approval.* write_file.*{pending.call}")
        )
        await run.cancel()
        await run.wait("ended")


async def test_markup_in_arguments_and_output_stays_text(world, client, page):
    @tool(effect="read")
    def note(text: str) -> str:
        """Repeats."""
        return text

    alerts, fetched = [], []
    page.on("dialog", lambda dialog: alerts.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url.endswith("/planted") and fetched.append(request.url))
    (world.workspace / "markup").write_text(" ".join(HOSTILE))
    script = [[call("note", text=text) for text in HOSTILE], call("shell", command="cat markup; sleep 600")]
    agent = Agent(name=world.name, model=ScriptedModel(script), tools=[note, "shell"], approvals={"shell": "allow"})

    async def shows_as_text(text):
        await expect(page.get_by_role("main")).to_contain_text(text)
        for frame in page.frames:
            assert await frame.locator(PLANTED).count() == 0

    async with Worker(agent, grace=0, activity_per_step=True):
        run = (await client.send(agent, "Go.", workspace=world.workspace)).run
        await until_output(run, HOSTILE[-1])
        await page.goto(f"/namespaces/default/workflows/{run.id}")
        await open_tab(page, "Timeline")
        for text in HOSTILE:
            await shows_as_text(f"note: text={text}")
        await page.get_by_role("button", name=HOSTILE[2]).click(position={"x": 8, "y": 12})
        await shows_as_text("Activity Task Scheduled")
        await open_tab(page, "Event History")
        await shows_as_text(f"note: text={HOSTILE[3]}")
        await open_tab(page, "Pending Activities")
        await shows_as_text(" ".join(HOSTILE))
        await run.cancel()
        await run.wait("ended")

    # The UI's own Markdown renderer, which it uses for details and another viewer may use for summaries.
    for text in [*HOSTILE, "a\n\n[b](/planted)", "www.planted.invalid"]:
        for markdown in (details({"problem": text}, "a_run_"), as_text(text)):
            await page.goto("/render?" + urlencode({"content": markdown}))
            await expect(page.locator("body")).to_contain_text(text)
            assert await page.locator(PLANTED).count() == 0
    await page.goto("/render?" + urlencode({"content": HOSTILE[2].split()[1]}))
    assert await page.locator(PLANTED).count() == 1, "unquoted, it would have been a link"
    assert (alerts, fetched) == ([], [])
