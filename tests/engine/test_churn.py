"""Sessions cannot exhaust the pool, with the shipped cap on their count. To run these on real weights:

pytest tests/engine/test_churn.py --model GEAR-Dreams/DreamZero-DROID --device cuda
"""

import subprocess
import sys

import numpy as np
import pytest

from dreamserve.config import Config
from dreamserve.runner.blocks import BlockPool
from tests.support.episodes import ROOT, episode
from tests.support.hashing import HASH
from tests.support.robots import ServerSaid
from tests.support.servers import serving, wait_for

PATIENCE = 4 * 3600  # enough for a download
CAP = Config().max_sessions
REQUESTS = episode("chunks").requests
QUICK = REQUESTS[0] | {"sampling_params": {"steps": [0]}}  # takes as many blocks as any first call


@pytest.fixture(scope="module")
def one_window(request):
    model, device = request.config.getoption("model") or HASH, request.config.getoption("device") or "cpu"
    with serving(model, device=device, kv_blocks=14, patience=PATIENCE) as server:
        yield server


@pytest.fixture
def server(one_window):
    yield one_window
    one_window.clear()


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_shipped_example_eight_times(server):
    poses = []
    for _ in range(8):
        *steps, pose = run_example("droid_client.py", server.url)
        assert [line.partition(":")[0] for line in steps] == ["step 1 (new)", "step 2 (kept)", "step 3 (kept)"]
        poses.append(pose)  # the loop is closed, so each chunk's actions lead to it
        wait_for(lambda: server.status()["connections"] == 0)
        assert server.status()["pool"]["blocks_free"] == 14
    assert len(set(poses)) == 1


def test_the_churn_example(server):
    lines = run_example("session_churn.py", server.url, "--episodes", "4")
    assert [int(line.split()[2]) for line in lines] == [8, 2, 2, 2]


def test_a_hundred_abandoned_ids_on_one_socket(server):
    robot, before = server.robot(patience=PATIENCE), server.status()["evictions"]
    actions = [robot.ask(QUICK | {"session_id": f"abandoned {number}"})["actions"] for number in range(100)]
    assert all(np.array_equal(chunk, actions[0]) for chunk in actions)
    assert server.status()["evictions"] == {"capacity": before["capacity"] + 93, "count": before["count"]}
    assert robot.ask(QUICK | {"session_id": "abandoned 0"})["session"]["history"] == "rebuilt"


def test_the_control_without_capacity_eviction_runs_dry(server, monkeypatch):
    monkeypatch.setattr("dreamserve.runner.blocks.victims", lambda *_: [])
    robot = server.robot(patience=PATIENCE)
    for number in range(7):
        robot.ask(QUICK | {"session_id": f"control {number}"})
    with pytest.raises(ServerSaid, match="pool is exhausted"):
        robot.ask(QUICK | {"session_id": "control 7"})


def test_more_ids_than_the_cap(server, caplog):
    robot, before = server.robot(patience=PATIENCE), server.status()["evictions"]["count"]
    for number in range(CAP + 3):
        assert robot.ask(QUICK | {"session_id": f"many {number}"})["session"]["history"] == "new"
    assert server.status()["sessions"]["count"] == CAP == 256
    assert server.status()["evictions"]["count"] == before + 3
    sessions = [robot.ask(QUICK | {"session_id": f"many {number}"})["session"] for number in (3, 2)]
    assert [(session["history"], session["step"]) for session in sessions] == [("rebuilt", 2), ("lost", 1)]
    assert "'many 2' starts over" in caplog.text and "--max-sessions" in caplog.text


def test_eight_robots_on_one_window_get_the_bits_that_each_gets_alone(server):
    scripts = [
        [request | {"prompt": f"task {number}"} for request in REQUESTS[number % 4 :][:5]] for number in range(8)
    ]
    with server.robot(patience=PATIENCE) as robot:
        alone = [[robot.ask(request | {"session_id": n}) for request in script] for n, script in enumerate(scripts)]
    assert {reply["session"]["history"] for replies in alone for reply in replies} == {"new", "kept"}

    robots, rebuilt = [server.robot(patience=PATIENCE) for _ in scripts], 0
    for turn in range(5 + 3):  # they start at different turns, so that all places in the window meet
        calls = {number: turn - number % 4 for number in range(8) if 0 <= turn - number % 4 < 5}
        for number, call in calls.items():
            robots[number].send(scripts[number][call])
        for number, call in calls.items():
            reply = robots[number].receive()
            np.testing.assert_array_equal(reply["actions"], alone[number][call]["actions"])
            rebuilt += reply["session"]["history"] == "rebuilt"
    assert rebuilt >= 8


def test_a_step_that_overwrites_a_neighbours_block_is_noticed(serve, chunks, monkeypatch):
    """The control for all tests of this kind: here a step takes blocks for scratch that another session holds."""
    server, move = serve(kv_blocks=14), BlockPool.move_to_front
    first, second = server.robot(), server.robot()
    chunks.play(first, [0, 1, 2])
    monkeypatch.setattr(BlockPool, "move_to_front", lambda pool, *given: (move(pool, *given)[0], 5))
    chunks.play(second, [0])
    monkeypatch.setattr(BlockPool, "move_to_front", move)
    with pytest.raises(AssertionError, match="call 3 is off by"):
        chunks.play(first, [3])
