"""Notices a camera that has frozen, so that the arm does not go on blind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dreamserve_client.errors import UnsafeAction
from dreamserve_client.limits import arm_ranges
from dreamserve_client.robot import Robot

# Of a column's range in training, and in its units. A smaller motion may change no pixel of a simulator's picture.
_MOVED_FRACTION, _MOVED_AT_LEAST = 0.002, 0.01


@dataclass
class _Shown:
    frame: np.ndarray
    pose: np.ndarray  # when the frame first came
    is_live: bool  # it differs from an earlier one, so it is no placeholder for a missing camera
    repeats: int = 0


class CameraWatch:
    def __init__(self, robot: Robot) -> None:
        self._robot, self._shown = robot, dict[str, _Shown]()
        self._moved = np.fmax(_MOVED_FRACTION * arm_ranges(robot), _MOVED_AT_LEAST)  # few cameras see the fingers

    def check(self, observation: Mapping[str, Any], pose: np.ndarray) -> None:
        """Call it once for each control step."""
        for camera in (camera.key for camera in self._robot.cameras if camera.key in observation):
            shown = self._shown.get(camera)
            if shown is None or not np.array_equal(shown.frame, observation[camera]):
                self._shown[camera] = _Shown(observation[camera], pose, is_live=shown is not None)
                continue
            shown.repeats += 1
            if shown.is_live and shown.repeats >= self._robot.horizon and (abs(pose - shown.pose) > self._moved).any():
                raise UnsafeAction(
                    f"{camera!r} has given the same picture for {shown.repeats} control steps while the arm moved; "
                    "check its cable and its driver"
                )
