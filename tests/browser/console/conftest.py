"""The console in Chromium, against a real server that has it mounted under a prefix."""

from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from outlast.web import create_app
from outlast.web.server import bind, listening
from tests.browser.conftest import BROWSER_ARGS, NO_ANIMATION
from tests.web.serving import READ_TOKEN, TOKEN

_TIMEOUT_MS = 60_000
_PREFIX = "/tools/outlast"


PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


class Server:
    def __init__(self, client, temporal_ui):
        self.client, self._temporal_ui = client, temporal_ui
        self.url, self._port, self._running = "", 0, AsyncExitStack()

    async def start(self, token=TOKEN):
        self._app = create_app(self.client, token=token, read_token=READ_TOKEN, temporal_ui=self._temporal_ui)
        bound = bind("127.0.0.1", self._port)
        self._port = bound.getsockname()[1]
        outer = Starlette(routes=[Mount(_PREFIX, self._app)])
        self.url = f"{await self._running.enter_async_context(listening(outer, bound))}{_PREFIX}/"

    async def stop(self):
        self._app.state.site.closing.set()
        await self._running.aclose()


class Console:
    """One person's page. A test that makes a request fail says so with `may_fail`."""

    def __init__(self, page, server, name, everyone):
        self.page, self.server, self.name, self.url, self._everyone = page, server, name, server.url, everyone
        self.requests, self.errors, self.may_fail = [], [], False
        everyone.append(self)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: self.errors.append(f"an alert: {dialog.message}") or dialog.dismiss())
        page.on("console", self._heard)

    async def colleague(self, name, **options):
        """Another person, in a browser that shares nothing with this one."""
        return Console(await _new_page(self.page.context.browser, **options), self.server, name, self._everyone)

    async def tab(self):
        return Console(await self.page.context.new_page(), self.server, self.name, self._everyone)

    def _heard(self, message):
        is_expected = self.may_fail and message.text.startswith("Failed to load resource")
        if message.type in ("error", "warning") and not is_expected:
            self.errors.append(f"{message.text} ({message.location['url']})")

    async def open(self, run=None, *, token=TOKEN):
        """Sign in by the link that `outlast serve` prints, and go to the inbox or to a run."""
        await self.page.goto(f"{self.url}#token={token}")
        inbox, name = self.page.get_by_role("heading", name="Inbox"), self.page.get_by_label("Your name")
        await expect(inbox.or_(self.button("Continue"))).to_be_visible()
        if await name.count():
            await name.fill(self.name)
            await name.press("Enter")
        await expect(inbox).to_be_visible()
        if run:
            await self.page.goto(f"{self.url}#/runs/{run.id}")

    async def press(self, button):
        """Click a button as a person would: once more if it has moved under the click, which it then ignores."""
        button = self.button(button) if isinstance(button, str) else button
        announcer = self.page.locator("body > .unseen")
        while True:
            await announcer.evaluate("element => element.replaceChildren()")
            await button.click()
            if "had just moved" not in await announcer.text_content():
                return

    def card(self, text):
        return self.page.get_by_role("article").filter(has_text=text)

    def posts(self):
        return [each.url.rpartition("/")[2].partition("?")[0] for each in self.requests if each.method == "POST"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    @property
    def conversation(self):
        return self.page.get_by_role("region", name="Conversation")


async def _new_page(browser, **options):
    context = await browser.new_context(**{"viewport": {"width": 1280, "height": 800}, "locale": "en-US"} | options)
    await context.add_init_script(NO_ANIMATION)
    context.set_default_timeout(_TIMEOUT_MS)
    return await context.new_page()


@pytest.fixture
async def console(chromium, client, temporal):
    """Every test also proves that no page logged an error or asked for anything outside its own prefix."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=BROWSER_ARGS)
        await (server := Server(client, temporal.ui)).start()
        yield Console(await _new_page(browser), server, "Mira", everyone := [])
        errors = [error for each in everyone for error in each.errors]
        await browser.close()
        await server.stop()
    addresses = [request.url for each in everyone for request in each.requests if not request.url.startswith("blob:")]
    assert errors == []
    assert [each for each in addresses if not each.startswith(server.url) or TOKEN in each.partition("#")[0]] == []
