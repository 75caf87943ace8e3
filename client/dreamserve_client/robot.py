"""What the control loop needs of a robot's description."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

_GRIPPER = re.compile(r".*gripper.*|.*effector[^\[]*", re.I)  # an effector of several columns is a pose


class Robot:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self._inputs, actions = description["inputs"], description["actions"]
        self.name: str = description["name"]
        self.cameras = [key for key, spec in self._inputs.items() if spec["kind"] == "camera"]
        self.columns: list[str] = list(actions["columns"])
        self.grippers = np.array([bool(_GRIPPER.fullmatch(column)) for column in self.columns])
        self.horizon: int = actions["shape"][0]
        self.fps: float = actions["fps"]
        self.frames_used: int = description.get("frames_used", 1)
        self.frame_offsets: list[int] = list(description.get("frame_offsets") or ())  # empty: not said
        self.may_overlap = bool(description.get("may_overlap"))
        if self.frame_offsets != sorted(self.frame_offsets) or any(offset > 0 for offset in self.frame_offsets):
            raise ValueError(f"frame_offsets are {self.frame_offsets}; expected none above 0, and the oldest first")

        # By column, the state's key and index that report the same quantity: the state of the same name and width.
        self.reported_by: dict[int, tuple[str, int]] = {}
        fields = [re.sub(r"\[\d+\]$", "", column) for column in self.columns]
        for name, width in Counter(fields).items():
            if key := self._state_named(name, width):
                self.reported_by.update({fields.index(name) + index: (key, index) for index in range(width)})

    def _state_named(self, name: str, width: int) -> str | None:
        for key, spec in self._inputs.items():
            names = {re.sub(r"^(observation[./])?(state\.)?", "", n) for n in (key, *spec.get("aliases", ()))}
            if spec["kind"] == "state" and list(spec["shape"]) == [width] and name in names:
                return key
        return None

    def training_ranges(self) -> np.ndarray:
        """(columns,): how wide a range each column's state had in training. NaN where no state reports it."""
        widths = np.full(len(self.columns), np.nan)
        for column, (key, index) in self.reported_by.items():
            widths[column] = self._inputs[key]["max"][index] - self._inputs[key]["min"][index]
        return widths

    def pose(self, observation: Mapping[str, Any]) -> np.ndarray:
        """(columns,): where the arm is, as a row of actions. NaN where no state reports it."""
        pose = np.full(len(self.columns), np.nan)
        for column, (key, index) in self.reported_by.items():
            pose[column] = observation[key][index]
        return pose

    def copy_observation(self, observed: object) -> dict[str, Any]:
        """What `Arm.observe` returned, checked, and copied because drivers reuse their buffers."""
        if not isinstance(observed, Mapping):
            raise TypeError(f"observe() returned a {type(observed).__name__}; expected a dict, by the robot's keys")
        sensors = {key: spec for key, spec in self._inputs.items() if spec["kind"] in ("camera", "state")}
        observation = {key: copy.deepcopy(value) for key, value in observed.items() if key not in sensors}
        for key, spec in sensors.items():
            if observed.get(key) is None:
                if spec.get("required", True):
                    raise ValueError(f"observe() gave no {key!r}, only {list(observed)}; expected {list(sensors)}")
                continue
            value = np.asarray(observed[key]).copy()
            if value.dtype.kind not in "biuf":
                raise ValueError(f"observe() gave {key!r} as {value.dtype}; expected numbers")
            if spec["kind"] == "camera" and value.ndim != 3:
                raise ValueError(f"observe() gave {key!r} the shape {value.shape}; expected one frame, {spec['shape']}")
            if spec["kind"] == "state":
                value = value.reshape(-1)
                if value.size != spec["shape"][0] or not np.isfinite(value).all():
                    raise ValueError(f"observe() gave {key!r} as {value}; expected {spec['shape'][0]} finite numbers")
            observation[key] = value
        return observation
