"""dreamserve's control loop, a step at a time, inside LeRobot's."""

import atexit
import inspect
import json
import math
import os
from typing import Any, Self

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.rollout.configs import RolloutConfig
from lerobot.rollout.context import RolloutContext
from torch import Tensor

from dreamserve_client import RemotePolicy
from dreamserve_client.episode import ControlLoop, control_rate
from dreamserve_client.limits import Limits
from dreamserve_client.robot import Robot
from lerobot_policy_dreamserve.configuration_dreamserve import DreamserveConfig, cannot_train
from lerobot_policy_dreamserve.wiring import Wiring


class DreamservePolicy(PreTrainedPolicy):
    config_class, name = DreamserveConfig, "dreamserve"
    get_optim_params = forward = predict_action_chunk = cannot_train

    def __init__(self, config: DreamserveConfig, **_: Any) -> None:
        super().__init__(config)
        self._rollout = rollout = _from_the_callers(RolloutConfig)
        if rollout.inference.type != "sync":
            raise ValueError(
                "dreamserve needs --inference.type=sync; to keep the arm moving, set --policy.overlap=true"
            )
        if rollout.rename_map:
            raise ValueError("dreamserve takes the cameras' names in --policy.map, and not in --rename_map")
        self._remote = RemotePolicy(config.url, os.environ.get("DREAMSERVE_API_KEY"), priority="high")
        atexit.register(self._remote.close)
        self._read_robot()
        self._loop: ControlLoop | None = None

    @classmethod
    def from_pretrained(cls, *_: Any, config: DreamserveConfig, **__: Any) -> Self:
        return cls(config)

    def reset(self) -> None:
        self._loop = None
        self._remote.reset()

    drop_queued_actions = reset  # the task has changed

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        self._batch, self._has_observed = batch, False
        try:
            self._loop = self._loop or self._start_episode(_from_the_callers(RolloutContext))
            self._loop.observe()
            self._loop.command()
        except BaseException:  # which a second Ctrl-C is
            self._rollout.return_to_initial_position = False  # an arm that has been stopped gets no further command
            raise
        if self._context.runtime.shutdown_event.is_set():  # LeRobot only notes a first Ctrl-C, and would send this row
            raise KeyboardInterrupt
        return torch.tensor(self._wiring.for_the_motors(self._command), dtype=torch.float32)[None]

    def observe(self) -> dict[str, Any]:
        """The loop looks a second time after it has waited for a chunk. The batch's pose is then out of date."""
        frames = {
            key: (self._batch[name][0].permute(1, 2, 0) * 255).round().byte().cpu().numpy()
            for key, name in self._wiring.cameras.items()
            if name
        }
        reported, self._has_observed = self._read_motors() if self._has_observed else self._reported(), True
        return frames | self._wiring.read_state(reported)

    def act(self, row: np.ndarray) -> None:
        self._command = row

    def _reported(self) -> np.ndarray:
        return self._batch.get("observation.state", torch.zeros(1, 0))[0].cpu().numpy()

    def _read_motors(self) -> np.ndarray:
        context = self._context
        seen = context.processors.robot_observation_processor(context.hardware.robot_wrapper.get_observation())
        return np.array([seen[name] for name in self._wiring.sensors], np.float32)

    def _read_robot(self) -> Robot:
        robot, rollout = Robot.from_description(self._remote.robot), self._rollout
        fps = control_rate(robot, self.config.fps, "--policy.fps")
        if not all(math.isclose(rate, fps) for rate in (rollout.fps, (rollout.dataset or rollout).fps)):
            also = f" and --dataset.fps={fps:g}" if rollout.dataset else ""
            raise ValueError(f"{robot.name} was trained at {fps:g} control steps a second; pass --fps={fps:g}{also}")
        return robot

    def _start_episode(self, context: RolloutContext) -> ControlLoop:
        config, data, self._context = self.config, context.data, context
        if data.ordered_action_keys != data.dataset_features["action"]["names"]:
            raise ValueError("LeRobot would send the actions in another order than it records them in")
        self._wiring = wiring = Wiring(self._read_robot(), data.dataset_features, config.map)
        wiring.check_units(self._reported(), getattr(self._rollout.robot, "use_degrees", None))
        if data.dataset is not None and not (file := data.dataset.root / "meta/modality.json").exists():
            file.write_text(json.dumps(wiring.modalities(), indent=2) + "\n")
        given = (config.low, config.high, config.max_change, config.max_jump)
        limits = Limits(wiring.robot, *(limit and np.squeeze(limit) for limit in given))
        return ControlLoop(
            self._remote, self, wiring.robot, self._batch["task"], config.overlap, limits, config.max_wait, config.fps
        )


def _from_the_callers(kind: type) -> Any:
    """LeRobot tells a policy neither the motors' names nor the rate, and without them it could only guess."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in frame.f_locals.values():
            if isinstance(value, kind):
                return value
    cannot_train()
