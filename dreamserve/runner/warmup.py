"""Warm-up: compiles what will run, and is the self-test on the user's own hardware."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dreamserve.errors import CompileError, StartupError, StepError, format_bytes
from dreamserve.planning.plan import Plan
from dreamserve.policy import Adapter, Arrays, BlockNeed, Policy, Request
from dreamserve.protocol.step import Chunk, Journal, storable
from dreamserve.recipe import defaults
from dreamserve.robot import sample_observation
from dreamserve.runner.blocks import block_need
from dreamserve.runner.runner import Runner, WarmupTimings

log = logging.getLogger(__name__)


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


def warm_up(runner: Runner, durable: bool = False) -> WarmupTimings:
    """`durable`: journals will be saved."""
    log.info("warming up%s", ", which compiles the model the first time" if runner.plan.placement.compile else "")
    try:
        return _self_test(runner, durable)
    except CompileError as error:
        log.warning("compilation failed (%s); serving in eager mode, which is slower", error)
    if runner.second_rank:
        runner.second_rank = runner.second_rank.restarted_eagerly(runner.plan)
    return _self_test(runner, durable)


def _self_test(runner: Runner, durable: bool) -> WarmupTimings:
    on_gpu = runner.plan.placement.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        if runner.second_rank is None:
            runner.capture_graphs()
        all_timings = [_run_window(runner, adapter, durable, on_gpu) for adapter in runner.policy.robots]
    except StepError as error:
        raise StartupError(f"the warm-up failed: {error}") from error
    if on_gpu:
        check_peak_memory(runner.plan, torch.cuda.max_memory_reserved() - runner.reserved_by_others)
    return max(all_timings, key=lambda timings: timings.step_seconds)


def _run_window(runner: Runner, adapter: Adapter, durable: bool, with_video: bool) -> WarmupTimings:
    policy, placement, window = runner.policy, runner.plan.placement, runner.plan.footprint.window_blocks
    first = 0 if runner.plan.footprint.contiguous else runner.pool.total - window  # high, where an overflow would show
    blocks = range(first, first + window)
    kept: list[Chunk] = []

    def run(step: SampleStep, filled: bool = True, **changes: Any) -> Chunk:
        if step.need.total > window:
            raise StepError(f"a step needs {step.need.total} blocks, and the footprint's window has {window}")
        if runner.plan.footprint.contiguous and step.need.total == step.need.reused:
            raise StepError("a step with contiguous blocks must hold more than it reuses")
        if not filled:
            runner.kv_cache.fill(blocks, float("nan"))  # so that a rebuild which reads what it has not written fails
        # The two that are compared also differ in whether they have scratch blocks.
        lease = runner.kv_cache.lease(blocks[: step.need.total], filled, None if filled else 0)
        return runner.execute(Journal("", step.journal), replace(step.request, **changes), lease)

    def advance(step: SampleStep) -> Arrays:
        if runner.plan.footprint.contiguous and step.need.reused and runner.pool.total > window:
            # To the highest block and back, as when robots take turns. The comparison with a rebuild then checks it.
            runner.kv_cache.move([(0, runner.pool.total - 1)])
            runner.kv_cache.fill(range(1), float("nan"))
            runner.kv_cache.move([(runner.pool.total - 1, 0)])
        kept.append(run(step))
        if durable:
            storable(kept[-1].journal.arrays)
        return kept[-1].journal.arrays

    steps = walk_window(policy, adapter, placement.ranks, advance, quick=True)
    for sampling in policy.warm_up_sampling if placement.compile else ():
        other = replace(steps[-1].request, sampling={**steps[-1].request.sampling, **sampling})
        need = block_need(policy, steps[-1].journal, other, placement.ranks)
        run(SampleStep(steps[-1].journal, other, need), filled=False)  # its blocks may have another layout

    # Every step from the one that fills the window: that is the last, unless the window slides.
    full = -1 if policy.long_window else max(range(len(steps)), key=lambda index: steps[index].need.total)
    for step, expected in zip(steps[full:], kept[full:], strict=True):
        # The video's decoder counts towards the peak.
        rebuilt = run(step, filled=False, return_video=with_video and "return_video" in policy.supports)
        if not np.array_equal(expected.actions, rebuilt.actions):
            raise StartupError(
                f"the warm-up failed: a rebuilt session's actions differ from a kept one's by "
                f"{np.abs(expected.actions - rebuilt.actions).max():.2g}, so the model's rebuild is wrong, or a kernel "
                "on this device is not deterministic; try --compile false"
            )
    per_cost = rebuilt.stages.get("rebuild", 0) / (step.need.rebuild_cost or 1)
    longest = max(step.need.rebuild_cost for step in steps)
    return WarmupTimings(rebuilt.infer_ms / 1000, per_cost, offloaded=placement.offload, rebuild_cost=longest)


def check_peak_memory(plan: Plan, reserved_bytes: int) -> None:
    """By what the allocator took from the device, which is more than the tensors that it handed out."""
    pool_bytes = plan.pool_blocks * plan.block_bytes
    used = reserved_bytes - plan.weight_bytes - pool_bytes
    excess = f"a step took {format_bytes(used)}, more than the reserve of {format_bytes(plan.step_bytes)}"
    if used > plan.step_bytes + plan.room_bytes - pool_bytes:
        raise StartupError(f"the warm-up failed: {excess}; lower --kv-blocks from {plan.pool_blocks}")
    if used > plan.step_bytes:
        log.warning("%s, though the memory that the pool leaves unused covers it", excess)
