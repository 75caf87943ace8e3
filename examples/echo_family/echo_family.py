"""The smallest model family with a history: it steers a two-joint arm towards the mean of its window's poses.

Each step commits the pose as one block. A window is four steps.
"""

import hashlib

import numpy as np
import torch

from dreamserve.checkpoint import Checkpoint
from dreamserve.policy import (
    Adapter,
    Arrays,
    BlockNeed,
    Footprint,
    Lease,
    Model,
    ModelOptions,
    Outcome,
    Placement,
    Policy,
    Request,
)
from dreamserve.recipe import number
from dreamserve.robot import ActionField, Camera, Observation, Robot, StateField

WINDOW, HORIZON = 4, 8
ROBOT = Robot(
    name="two_joints",
    cameras=(Camera("camera", height=48, width=64),),
    state=(StateField("joints", low=(-1, -1), high=(1, 1)),),
    actions=(ActionField("joints", width=2, state_key="joints"),),
    horizon=HORIZON,
    fps=10,
)


class EchoPolicy(Policy):
    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.robots = {None: ROBOT}
        self.recipe = {"speed": number(1.0, low=0, high=2)}
        self._gain = checkpoint.json("config.json")["gain"]

    def footprint(self, placement: Placement) -> Footprint:
        return Footprint(
            weight_bytes=0,
            working_bytes=1 << 20,
            layers=1,
            block_tokens=1,
            width=2,
            window_blocks=WINDOW,
            resting_blocks=WINDOW - 1,
        )

    def prepare(self, observation: Observation, adapter: Adapter) -> Arrays:
        return {"pose": observation.state["joints"]}

    def blocks(self, journal: Arrays, request: Request, ranks: int) -> BlockNeed:
        past = len(journal.get("poses", ()))
        return BlockNeed(total=past + 1, reused=past, kept=(past + 1) % WINDOW)

    def load(self, placement: Placement) -> Model:
        return EchoModel(self._gain, placement)


class EchoModel(Model):
    def __init__(self, gain: float, placement: Placement) -> None:
        self._gain = gain
        self.identities = {None: hashlib.sha256(f"echo {gain} {placement.dtype}".encode()).hexdigest()}

    def step(self, journal: Arrays, request: Request, lease: Lease) -> Outcome:
        pose, pool = request.inputs["pose"], lease.keys[0]
        poses = np.stack([*journal.get("poses", ()), pose])
        if not lease.filled:
            with lease.stage("rebuild"):
                for block, earlier in zip(lease.blocks, poses[:-1], strict=False):
                    pool[block].copy_(torch.tensor(earlier))
        with lease.stage("commit"):
            pool[lease.blocks[-1]].copy_(torch.tensor(pose))
        mean = torch.cat([pool[block] for block in lease.blocks]).float().mean(0).cpu().numpy()

        progress = np.linspace(0, self._gain * request.sampling["speed"], HORIZON)[:, None]
        kept = {"poses": poses} if len(poses) < WINDOW else {}
        return Outcome(kept, actions=pose + progress * (mean - pose), context_frames=len(poses))
