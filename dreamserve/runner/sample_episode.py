"""Made-up requests that take a session through its window, for warm-up, dry runs and benchmarks."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dreamserve.policy import Adapter, Arrays, BlockNeed, Policy, Request
from dreamserve.recipe import defaults
from dreamserve.robot import sample_observation
from dreamserve.runner.blocks import block_need


class SampleStep(NamedTuple):
    journal: Arrays
    request: Request
    need: BlockNeed


def walk_window(
    policy: Policy, adapter: Adapter, ranks: int, run: Callable[[SampleStep], Arrays], quick: bool = False
) -> list[SampleStep]:
    """Run steps until the window ends, or, if it slides, until it holds nothing of the steps that filled it.

    A long window goes only two steps past filling. With `quick`, all its steps but the last use `quick_sampling`.
    """
    journal: Arrays = {}
    steps, filled_after, most_blocks = list[SampleStep](), 0, 0
    while not steps or (
        steps[-1].need.kept and len(steps) <= filled_after + (1 if policy.long_window else filled_after)
    ):
        inputs = policy.prepare(sample_observation(policy.robots[adapter], len(steps)), adapter)
        request = Request(inputs, defaults(policy.recipe), adapter)
        need = block_need(policy, journal, request, ranks)
        if need.total > most_blocks:
            filled_after, most_blocks = len(steps) + 1, need.total
        if quick and policy.long_window and len(steps) <= filled_after:
            request = replace(request, sampling={**request.sampling, **policy.quick_sampling})
        steps.append(SampleStep(journal, request, need))
        journal = run(steps[-1])
    return steps
