"""Robots that take turns on a runner."""

from dreamserve.protocol.step import Journal
from tests.support.checkpoints import prepare, run_step


def take_turns(runner, episodes):
    """Each robot's actions."""
    journals = [Journal(runner.model.identities[None]) for _ in episodes]
    actions = [[] for _ in episodes]
    for requests in zip(*episodes, strict=True):
        for robot, request in enumerate(requests):
            result = run_step(runner, journals[robot], prepare(runner.policy, request))
            assert result.history == "kept"
            journals[robot] = result.journal
            actions[robot].append(result.actions)
    return actions
