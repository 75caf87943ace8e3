"""Made-up requests that take a session through one window, for warm-up, dry runs and benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

from dreamserve.policy import Adapter, Arrays, BlockNeed, Policy, Request
from dreamserve.recipe import defaults
from dreamserve.robot import sample_observation


class WindowCall(NamedTuple):
    journal: Arrays
    request: Request
    need: BlockNeed


def walk_window(policy: Policy, adapter: Adapter, ranks: int, step: Callable[[WindowCall], Arrays]) -> list[WindowCall]:
    """Call `step` until the session's blocks have stopped growing. Returns the calls, in order."""
    calls: list[WindowCall] = []
    journal: Arrays = {}
    while not calls or calls[-1].need.kept:
        observation = sample_observation(policy.robots[adapter], seed=len(calls))
        request = Request(policy.prepare(observation, adapter), defaults(policy.recipe), adapter)
        call = WindowCall(journal, request, policy.blocks(journal, request, ranks))
        journal = step(call)
        calls.append(call)
        if len(calls) > 1 and call.need.total <= calls[-2].need.total:  # a sliding window, now run once while full
            break
    return calls
