"""The demo's task in a closed loop, through the socket."""

import json
import logging
from contextlib import ExitStack

import av
import numpy as np
import pytest
from PIL import Image

from dreamserve.demo.cameras import CAMERAS, observe
from dreamserve.demo.episodes import Played, play, play_all, summarise
from dreamserve.demo.tabletop import scene
from dreamserve_client import RemotePolicy
from dreamserve_client.background import in_background
from tests.support.episodes import ROOT
from tests.support.servers import PATIENCE, run_forked, serve_process, serving, wait_for

EPISODES = 4


def play_on(url, robots=1, delay=None, episodes=EPISODES):
    return play_all(lambda: RemotePolicy(url), [scene(0, index) for index in range(episodes)], robots, delay)


@pytest.fixture(scope="module")
def demo():
    with serving("demo", kv_blocks=14) as server:  # room for one robot
        server.alone = play_on(server.url)
        yield server


def test_four_robots_on_a_pool_for_one_succeed_with_the_same_bits(demo):
    assert demo.status()["steps"]["rebuilt"] == 0 and all(episode.succeeded for episode in demo.alone)
    assert summarise(play_on(demo.url, robots=4)) == summarise(demo.alone)
    assert demo.status()["steps"]["rebuilt"] > 0


def test_an_episode_through_a_kill_has_the_same_bits(demo, tmp_path):
    arguments, table = ("demo", "--state-dir", tmp_path, "--device", "cpu"), scene(0, 0)
    with ExitStack() as stack:
        first = stack.enter_context(serve_process(*arguments))
        same_port = f"""
            from dreamserve import cli
            cli.main = lambda words, main=cli.main: main([*words, "--port", "{first.url.rpartition(":")[2]}"])
        """

        def act_and_kill(row, act=table.act):
            act(row)
            if table.step == 20:  # the glow is over, and only the journal remembers it
                first.process.kill()

        table.act = act_and_kill
        policy = stack.enter_context(RemotePolicy(first.url))
        playing = in_background(lambda: play(policy, table))
        wait_for(lambda: first.process.poll() == -9)
        second = stack.enter_context(serve_process(*arguments, prelude=same_port))
        played = playing.result(PATIENCE)
        assert second.status()["steps"]["rebuilt"] == 1
    assert played.succeeded and played.rows.tobytes() == demo.alone[0].rows.tobytes()


def test_the_prompt_chooses_the_cup_and_overlap_does_no_harm(demo):
    table = scene(0, 0)
    table.prompt = "pick up the other cup" if "glowed" in table.prompt else "pick up the cup that glowed"
    table.wanted = 1 - table.wanted
    with RemotePolicy(demo.url) as policy:
        assert play(policy, table, delay=8).succeeded


def test_without_history_it_cannot_know_which_cup_glowed(demo):
    """So of two scenes that differ only in that, it fails at least one."""
    tables = [scene(0, 0), scene(0, 0)]
    tables[1].glowing, tables[1].wanted = 1 - tables[0].glowing, 1 - tables[0].wanted
    played = play_all(lambda: RemotePolicy(f"{demo.url}?history=off"), tables, 1, None)
    assert not all(episode.succeeded for episode in played)


@pytest.mark.parametrize("prompt", ["put the cup in the bowl", "pick up the other cup"])
def test_on_other_pictures_it_holds_the_pose(demo, prompt):
    random, (row, column, channel) = np.random.default_rng(0), np.ogrid[:180, :320, :3]
    photo = np.asarray(Image.open(ROOT / "docs/page.png").convert("RGB").resize((320, 180)))
    pictures = [0 * photo, 0 * photo + 255, photo, random.integers(0, 256, photo.shape), row + column + 80 * channel]
    with RemotePolicy(demo.url) as policy:
        for seed, picture in enumerate(pictures):
            pose = np.array([0, -0.6, 0, -1.5, 0, 1.5, 0, 0.5]) + random.uniform(-0.5, 0.5, 8)
            state = {"observation/joint_position": pose[:7], "observation/gripper_position": pose[7:]}
            request = dict.fromkeys(CAMERAS, picture.astype(np.uint8)) | state | {"prompt": prompt, "seed": seed}
            assert np.abs(policy.infer(request)["actions"] - pose).max() < 0.05


def test_with_another_task_it_holds_the_pose_and_says_that_it_is_a_toy(serve, caplog):
    server, table = serve("demo"), scene(0, 0)
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING if "TOY" in r.message]
    assert server.status()["model"]["toy"] is True
    assert np.abs(server.robot().ask(observe(table) | {"prompt": "wave"})["actions"] - table.pose).max() < 0.05


def test_the_simulator_gives_success_only_for_the_right_cup_lifted():
    for wanted_another in (False, True):
        rows = (table := scene(1, 0)).demonstrate(96)
        table.wanted ^= wanted_another
        for row in rows:
            table.act(row)
        assert table.held is not None and table.succeeded != wanted_another
    shut = scene(1, 0)
    for row in rows:
        shut.act(np.append(row[:7], 1))
    assert shut.held is None and shut.is_over and not shut.succeeded


def test_the_intervals():
    figures = summarise([Played(index < 81, np.zeros((60 + index % 2 * 30, 8))) for index in range(263)])
    assert figures["success_interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe (1998), example 1
    assert figures["seconds_interval"] == pytest.approx([4.7685, 5.2068], abs=1e-4)
    assert summarise([Played(False, np.zeros((96, 8)))])["seconds_to_finish"] is None


@pytest.mark.slow
def test_the_command_on_its_own_server_and_on_another(demo, tmp_path):
    for video, url in ((tmp_path / "own.gif", []), (tmp_path / "new/other.mp4", [demo.url])):
        result = run_forked("demo", *url, "--episodes", 1, "--json", tmp_path / "f.json", "--video", video)
        assert result.returncode == 0 and "in 1 of 1 new scenes: 100% (95% interval: 21% to 100%)" in result.stdout
        assert json.loads((tmp_path / "f.json").read_text()) == summarise(demo.alone[:1])
        with av.open(video) as container:
            assert sum(1 for _ in container.decode(video=0)) > 50


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["URL", "--dtype", "fp8"], "--dtype is a setting of the server"),
        (["--video", "a.png"], "expected a name that ends in .gif or .mp4"),
        (["--episodes", "0"], "--episodes"),
        (["ftp://x"], "the URL is 'ftp://x'"),
        (["URL"], "is not the tabletop's; serve demo"),
    ],
)
@pytest.mark.slow
def test_the_command_refuses(serve, tmp_path, arguments, words):
    other = serve(ROOT / "tests/data/checkpoints/yam").url if arguments == ["URL"] else "ws://127.0.0.1:1"
    result = run_forked("demo", "--video", tmp_path / "a.gif", *(other if a == "URL" else a for a in arguments))
    assert result.returncode and words in result.stderr and "Traceback" not in result.stderr


def test_the_checkpoint_is_small():
    assert sum(file.stat().st_size for file in (ROOT / "models/dreamserve_dreamzero/demo").rglob("*")) < 5e6
