"""The page of a real fleet. Ray runs in a namespace that has only loopback, and so does the browser."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, opening_browser, opening_tab, shade, take_step
from tests.support.episodes import DROID
from tests.support.namespace import in_namespace
from tests.support.servers import serve_process, wait_for


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
@in_namespace
@pytest.mark.long
def test_each_replica_shows_its_blocks_and_its_death():
    options = ("--replicas", 2, "--device", "cpu", "--steps", 0, "--kv-blocks", 14)
    with serve_process(DROID, *options) as server, opening_browser() as browser, opening_tab(browser) as tab:
        robots = {name: server.robot() for name in "ab"}
        for name, robot in robots.items():
            take_step(robot, name, 50)
        tab.open(server, "a")
        expect(tab(".replica .tag")).to_have_text(["ready", "ready"])
        expect(tab("#pool-summary")).to_contain_text("4 of 28 blocks held")
        residents = ["".join(tab.blocks(pool)) for pool in (0, 1)]
        assert sorted(residents) == ["aa", "bb"]

        index = residents.index("aa")
        pid, replica = server.status()["replicas"][index]["pid"], tab(".replica").nth(index)
        expect(replica).to_contain_text(f"pid {pid}")
        os.kill(pid, signal.SIGKILL)
        expect(replica.locator(".tag")).to_have_text("restarting")
        expect(replica.locator(".reason")).not_to_be_empty()
        take_step(robots["a"], "a", 100)
        expect(tab("#detail-facts")).to_contain_text("history rebuilt")
        expect(tab("#health")).to_have_text("Serving")
        assert shade(tab) == 100

        wait_for(lambda: server.status()["replicas"][index]["state"] == "ready", 300)
        expect(replica).to_contain_text("1 restart")
