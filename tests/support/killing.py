"""Kills a server at random moments under a robot that retries, for the tests and for the soak."""

import os
import random
import signal
import threading

import numpy as np
from websockets.exceptions import ConnectionClosed

from tests.support.episodes import DROID, episode
from tests.support.robots import PATIENCE
from tests.support.servers import serve_process


def survive_kills(folder, kills, seed=0):
    """Returns how many steps were answered. Each must have the next number, and the recorded actions."""
    chunks, moments, answered, first_seen = episode("chunks"), random.Random(seed), 0, {}
    for life in range(kills + 1):
        with serve_process(DROID, "--state-dir", folder, "--device", "cpu") as server:
            robot, start = server.robot(), answered
            killer = threading.Timer(moments.uniform(0, 0.5), os.kill, (server.process.pid, signal.SIGKILL))
            try:
                while life < kills or answered < start + 2:
                    number, call = divmod(answered, len(chunks.requests))
                    reply = chunks.check(call, robot.ask(chunks.requests[call] | {"session_id": number}))
                    assert reply["session"]["step"] == call + 1 and reply["session"]["history"] != "lost"
                    np.testing.assert_array_equal(reply["actions"], first_seen.setdefault(call, reply["actions"]))
                    answered += 1
                    if answered == start + 1 and life < kills:
                        killer.start()
            except (ConnectionClosed, ConnectionError):
                assert life < kills and server.process.wait(PATIENCE) == -9
    return answered
