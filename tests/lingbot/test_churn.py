"""Sessions cannot exhaust a pool of one session's blocks. To run these at the released size, or on real weights:

pytest tests/lingbot/test_churn.py --model random-lingbot --device cuda
"""

import numpy as np
import pytest

from dreamserve.config import Config
from dreamserve.planning.machine import inspect_machine
from dreamserve.planning.plan import make_plan
from tests.support.checkpoints import open_model
from tests.support.lingbot import QUICK, SMALL, TINY, sliding
from tests.support.robots import ServerSaid
from tests.support.servers import make_config, serving

PATIENCE = 4 * 3600  # enough for a download
CAP, RUN = Config().max_sessions, sliding()  # the small robot has RoboTwin's cameras and chunks


@pytest.fixture(scope="module")
def one_window(request):
    model, device = request.config.getoption("model"), request.config.getoption("device") or "cpu"
    model, settings = model or TINY, {"embodiment": "robotwin" if model else SMALL, "device": device}
    plan = make_plan(open_model(model, **settings), make_config(model, **settings), inspect_machine((device,)))
    with serving(model, kv_blocks=plan.footprint.window_blocks, patience=PATIENCE, **settings) as server:
        yield server


@pytest.fixture
def server(one_window):
    yield one_window
    one_window.clear()


def test_episode_after_episode_on_one_socket_holds_one_session(server):
    ask = server.robot(patience=PATIENCE).ask
    episodes = [[RUN.predict(ask, chunk, **QUICK)["action"] for chunk in range(2)] for _ in range(8)]
    np.testing.assert_array_equal(episodes, [episodes[0]] * 8)
    assert server.status()["sessions"]["count"] == 1


def test_more_abandoned_ids_than_the_cap(server):
    robot, before = server.robot(patience=PATIENCE), server.status()["evictions"]
    actions = [RUN.predict(robot.ask, 0, session_id=number, **QUICK)["action"] for number in range(50)]
    np.testing.assert_array_equal(actions, [actions[0]] * 50)
    assert server.status()["evictions"]["capacity"] > before["capacity"]
    for number in range(50, CAP + 3):
        robot.ask(RUN.reset | {"session_id": number})
    assert server.status()["sessions"]["count"] == CAP
    assert server.status()["evictions"]["count"] == before["count"] + 3
    assert RUN.predict(robot.ask, 1, session_id=3)["session"]["history"] == "rebuilt"
    assert "history is lost" in robot.refused(RUN.commits[0] | {"session_id": 2})


def test_the_control_without_capacity_eviction_runs_dry(server, monkeypatch):
    monkeypatch.setattr("dreamserve.runner.blocks.victims", lambda *_: [])
    robot = server.robot(patience=PATIENCE)
    with pytest.raises(ServerSaid, match="pool is exhausted"):
        for number in range(50):
            RUN.predict(robot.ask, 0, session_id=f"control {number}", **QUICK)


def test_three_robots_get_the_bits_that_each_gets_alone(server):
    """At the released size, the pool holds two of them at their sixteenth chunk."""
    keys = [QUICK | {"prompt": f"task {number}"} for number in range(3)]
    chunks = 16 if server.engine.policy.embodiment.cached_chunks > 3 else 5
    with server.robot(patience=PATIENCE) as robot:
        alone = [[RUN.predict(robot.ask, chunk, **own)["action"] for chunk in range(chunks)] for own in keys]
    assert not np.array_equal(alone[0], alone[1])

    robots, rebuilt = [server.robot(patience=PATIENCE) for _ in keys], 0
    for chunk in range(chunks):
        for robot, own in zip(robots, keys, strict=True):
            robot.send((RUN.commits[chunk - 1] if chunk else RUN.reset) | own)
            robot.send(RUN.prediction)
        for robot, expected in zip(robots, alone, strict=True):
            _, reply = robot.receive(), robot.receive()
            np.testing.assert_array_equal(reply["action"], expected[chunk])
            rebuilt += reply["session"]["history"] == "rebuilt"
    assert rebuilt >= 3
