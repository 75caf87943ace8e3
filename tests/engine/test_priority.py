"""A step of high priority goes first, and interrupts a normal one, which loses nothing but time."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.robots import PATIENCE
from tests.support.servers import Gate, wait_for


def waiting(server):
    return server.status()["waiting_by_priority"]


def test_high_priority_goes_first_by_its_key_or_its_url(serve, chunks):
    server, quick = serve(steps="0"), chunks.requests[0]
    gate, first = Gate(server), server.robot()
    gate.hold(first, quick)
    queued = {"normal": ("", {}), "key": ("", {"priority": "high"}), "url": ("/?priority=high", {})}
    queued["the key over the url"] = "/?priority=high", {"priority": "normal"}
    robots = {}
    for name, (path, keys) in queued.items():
        robots[name] = server.robot(path)
        robots[name].send(quick | keys | {"session_id": name})
        wait_for(lambda: server.status()["queue"]["waiting"] == len(robots))
    assert waiting(server) == {"normal": 2, "high": 2}
    gate.open()
    waits = {name: robot.receive()["server_timing"]["queue_ms"] for name, robot in robots.items()}
    served = [session["id"] for session in reversed(server.json("/v1/sessions")["sessions"])]
    assert served[1:] == ["key", "url", "normal", "the key over the url"]
    assert waits["normal"] > waits["key"] > first.receive()["server_timing"]["queue_ms"] >= 0
    metrics = server.http("/metrics")[1].decode()
    assert 'dreamserve_priority_wait_seconds_count{priority="high"} 2.0' in metrics


class Pause:
    """Holds the next step at one of its yield points."""

    def __init__(self, server):
        self._model = server.engine.backend.runner.model
        self._step, self._model.step = self._model.step, self._paused
        self.at, self.reached, self.go_on = None, threading.Event(), threading.Event()

    def hold(self, robot, request, at):
        self.at = at
        self.reached.clear(), self.go_on.clear()
        robot.send(request)
        assert self.reached.wait(PATIENCE)

    def _paused(self, journal, request, lease):
        at, self.at, points = self.at, None, itertools.count()

        def yield_point():
            if next(points) == at:
                self.reached.set()
                assert self.go_on.wait(PATIENCE)
            lease.yield_point()

        return self._step(journal, request, replace(lease, yield_point=yield_point))


@pytest.mark.parametrize("kv_blocks", [14, 28])
def test_an_interrupted_step_runs_again_with_the_same_bits(serve, droid, chunks, kv_blocks):
    with droid.robot() as robot:
        alone = [robot.ask(request)["actions"] for request in chunks.requests[:4]]
    server = serve(kv_blocks=kv_blocks)
    pause, evaluation, arm, histories = Pause(server), server.robot(), server.robot("/?priority=high"), []
    for call, at in enumerate([0, 9, 2, 1]):  # before the VAE; the last pass; the first; the commit
        pause.hold(evaluation, chunks.requests[call], at)
        arm.send(chunks.requests[call])
        wait_for(lambda: waiting(server)["high"])
        pause.go_on.set()
        replies = arm.receive(), evaluation.receive()
        for reply in replies:
            np.testing.assert_array_equal(reply["actions"], alone[call])
            assert reply["session"]["step"] == call + 1
        assert replies[1]["server_timing"]["queue_ms"] > replies[0]["server_timing"]["infer_ms"]
        histories.append(replies[1]["session"]["history"])
    assert server.status()["interruptions"] == 4 and server.blocks_held() == 0
    assert b"dreamserve_interruptions_total 4.0" in server.http("/metrics")[1]
    assert ("rebuilt" in histories) == (kv_blocks == 14)  # with room, it keeps its blocks


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_step_never_interrupts_its_equal(serve, chunks, priority):
    server = serve(steps="0")
    pause, first, second = Pause(server), server.robot(), server.robot()
    pause.hold(first, chunks.requests[0] | {"priority": priority}, at=1)
    second.send(chunks.requests[0] | {"priority": priority})
    wait_for(lambda: waiting(server)[priority])
    pause.go_on.set()
    first.receive(), second.receive()
    assert server.status()["interruptions"] == 0


@pytest.mark.real_model
def test_the_host_waits_for_the_device_between_passes_only_once_high_priority_is_in_use(serve, chunks, monkeypatch):
    server, waits = serve(steps="0,1"), []
    model = server.engine.backend.runner.model
    step = model.step

    def counted(*given):
        with monkeypatch.context() as patch:
            waits.append(0)
            patch.setattr(server.engine.backend.runner, "probe", lambda: waits.append(waits.pop() + 1))
            return step(*given)

    model.step = counted
    for priority in ("normal", "high", "normal"):
        server.robot().ask(chunks.requests[0] | {"priority": priority})
    assert waits == [0, 0, 4]  # before the VAE, the commit and two passes
