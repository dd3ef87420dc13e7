"""Finding a Chromium for Playwright to drive. Run as a program, it prints the path or says how to get one."""

import os
import shutil
import sys

_PROGRAMS = ("chromium-headless-shell", "chromium", "google-chrome", "chromium-browser")
_ON_MACOS = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
ADVICE = "The browser tests need Chromium. Run: " + (
    "sudo apt-get install -y chromium-headless-shell"
    if os.path.exists("/usr/share/keyrings/debian-archive-keyring.gpg") and shutil.which("apt-get")
    else ".venv/bin/playwright install --with-deps chromium"
)


def find_chromium():
    """None if there is none. CHROME_BIN names one that is somewhere else."""
    for program in (os.environ.get("CHROME_BIN", "").strip(), *_PROGRAMS, _ON_MACOS):
        if program and (found := shutil.which(program)):
            return found
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        return shutil.which(playwright.chromium.executable_path)


if __name__ == "__main__":
    print(find_chromium() or sys.exit(ADVICE))
