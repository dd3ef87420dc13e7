import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.browser.chromium import ADVICE, find_chromium

BROWSER_ARGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
_TIMEOUT_MS = 90_000
# With no GPU, drawing the stripes of a running activity takes a whole core.
NO_ANIMATION = """
const sheet = new CSSStyleSheet();
sheet.replaceSync("*, ::before, ::after { animation: none !important; transition: none !important }");
document.adoptedStyleSheets = [sheet];
"""
expect.set_options(timeout=_TIMEOUT_MS)


@pytest.fixture(scope="session")
def chromium():
    return find_chromium() or pytest.fail(ADVICE, pytrace=False)


@pytest.fixture
async def page(chromium, temporal):
    """A page that can reach the test's own Web UI and nothing else."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=BROWSER_ARGS)
        context = await browser.new_context(
            base_url=temporal.ui, viewport={"width": 1400, "height": 1000}, locale="en-US", service_workers="block"
        )
        await context.route(re.compile(f"^(?!{re.escape(temporal.ui)}/)"), lambda route: route.abort())
        await context.add_init_script(NO_ANIMATION)
        context.set_default_timeout(_TIMEOUT_MS)
        yield await context.new_page()
        await browser.close()
