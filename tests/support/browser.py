"""The page in headless Chromium."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from dreamserve.sessions.ids import key_of
from tests.support.episodes import GRIPPER, JOINTS, LEFT, RIGHT, WRIST
from tests.support.robots import PATIENCE

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"
PHONE = {"width": 390, "height": 800}
HTML_ID = '<b id="injected">arm</b>'
HTML_PROMPT = "<img id=injected src=x onerror=alert(1)> & <script>alert(2)</script>"
_READ_PIXELS = """(image) => {
    const { naturalWidth: width, naturalHeight: height } = image;
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(image, 0, 0);
    const { data } = context.getImageData(0, 0, width, height);
    return [height, width, Array.from(data, (byte) => byte.toString(16).padStart(2, "0")).join("")];
}"""


class Tab:
    """A page that notes its requests and its errors."""

    def __init__(self, page):
        self.page, self.requests, self.errors, self.may_fail = page, [], [], False
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, server, session_id=None):
        """At the server's plain address."""
        self.origin = server.http_url
        self.page.goto(self.origin + (f"/#session={key_of(session_id)}" if session_id else "/"))

    def unlock(self, key):
        self("#key").fill(key)
        self("#key").press("Enter")

    def edit_overviews(self, edit):
        def answer(route):
            overview = route.fetch().json()
            edit(overview)
            route.fulfill(json=overview)

        self.page.route("**/ui/data/overview*", answer)

    def cut_off(self):
        self.may_fail = True
        self.page.route("**/ui/data/**", lambda route: route.abort())
        expect(self("#health")).to_have_text("Unreachable")

    def reconnect(self):
        self.page.unroute("**/ui/data/**")
        expect(self("#unreachable")).to_be_hidden()

    def after_two_polls(self):
        """So that all which the page would do by itself has been done."""
        for _ in range(2):
            with self.page.expect_response("**/ui/data/overview*"):
                pass

    def shows_step(self, number):
        expect(self("#detail-facts:visible")).to_contain_text(f"step {number} · ")

    def blocks(self, pool=0):
        """The id of each block's session, or "" for none."""
        return self(".blocks").nth(pool).locator("i").evaluate_all("cells => cells.map(cell => cell.title)")

    def canvas(self):
        expect(self("#canvas")).to_be_visible()
        height, width, pixels = self("#canvas").evaluate(_READ_PIXELS)
        return np.frombuffer(bytes.fromhex(pixels), np.uint8).reshape(height, width, 4)[..., :3]

    def last_actions(self):
        """Of each column, as its caption has it."""
        return [float(text.split()[-1]) for text in self("#actions figcaption span").all_text_contents()]

    def overflows_a_phone(self):
        self.page.set_viewport_size(PHONE)
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")


@contextmanager
def opening_browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * PATIENCE / 4)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split())


@contextmanager
def opening_tab(browser):
    """Afterwards it must have had no error, run no user's text, and asked no other host for anything."""
    with browser.new_context(timezone_id="Asia/Kolkata") as context:
        tab = Tab(context.new_page())
        yield tab
        tab.page.unroute_all(behavior="ignoreErrors")
        assert tab("#injected").count() == 0
    assert [error for error in tab.errors if not (tab.may_fail and "Failed to load resource" in error)] == []
    assert [url for url in tab.requests if not url.removeprefix("blob:").startswith(tab.origin + "/")] == []


def take_step(robot, session_id, shade, prompt="fold the towel"):
    """With cameras of one shade, by which the step's picture is known. Returns its actions."""
    cameras = dict.fromkeys((LEFT, RIGHT, WRIST), np.full((18, 32, 3), shade, np.uint8))
    pose = {JOINTS: np.array([-0.001, 0, 0, -1.5, 0, 1, 0]), GRIPPER: np.zeros(1)}
    return robot.ask(cameras | pose | {"prompt": prompt, "session_id": session_id})["actions"]


def shade(tab):
    return pytest.approx(tab.canvas().mean(), abs=1.5)


def kept(server, session_id):
    return server.service.timeline.tracks[key_of(session_id)]
