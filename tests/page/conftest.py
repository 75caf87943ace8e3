import pytest

from tests.support.browser import opening_browser, opening_tab
from tests.support.hashing import HASH
from tests.support.servers import serving


@pytest.fixture(scope="module")  # and no longer, since Playwright keeps an event loop running in this thread
def browser():
    with opening_browser() as browser:
        yield browser


@pytest.fixture
def tab(browser, serve):  # after `serve`, so that it closes before the servers do
    with opening_tab(browser) as tab:
        yield tab


@pytest.fixture(scope="module")
def quick():
    """One server for the tests that look at sessions of their own."""
    with serving(HASH, steps="0", kv_blocks=56) as server:
        yield server
