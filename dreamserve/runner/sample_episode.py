"""Made-up requests that take a session through its window, for warm-up, dry runs and benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

from dreamserve.policy import Adapter, Arrays, BlockNeed, Policy, Request
from dreamserve.recipe import defaults
from dreamserve.robot import sample_observation
from dreamserve.runner.blocks import block_need


class SampleStep(NamedTuple):
    journal: Arrays
    request: Request
    need: BlockNeed


def walk_window(policy: Policy, adapter: Adapter, ranks: int, run: Callable[[SampleStep], Arrays]) -> list[SampleStep]:
    """Run steps until the window ends, or, if it slides, until it holds nothing of the steps that filled it."""
    steps: list[SampleStep] = []
    journal: Arrays = {}
    filled_after = most_blocks = 0
    while not steps or (steps[-1].need.kept and len(steps) <= 2 * filled_after):
        observation = sample_observation(policy.robots[adapter], seed=len(steps))
        request = Request(policy.prepare(observation, adapter), defaults(policy.recipe), adapter)
        step = SampleStep(journal, request, block_need(policy, journal, request, ranks))
        journal = run(step)
        steps.append(step)
        if step.need.total > most_blocks:
            filled_after, most_blocks = len(steps), step.need.total
    return steps
