"""Three LingBot-VA robots in episodes that outlast the cache and the pictures that the journal keeps."""

from functools import cache

import numpy as np

from tests.support.lingbot import QUICK, SMALL, TINY, sliding
from tests.support.servers import serving

CHUNKS = 19  # the journal first drops pictures in the commit before chunk 15
COMMIT_BYTES = 8 * 3 * (72 * 100 + 2 * 32 * 48 * 4)  # of its pictures, with the wrists' stretched to float32


def prediction(chunk):
    """Its place among an episode's messages. The reset or the commit that leads to it is the one before."""
    return 2 * chunk + 1


@cache
def messages(number):
    run = sliding()
    commits = [run.commits[0], *run.commits[1 + number :], *run.commits[1 : 1 + number]]
    leads = [run.reset | QUICK | {"prompt": f"Move cup {number}."}, *commits[: CHUNKS - 1]]
    return [message | {"session_id": f"arm {number}"} for lead in leads for message in (lead, run.prediction)]


@cache
def alone():
    """The blocks that one session needs, and each robot's actions when it has a server to itself."""
    with serving(TINY, embodiment=SMALL) as server:
        replies = [[*map(server.robot().ask, messages(number))][1::2] for number in range(3)]
        assert {reply["session"]["history"] for episode in replies for reply in episode[1:]} == {"kept"}
        for session in server.engine.sessions.table.in_memory.values():
            assert "pictures.2.0" not in session.last.journal.arrays and "latents.0" in session.last.journal.arrays
        blocks = server.engine.backend.runner.plan.footprint.window_blocks
    actions = [[reply["action"] for reply in episode] for episode in replies]
    assert len({action.tobytes() for episode in actions for action in episode}) == 3 * CHUNKS
    return blocks, actions


class Arm:
    """Sends each message until it has been answered, and checks each chunk bit for bit."""

    def __init__(self, number):
        self.number, self.answered, self.histories = number, 0, {}

    def connect(self, server):
        self.robot = server.robot()

    def play_through(self, place):
        while self.answered <= place:
            reply, (chunk, predicts) = self.robot.ask(messages(self.number)[self.answered]), divmod(self.answered, 2)
            if predicts:
                np.testing.assert_array_equal(reply["action"], alone()[1][self.number][chunk])
                assert reply["session"]["step"] == chunk + 1
                self.histories[chunk] = reply["session"]["history"]
            self.answered += 1


def take_turns(arms, chunks):
    for chunk in chunks:
        for arm in arms:
            arm.play_through(prediction(chunk))
