"""What a row of actions must satisfy before the arm gets it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Optional

import numpy as np
from numpy.typing import ArrayLike

from dreamserve_client.errors import UnsafeAction
from dreamserve_client.robot import Robot

Limit = Optional[ArrayLike]
# By default, "far" is a tenth of the range that a column's state had in training, and at least 0.1 for one that hardly
# moved. Nothing is far for a gripper: it is told to shut in one step, and stays apart from its target while it grasps.
_FAR_FRACTION, _FAR_AT_LEAST = 0.1, 0.1
_ROUNDING = 1 + 1e-4  # a pose in float32 may be a whole max_change behind, which by default is max_jump too
_GRIPPER = re.compile(r".*gripper.*|.*effector[^\[]*", re.I)  # an effector of several columns is a pose
# Of a column's range in training, and in its units. A smaller motion may change no pixel of a simulator's picture.
_MOVED_FRACTION, _MOVED_AT_LEAST = 0.002, 0.01


def arm_ranges(robot: Robot) -> np.ndarray:
    """(columns,): the width of each column's state in training. NaN where it has none, and inf for a gripper."""
    widths = robot.pose({state.key: np.subtract(state.high, state.low) for state in robot.state})
    return np.where([bool(_GRIPPER.fullmatch(column)) for column in robot.action_columns], np.inf, widths)


class Limits:
    """Every array is (columns,). In a pose, NaN marks a column that no state reports."""

    def __init__(self, robot: Robot, low: Limit, high: Limit, max_change: Limit, max_jump: Limit) -> None:
        self._columns, ranges = robot.action_columns, arm_ranges(robot)
        far = np.maximum(_FAR_FRACTION * ranges, _FAR_AT_LEAST)
        far[np.isnan(far)] = np.inf
        self._low = self._per_column("low", -np.inf if low is None else low)
        self._high = self._per_column("high", np.inf if high is None else high)
        self._max_change = self._per_column("max_change", far if max_change is None else max_change)
        self._max_jump = self._per_column("max_jump", far if max_jump is None else max_jump)
        for problem, wrong in (
            ("low is above high", self._low > self._high),
            ("max_change is not above 0", self._max_change <= 0),
            ("max_jump is not above 0", self._max_jump <= 0),
        ):
            if wrong.any():
                raise ValueError(f"{problem} for {self._columns[int(wrong.argmax())]}")
        accepted = max_jump is not None and np.isinf(self._max_jump).all()
        if not (accepted or any(field.state_key for field in robot.actions)):
            warnings.warn(
                f"no state of {robot.name} reports an action, so no row is compared with the arm's pose; "
                "give low, high and max_change, and max_jump=math.inf to accept that",
                RuntimeWarning,
                stacklevel=3,
            )

    def _per_column(self, name: str, given: ArrayLike) -> np.ndarray:
        try:
            values = np.array(given, np.float64)
            if values.shape in ((), (len(self._columns),)) and not np.isnan(values).any():
                return np.broadcast_to(values, len(self._columns))
        except (TypeError, ValueError):
            pass
        raise ValueError(f"{name} is {given!r}; expected a number, or one for each of {self._columns}")

    def check_jump(self, row: np.ndarray, pose: np.ndarray, where: str) -> None:
        """`where` begins a sentence about the row."""
        far = np.abs(row - pose) > _ROUNDING * self._max_jump
        if far.any():
            at = int(far.argmax())
            raise UnsafeAction(
                f"{where} {self._columns[at]} at {row[at]:.4g}, and the arm is at {pose[at]:.4g}; expected them within "
                f"max_jump, {self._max_jump[at]:.4g}. Check the units and the checkpoint, and that the arm follows its "
                "commands and has not been pushed"
            )

    def clip(self, row: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """`previous` is the last command, or the pose before the first."""
        low, high = np.fmax(self._low, previous - self._max_change), np.fmin(self._high, previous + self._max_change)
        if (low > high).any():
            at = int((low > high).argmax())
            raise UnsafeAction(
                f"the arm has {self._columns[at]} at {previous[at]:.4g}, more than max_change outside its limits of "
                f"{self._low[at]:.4g} to {self._high[at]:.4g}; move it inside them first"
            )
        return np.clip(row, low, high)


@dataclass
class _Shown:
    frame: np.ndarray
    pose: np.ndarray  # when the frame first came
    is_live: bool  # it differs from an earlier one, so it is no placeholder for a missing camera
    repeats: int = 0


class CameraWatch:
    """Notices a camera that has frozen, so that the arm does not go on blind."""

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
