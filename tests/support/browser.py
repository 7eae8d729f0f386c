"""Debian's Chromium, which reaches only the pages that it is given."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.system_packages import require

WIDE, NARROW = {"width": 1100, "height": 800}, {"width": 360, "height": 740}
_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def open_page(url, **options):
    """It fails at the end if the page raised an error. `page.requested` has what it asked for."""
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page, errors = browser.new_page(viewport=WIDE, **options), []
        page.requested = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: page.requested.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert not errors


def fits_a_phone(page):
    page.set_viewport_size(NARROW)
    return page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
