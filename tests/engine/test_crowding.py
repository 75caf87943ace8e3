"""One robot more than the pool holds, through the socket."""

import time

import pytest

from dreamserve_client import RemotePolicy
from tests.support.hashing import HashModel
from tests.support.lingbot import SMALL, TINY, lingbot_at


def in_turns(server, chunks, robots, rounds):
    """Each reply's history. Their actions must be those that they would get alone."""
    sockets, histories = [server.robot() for _ in range(robots)], []
    for call in range(rounds):
        for number, robot in enumerate(sockets):
            reply = robot.ask(chunks.requests[call % 4] | {"session_id": f"robot {number}, window {call // 4}"})
            chunks.check(call % 4, reply["actions"])
            histories.append(reply["session"]["history"])
    return histories


@pytest.mark.parametrize("robots", [4, 5, 7])
def test_an_extra_robot_costs_its_own_share(serve, chunks, robots):
    histories = in_turns(serve(kv_blocks=44), chunks, robots, 4)
    assert (robots > 4) <= histories.count("rebuilt") <= (robots > 4) * 4 * (robots - 4 + 1)


@pytest.mark.slow
def test_five_lingbots_on_a_pool_for_four(serve):
    layout = serve(TINY, embodiment=SMALL, kv_blocks=200).engine.policy.layout.blocks(99)
    server = serve(TINY, embodiment=SMALL, kv_blocks=layout.total + 3 * layout.kept)
    with RemotePolicy(server.url) as policy:
        for step in range(16 + 32 * 7):
            rows = {policy.select_action(lingbot_at(step) | {"env_id": env}).tobytes() for env in range(5)}
            assert len(rows) == 1
    steps = server.status()["steps"]
    assert (steps["new"], steps["kept"] + steps["rebuilt"]) == (5, 35) and 5 <= steps["rebuilt"] <= 40 * 2 / 5


def test_the_log_and_the_status_say_when_rebuilds_cost_much(serve, chunks, monkeypatch, caplog):
    server = serve(kv_blocks=14)
    in_turns(server, chunks, 1, 24)
    assert server.status()["crowding"] is None

    def slowly(model, lease, latents, frames, commit=HashModel.commit):
        time.sleep(0.05 * (not lease.filled and frames[0] == 0))
        commit(model, lease, latents, frames)

    monkeypatch.setattr(HashModel, "commit", slowly)
    in_turns(server, chunks, 6, 4)
    advice = server.status()["crowding"]
    assert "than the 1 that the pool has room for" in advice and "raise --kv-blocks from 14" in advice
    assert "guidance_scale=1" in advice and caplog.text.count("rebuilds take") == 1
