"""The live page, in headless Chromium, against real servers."""

import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import load_file

from dreamserve.sessions.table import key_of
from tests.support.episodes import DATA, GRIPPER, JOINTS, LEFT, RIGHT, WRIST
from tests.support.robots import PATIENCE
from tests.support.servers import Gate, wait_for

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

FLAGS = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"
HTML_ID = '<b id="injected">arm</b>'
HTML_PROMPT = "<img id=injected src=x onerror=alert(1)> & <script>alert(2)</script>"
READ_PIXELS = """async (image) => {
    await image.decode();
    const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    context.drawImage(image, 0, 0);
    return [...context.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data];
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE / 4)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split())


class Tab:
    """A page that notes its requests and its errors."""

    def __init__(self, page):
        self.page, self.requests, self.errors = page, [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, server):
        self.origin = server.http_url
        self.page.goto(self.origin + "/ui")

    def edit_overviews(self, edit):
        def answer(route):
            overview = route.fetch().json()
            edit(overview)
            route.fulfill(json=overview)

        self.page.route("**/ui/data/overview*", answer)

    def blocks(self, pool=0):
        """The id of each block's session, or "" for none."""
        return self(".blocks").nth(pool).locator("i").evaluate_all("cells => cells.map(cell => cell.title)")

    def canvas(self):
        expect(self("#canvas")).to_be_visible()
        return np.array(self("#canvas").evaluate(READ_PIXELS)).reshape(64, 96, 4)[..., :3]

    def overflows_a_phone(self):
        self.page.set_viewport_size({"width": 390, "height": 800})
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.fixture
def tab(browser, serve):  # after `serve`, so that it closes before the servers do
    with browser.new_context() as context:
        tab = Tab(context.new_page())
        yield tab
        tab.page.unroute_all(behavior="ignoreErrors")
        assert tab("#injected").count() == 0
    assert tab.errors == []
    assert [url for url in tab.requests if not url.removeprefix("blob:").startswith(tab.origin + "/")] == []


def first_canvas():
    return load_file(DATA / "stages.safetensors")["call0.canvas"][0]


def test_several_robots(serve, tab, chunks):
    server = serve(kv_blocks=28)
    robots = {name: server.robot() for name in ("arm-10", "arm-2", HTML_ID)}
    chunks.play(robots["arm-10"], range(2), session_id="arm-10")
    actions = robots["arm-2"].ask(chunks.requests[0] | {"session_id": "arm-2"})["actions"]
    robots[HTML_ID].ask(chunks.requests[0] | {"session_id": HTML_ID, "prompt": HTML_PROMPT})
    server.robot().refused("not msgpack")
    tab.open(server)

    prompt = chunks.requests[0]["prompt"]
    expect(tab("#sessions .id")).to_have_text([HTML_ID, "arm-2", "arm-10"])
    expect(tab("#sessions .prompt")).to_have_text([HTML_PROMPT, prompt, prompt])
    expect(tab("#sessions .progress")).to_contain_text(["step 1", "step 1", "step 2"])
    expect(tab("#sessions .tag")).to_have_text(["new", "new", "kept"])
    expect(tab("#detail-id, #detail-prompt")).to_have_text([HTML_ID, HTML_PROMPT])
    expect(tab("#health")).to_have_text("Serving")
    expect(tab(".figures dt + dd")).to_have_text(["3", "0", "1", "0", "0", "0", "1"])
    expect(tab("#refusal-causes")).to_have_text("1 encoding")
    expect(tab("#connect:visible, .alert:visible")).to_have_count(0)

    assert Counter(tab.blocks()) == {"arm-10": 6, "arm-2": 2, HTML_ID: 2, "": 18}
    colours = tab(".blocks i").evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)")
    assert len(set(colours)) == len(set(zip(tab.blocks(), colours, strict=True))) == 4

    heights = tab(".bars i, .chunk").evaluate_all("all => all.map(e => parseFloat(e.style.height || e.style.bottom))")
    totals = [step["total_ms"] for step in server.service.recent_steps]
    assert 1600 * np.array(heights[:-1]) / heights[-1] == pytest.approx(totals, rel=1e-3)
    expect(tab(".chunk")).to_have_text("a chunk lasts 1.6 s")

    tab('.blocks i[title="arm-2"]').first.click()
    expect(tab("#detail-facts")).to_contain_text("step 1 · history new · 1 context frame")
    expect(tab("#detail-id")).to_have_text("arm-2")
    np.testing.assert_array_equal(tab.canvas(), first_canvas())
    places = tab("#views div").evaluate_all("all => all.map(e => [e.textContent, e.style.left, e.style.top])")
    assert places == [[LEFT, "0%", "50%"], [RIGHT, "50%", "50%"], [WRIST, "0%", "0%"]]

    expect(tab("#actions b")).to_have_text([*(f"joint_position[{joint}]" for joint in range(7)), "gripper_position"])
    lines = tab("#actions polyline").evaluate_all("all => all.map(line => [...line.points].map(point => 1 - point.y))")
    values = np.vstack([np.concatenate([chunks.requests[0][JOINTS], chunks.requests[0][GRIPPER]]), actions])
    np.testing.assert_allclose(np.transpose(lines), (values - values.min(0)) / np.ptp(values, axis=0), atol=1e-3)
    expect(tab("#actions figcaption span")).to_have_text([f"{column[0]:.2f} → {column[-1]:.2f}" for column in values.T])
    assert not tab.overflows_a_phone()


def test_selection_and_focus_survive_steps_arrivals_and_resets(serve, tab, chunks):
    server = serve(kv_blocks=28)
    robots = {name: server.robot() for name in "abc"}
    for name in "bc":
        chunks.play(robots[name], [0], session_id=name)
    tab.open(server)
    selected = tab("[aria-selected=true] .id")
    expect(selected).to_have_text("b")
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("ArrowDown")
    expect(selected).to_have_text("c")
    before, old_url = tab.canvas(), tab("#canvas").get_attribute("src")

    gate = Gate(server)
    gate.hold(robots["a"], chunks.requests[0] | {"session_id": "a"})
    try:
        robots["c"].send(chunks.requests[1] | {"session_id": "c"})
        expect(tab("#waiting, #running")).to_have_text(["1", "waiting · 1 running"])
        expect(tab(".blocks .unlisted")).to_have_count(len(gate.leases[0]))
    finally:
        gate.open()
    expect(tab("#detail-facts")).to_contain_text("step 2 · history kept")
    expect(tab("#sessions .id")).to_have_text(["a", "b", "c"])
    expect(selected).to_have_text("c")
    expect(tab("#canvas")).not_to_have_attribute("src", old_url)
    assert (tab.canvas() != before).any()

    robots["c"].receive()
    robots["c"].reset()
    expect(selected).to_have_text("a")
    chunks.play(robots["c"], [0], session_id="c")
    expect(selected).to_have_text("c")
    expect(tab("#sessions")).to_be_focused()


def test_the_key_is_asked_for_and_guards_all_data(serve, tab, chunks):
    server = serve(kv_blocks=14, api_key="open-sesame")
    chunks.play(server.robot(), [0], session_id="arm")
    session = f"/ui/data/sessions/{key_of('arm')}"
    for path in ("/ui/data/overview", f"{session}/canvas", f"{session}/video"):
        assert server.http(path, headers={})[0] == 401
    assert server.http(f"{session}/video", "POST", headers={})[0] == 401

    def enter(key):
        tab("#key").fill(key)
        tab("#key").press("Enter")

    tab.open(server)
    expect(tab("#key")).to_be_focused()
    assert not any("/ui/data/" in url for url in tab.requests)
    for wrong in ("ключ", "guess"):
        enter(wrong)
        expect(tab("#key-error:visible")).to_have_text("That key is wrong.")
        assert tab.page.evaluate("sessionStorage.length") == 0
    expect(tab("main")).to_be_hidden()
    assert "401" in tab.errors.pop()  # the browser's own note

    enter("open-sesame")
    expect(tab("#detail-id")).to_have_text("arm")
    tab.page.reload()
    np.testing.assert_array_equal(tab.canvas(), first_canvas())
    stored = tab.page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]")
    assert stored == [["open-sesame"], 0, ""]
    assert not any("open-sesame" in url for url in tab.requests)


def test_with_no_robot_it_shows_a_client_that_works(serve, tab):
    server = serve("demo", kv_blocks=14)
    tab.open(server)
    expect(tab("#socket-url:visible")).to_have_text(server.url)
    expect(tab("#example")).to_have_text(f"python examples/any_robot_client.py {server.url}")
    expect(tab("#untrained:visible")).to_contain_text("UNTRAINED")
    expect(tab("#watch")).to_be_hidden()
    assert tab.blocks() == [""] * 14
    assert not tab.overflows_a_phone()

    subprocess.run([sys.executable, "-c", tab("#snippet").text_content()], check=True, timeout=PATIENCE)
    expect(tab(".bars i")).to_have_count(1)
    server.robot()
    expect(tab("#no-steps")).to_be_visible()
    expect(tab("#connect")).to_be_hidden()


def test_it_rests_while_hidden_and_outlasts_a_lost_server(serve, tab):
    tab.page.clock.install()
    tab.open(serve(kv_blocks=28))
    expect(tab("#health")).to_have_text("Serving")

    tab.page.route("**/ui/data/**", lambda route: route.abort())
    expect(tab("#health")).to_have_text("Unreachable")
    expect(tab("#unreachable")).to_be_visible()
    tab.page.unroute("**/ui/data/**")
    expect(tab("#health")).to_have_text("Serving")
    expect(tab("#unreachable")).to_be_hidden()
    tab.errors = [error for error in tab.errors if "net::ERR_FAILED" not in error]

    tab.page.evaluate("""() => {
        Object.defineProperty(document, "hidden", { value: true, configurable: true });
        const { fetch } = window;
        window.fetches = 0;
        window.fetch = (...all) => (window.fetches++, fetch(...all));
    }""")
    tab.page.clock.run_for(5000)
    assert tab.page.evaluate("fetches") == 0
    with tab.page.expect_request("**/ui/data/overview*"):
        tab.page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")


def test_video_is_predicted_on_request_and_changes_no_action(serve, tab, chunks):
    server = serve(kv_blocks=28)
    watched, control = server.robot(), server.robot()
    chunks.play(watched, [0], session_id="a")
    chunks.play(control, [0], session_id="b")
    previews = server.service.previews
    tab.open(server)
    expect(tab("#predict-note")).to_contain_text("makes that one step slower")
    expect(tab("#predicted")).to_be_hidden()

    tab("#predict").click()
    wait_for(lambda: previews.get(key_of("a")).video_wanted)
    expect(tab("#predict-note")).to_contain_text("Waiting for the robot's next step")
    reply = watched.ask(chunks.requests[1] | {"session_id": "a"})
    plain = control.ask(chunks.requests[1] | {"session_id": "b"})
    assert reply["actions"].tobytes() == plain["actions"].tobytes()
    assert "video" not in reply
    assert previews.get(key_of("b")).video is None

    expect(tab("#video-step")).to_have_text("at step 2")
    expect(tab("#video:visible")).to_have_js_property("videoWidth", 96)
    expect(tab("#video")).to_have_js_property("videoHeight", 64)
    expect(tab("#predict")).to_be_enabled()
    chunks.play(watched, [2], session_id="a")
    assert previews.get(key_of("a")).video[0] == 2

    tab("#sessions li").last.click()
    expect(tab("#video")).to_be_hidden()


def test_a_large_fleet_in_trouble(serve, tab, chunks):
    server = serve(kv_blocks=28)
    chunks.play(server.robot(), [0], session_id="arm")
    names = [f"arm-{number}" for number in range(256)]

    def replica(state, total, free, **more):
        usual = {"reason": None, "pid": None, "node": None, "busy": False, "restarts": 0}
        return usual | {"state": state, "pool": {"blocks_total": total, "blocks_free": free}} | more

    def pool(residents):
        held = [{"key": key_of(name), "blocks": [2 * at, 2 * at + 1]} for at, name in enumerate(residents)]
        return {"total": 1250, "held": held}

    def as_fleet(overview):
        overview["sessions"] = [overview["sessions"][0] | {"id": name, "key": key_of(name)} for name in names[::-1]]
        overview["pools"] = [pool(names[:200]), {"total": 0, "held": []}, pool(names[200:])]
        overview["status"]["pool"] |= {"blocks_total": 2500, "blocks_free": 1988}
        overview["status"] |= {
            "problem": "the server is stopping",
            "state_dir": {"error": HTML_ID},
            "recording": {"error": "the disk is full", "dropped": 3},
            "replicas": [
                replica("ready", 1250, 850, pid=41, node="gpu-a", busy=True),
                replica("restarting", 0, 0, reason=HTML_PROMPT, restarts=2),
                replica("ready", 1250, 1138, pid=43, node="gpu-b"),
            ],
        }

    tab.edit_overviews(as_fleet)
    tab.open(server)
    expect(tab(".replica .tag")).to_have_text(["ready", "restarting", "ready"])
    expect(tab(".replica .quiet")).to_have_text(
        [
            "pid 41 · gpu-a · 400 of 1,250 blocks held · stepping",
            "2 restarts",
            "pid 43 · gpu-b · 112 of 1,250 blocks held",
        ]
    )
    expect(tab(".replica .reason")).to_have_text(HTML_PROMPT)
    expect(tab("#pool-summary")).to_contain_text("512 of 2,500 blocks held")
    assert tab.blocks(1) == []
    assert tab.blocks(2) == [name for name in names[200:] for _ in range(2)] + [""] * 1138
    assert tab(".blocks i").first.bounding_box()["width"] >= 6

    expect(tab("#health")).to_have_text("Not serving")
    expect(tab("#alerts p")).to_have_text(
        [
            "Not serving the server is stopping",
            f"State directory {HTML_ID}",
            "Recording the disk is full · 3 steps dropped",
        ]
    )
    assert tab("#sessions .id").all_text_contents() == names
    tab("#sessions").press("End")
    expect(tab("[aria-selected=true] .id")).to_have_text("arm-255")
    expect(tab("[aria-selected=true]")).to_be_in_viewport()
    assert not tab.overflows_a_phone()
