"""Which of a LeRobot robot's cameras and motors is which of the model's. Only names decide, never order."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dreamserve_client.limits import arm_ranges
from dreamserve_client.robot import Robot, StateField

_IMAGES, _LEFT_OUT = "observation.images.", "none"
_OF_A_CAMERA = (_IMAGES, "video.")
_MARGIN = 0.25  # of a column's range in training: how far outside it an episode may start


def _short(key: str) -> str:
    return re.sub(r"^(observation/|observation\.images\.|video\.|state\.)|\.pos$", "", key)


class Wiring:
    def __init__(self, robot: Robot, features: Mapping[str, Any], given: Mapping[str, str]) -> None:
        """`features` are those of LeRobot's dataset, and `given` is --policy.map."""
        self._served, named = robot, {*map(_short, given)}
        # A camera and a motor may share a name, and then the camera is given by its whole key.
        others = {_short(name): value for name, value in given.items() if not name.startswith(_OF_A_CAMERA)}
        for_cameras = others | {_short(name): value for name, value in given.items() if name.startswith(_OF_A_CAMERA)}
        self._asked, self._missing = set[str](), list[str]()
        self._motors, self.sensors = (features.get(f, {}).get("names", []) for f in ("action", "observation.state"))
        cameras = [name for name in features if name.startswith(_IMAGES)]

        # The model's keys may count cameras from 0, and their aliases from 1. The first camera tells which.
        by_key = _short(robot.cameras[0].key) in {*map(_short, cameras), *named}
        self.cameras: dict[str, str | None] = {}
        for camera in robot.cameras:
            name = _short(camera.key if by_key else (*camera.aliases, camera.key)[0])
            if camera.optional and for_cameras.get(name) == _LEFT_OUT:
                self.cameras[camera.key] = None
                self._asked.add(name)
            elif found := self._find(name, 1, cameras, for_cameras):
                self.cameras[camera.key] = cameras[found[0]]
        self._actions = {f.name: self._find(f.name, f.width, self._motors, others) for f in robot.actions}
        self._columns = [index for indices in self._actions.values() for index in indices]
        reports = {field.state_key: field.name for field in robot.actions}
        self._state = {s.key: self._find(reports.get(s.key, s.key), s.width, self.sensors, others) for s in robot.state}

        problems = [f"the robot has nothing for {name}" for name in dict.fromkeys(self._missing)]
        problems += [f"the model has no {name!r}, which --policy.map names" for name in named - self._asked]
        if not problems and sorted(self._columns) != list(range(len(self._motors))):
            problems = [
                f"the model drives {[self._motors[index] for index in self._columns]}; expected each motor once"
            ]
        if problems:
            raise ValueError(
                f"this robot does not fit the model's, {robot.name}: {'; '.join(problems)}. It has the cameras "
                f"{[*map(_short, cameras)]} and the motors {[*map(_short, self._motors)]}. Name them as in "
                "--policy.map='{MODEL_CAMERA: CAMERA, MODEL_ACTION: \"MOTOR,MOTOR\"}'"
            )
        self.robot = self._with_poses(robot)

    def read_state(self, reported: np.ndarray) -> dict[str, np.ndarray]:
        return {key: reported[indices] for key, indices in self._state.items()}

    def for_the_motors(self, row: np.ndarray) -> np.ndarray:
        return row[np.argsort(self._columns)]

    def check_units(self, reported: np.ndarray, use_degrees: bool | None) -> None:
        """Neither side states its units, so the ranges of training must tell. `use_degrees` is the robot's setting."""
        robot, pose = self.robot, self.robot.pose(self.read_state(reported))
        low, high = (robot.pose({s.key: getattr(s, end) for s in robot.state}) for end in ("low", "high"))
        joints, slack = np.isfinite(arm_ranges(robot)), _MARGIN * np.maximum(high - low, 1)
        trained_on = np.abs([low, high])[:, joints].max(initial=0)
        if use_degrees is not None and 0 < trained_on <= 2 * math.pi:
            unit = "degrees" if use_degrees else "percent of their travel"
            raise ValueError(f"the robot's joints are in {unit}, and the model's never passed {trained_on:.3g}")
        if use_degrees is None and trained_on > 4 * math.pi and 0 < np.abs(pose[joints]).max() <= 2 * math.pi:
            raise ValueError(
                f"the model's joints reach {trained_on:.3g}, and the robot's look like radians; if they are degrees, "
                "move one more than 7 from zero and start again"
            )
        for column in np.flatnonzero((pose < low - slack) | (pose > high + slack)):
            raise ValueError(
                f"{self._motors[self._columns[column]]} is at {pose[column]:.4g}, and {robot.action_columns[column]} "
                f"was between {low[column]:.4g} and {high[column]:.4g} in training; check the units and the calibration"
            )

    def modalities(self) -> dict[str, Any]:
        """For the dataset's meta/modality.json, from which `dreamserve eval` learns this wiring."""

        def place(indices: list[int]) -> dict[str, Any]:
            start, end = indices[0], indices[-1] + 1
            return {"start": start, "end": end} if indices == [*range(start, end)] else {"columns": indices}

        return {
            "video": {_short(key): {"original_key": name or _LEFT_OUT} for key, name in self.cameras.items()},
            "state": {_short(state.key): place(self._state[state.key]) for state in self._served.state},
            "action": {name: place(indices) for name, indices in self._actions.items()},
        }

    def _find(self, name: str, width: int, offered: Sequence[str], given: Mapping[str, str]) -> list[int]:
        self._asked.add(name := _short(name))
        usual = [name] if width == 1 else [f"{name}_{index}" for index in range(width)]
        wanted = [_short(part.strip()) for part in given[name].split(",")] if name in given else usual
        places = {_short(key): index for index, key in enumerate(offered)}
        if len(wanted) != width or not places.keys() >= {*wanted}:
            self._missing.append(f"{name} (expected {width}, and looked for {', '.join(wanted)})")
            return []
        return [places[part] for part in wanted]

    def _with_poses(self, robot: Robot) -> Robot:
        """A model may take no state. Its limits still need the pose, which LeRobot reports under the motors' names."""
        state, actions = list(robot.state), []
        for field in robot.actions:
            motors = [self._motors[index] for index in self._actions[field.name]]
            if not field.state_key and field.low and all(m.endswith(".pos") and m in self.sensors for m in motors):
                state.append(StateField(key := f"pose/{field.name}", field.low, field.high))
                self._state[key] = [self.sensors.index(motor) for motor in motors]
                field = replace(field, state_key=key)
            actions.append(field)
        return replace(robot, state=tuple(state), actions=tuple(actions))
