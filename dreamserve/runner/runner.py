"""The owner of a device and its pool. It knows journals, never sessions."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dreamserve.errors import CompileError, DeviceLost, StartupError, StepError, one_line
from dreamserve.policy import Arrays, Policy, Request
from dreamserve.runner.blocks import BlockPool
from dreamserve.runner.kv_cache import KVCache
from dreamserve.runner.machine import use_device
from dreamserve.runner.plan import Plan
from dreamserve.runner.second_rank import SecondRank
from dreamserve.runner.stopwatch import Stopwatch
from dreamserve.step import Journal, Reply

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, policy: Policy, plan: Plan, second_rank: SecondRank | None = None) -> None:
        self.policy, self.plan, self.second_rank = policy, plan, second_rank
        self.pool = BlockPool(plan.pool_blocks)
        self._compiled = plan.placement.compile
        use_device(device := plan.placement.device)
        self.reserved_by_others = torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
        if second_rank:
            second_rank.load(plan)
        with torch.inference_mode():
            self.model = policy.load(plan.placement)
            self.kv_cache = KVCache(plan.footprint, plan.placement, plan.pool_blocks)
        if getattr(self.model, "identities", {}).keys() != policy.robots.keys():
            raise StartupError(
                f"{type(self.model).__name__}.identities must have a digest for each of the policy's robots"
            )
        if second_rank and second_rank.identities() != self.model.identities:
            raise StartupError("the two devices loaded different weights; did the checkpoint change while it was read?")

    @property
    def runtime(self) -> dict[str, Any]:
        """What really runs, which after a failed compilation is not what was planned."""
        planned = {"device": self.plan.machine.name, "dtype": self.plan.precision}
        return planned | {"compile": self._compiled, **self.model.kernel_choices}

    def run(self, journal: Journal, request: Request, waiting: Sequence[str] = ()) -> tuple[Journal, Reply]:
        """One step. After StepError the session's blocks are free and the runner serves on; after DeviceLost, not."""
        if journal.identity != self.model.identities[request.adapter]:
            raise StepError("the session's journal was written by other weights")
        need = self.policy.blocks(journal.arrays, request, self.plan.placement.ranks)
        blocks, filled = self.pool.lease(journal.episode, journal.tag, need, waiting)
        try:
            arrays, reply = self.execute(journal.arrays, request, blocks, filled)
        except StepError as error:
            failure = str(error)
        except Exception as error:
            log.exception("a step failed")
            failure = f"the step failed: {one_line(error)}"
            if self.second_rank:  # the two ranks are now out of step
                raise DeviceLost(self.second_rank.problem() or failure) from None
        else:
            advanced = journal.followed_by(arrays)
            self.pool.settle(journal.episode, advanced.tag, need.kept)
            return advanced, reply
        # Outside the handler, where the traceback no longer holds the step's tensors.
        self.probe()
        self.pool.settle(journal.episode, journal.tag, keep=0)
        raise StepError(failure)

    def execute(self, arrays: Arrays, request: Request, blocks: Sequence[int], filled: bool) -> tuple[Arrays, Reply]:
        """A step on the given blocks, outside the accounting."""
        start = time.perf_counter()
        if self.second_rank:
            self.second_rank.step(arrays, request, blocks, filled)
        stopwatch = Stopwatch(self.plan.placement.device)
        try:
            with torch.inference_mode():
                outcome = self.model.step(arrays, request, self.kv_cache.lease(blocks, filled, stopwatch.stage))
        except CompileError:
            self._compiled = False
            raise
        stages = stopwatch.read()
        seconds = time.perf_counter() - start

        robot, actions = self.policy.robots[request.adapter], np.asarray(outcome.actions, np.float32)
        if actions.shape != (expected := (robot.horizon, len(robot.action_columns))):
            raise StepError(f"the model's actions have shape {actions.shape}, not {expected}; none were sent")
        if not np.isfinite(actions).all():
            raise StepError("the model's actions are not finite; none were sent")
        return outcome.journal, Reply(actions, outcome.context_frames, not filled, seconds, stages, outcome.video)

    def probe(self) -> None:
        """Wait until the device has finished its work, and raise DeviceLost unless it can do more."""
        try:
            self.kv_cache.keys[0][0, 0, 0].item()
        except Exception as error:
            raise DeviceLost(f"the device is lost: {one_line(error)}") from None

    def close(self) -> None:
        if self.second_rank:
            self.second_rank.stop()
