"""Warm-up: compiles what will run, and is the self-test on the user's own hardware."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch

from dreamserve.errors import CompileError, StartupError, StepError
from dreamserve.policy import Adapter, Arrays
from dreamserve.runner.plan import Plan
from dreamserve.runner.runner import Runner
from dreamserve.runner.sample_episode import WindowCall, walk_window
from dreamserve.step import Reply
from dreamserve.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmupTimings:
    step_seconds: float  # a window's longest call, with its rebuild
    rebuild_seconds_per_block: float
    offloaded: bool  # part of the model runs on the host, which can take minutes over a new input

    def timeout(self, chosen: float | None) -> float:
        """How long until a step counts as hung. A request may ask for twice the steps, a new prompt and a video."""
        return chosen or max(600 if self.offloaded else 60, 20 * self.step_seconds)


def warm_up(runner: Runner) -> WarmupTimings:
    log.info("warming up%s", ", which compiles the model the first time" if runner.plan.placement.compile else "")
    try:
        return _self_test(runner)
    except CompileError as error:
        log.warning("compilation failed (%s); serving in eager mode, which is slower", error)
    if runner.second_rank:
        runner.second_rank = runner.second_rank.restarted_eagerly(runner.plan)
    return _self_test(runner)


def _self_test(runner: Runner) -> WarmupTimings:
    on_gpu = runner.plan.placement.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        all_timings = [_run_window(runner, adapter, on_gpu) for adapter in runner.policy.robots]
    except StepError as error:
        raise StartupError(f"the warm-up failed: {error}") from error
    if on_gpu:
        check_peak_memory(runner.plan, torch.cuda.max_memory_reserved() - runner.reserved_by_others)
    return max(all_timings, key=lambda timings: timings.step_seconds)


def _run_window(runner: Runner, adapter: Adapter, with_video: bool) -> WarmupTimings:
    # The highest ids, where an index that overflows would show.
    blocks = range(runner.pool.total - runner.plan.footprint.window_blocks, runner.pool.total)
    replies: list[Reply] = []

    def step(call: WindowCall, filled: bool = True) -> Arrays:
        arrays, reply = runner.execute(call.journal, call.request, blocks[: call.need.total], filled)
        replies.append(reply)
        return arrays

    last = walk_window(runner.policy, adapter, runner.plan.placement.ranks, step)[-1]
    kept = replies[-1]
    for sampling in runner.policy.warm_up_sampling if runner.plan.placement.compile else ():
        step(last._replace(request=replace(last.request, sampling={**last.request.sampling, **sampling})))
    with torch.inference_mode():
        runner.kv_cache.fill(blocks, float("nan"))  # a rebuild that reads what it has not written cannot pass
    if with_video and "return_video" in runner.policy.supports:  # the decoder counts towards the peak
        last = last._replace(request=replace(last.request, return_video=True))
    step(last, filled=False)

    rebuilt = replies[-1]
    if not np.array_equal(kept.actions, rebuilt.actions):
        difference = np.abs(kept.actions - rebuilt.actions).max()
        raise StartupError(
            f"the warm-up failed: a rebuilt session's actions differ from a kept one's by {difference:.2g}, so a "
            "kernel on this device is not deterministic; try --compile false"
        )
    return WarmupTimings(
        rebuilt.seconds, rebuilt.stages.get("rebuild", 0) / max(last.need.reused, 1), runner.plan.placement.offload
    )


def check_peak_memory(plan: Plan, reserved_bytes: int) -> None:
    """By what the allocator took from the device, which is more than the tensors that it handed out."""
    pool_bytes = plan.pool_blocks * plan.block_bytes
    used = reserved_bytes - plan.weight_bytes - pool_bytes
    excess = f"a step took {format_bytes(used)}, more than the reserve of {format_bytes(plan.step_bytes)}"
    if used > plan.step_bytes + plan.room_bytes - pool_bytes:
        raise StartupError(f"the warm-up failed: {excess}; lower --kv-blocks from {plan.pool_blocks}")
    if used > plan.step_bytes:
        log.warning("%s, though the memory that the pool leaves unused covers it", excess)
