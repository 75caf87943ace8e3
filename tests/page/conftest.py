import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab
from tests.support.episodes import DROID
from tests.support.robots import PATIENCE
from tests.support.servers import serving

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"


@pytest.fixture(scope="module")  # and no longer, since Playwright keeps an event loop running in this thread
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * PATIENCE / 4)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split())


@pytest.fixture
def tab(browser, serve):  # after `serve`, so that it closes before the servers do
    with browser.new_context(timezone_id="Asia/Kolkata") as context:
        tab = Tab(context.new_page())
        yield tab
        tab.page.unroute_all(behavior="ignoreErrors")
        assert tab("#injected").count() == 0
    assert [error for error in tab.errors if not (tab.may_fail and "Failed to load resource" in error)] == []
    assert [url for url in tab.requests if not url.removeprefix("blob:").startswith(tab.origin + "/")] == []


@pytest.fixture(scope="module")
def quick():
    """One server for the tests that look at sessions of their own."""
    with serving(DROID, steps="0", kv_blocks=56) as server:
        yield server
