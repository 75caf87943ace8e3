"""One episode on the robot's side: one observation in, and one row out. It has no clock and no socket.

Row `i` of a chunk belongs to control step `t + i`, where `t` is the step of its observation. With overlap, two sessions
take turns half a chunk apart. Each asks once a chunk, as in training:

    control step   0           12          24          36          48
    session A      ask . . . . . . . . . . ask . . . . . . . . . . ask
    session B                  ask . . . . . . . . . . ask
    the arm runs   A, from its arrival | B, from its arrival | A ...
"""

from __future__ import annotations

import copy
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np

from dreamserve_client.errors import UnsafeAction
from dreamserve_client.robot import Robot

FADE_STEPS = 3
_LAG_MARGIN = 1.5  # a chunk that goes further back than this many times the lag means to


class Playback:
    def __init__(self, robot: Robot, overlap: bool) -> None:
        if overlap and not (robot.may_overlap and robot.horizon > 1):
            raise ValueError(f"the server does not say that {robot.name} may overlap its chunks; expected no overlap")
        self.robot, self.overlap = robot, overlap
        self.step = 0  # the control step that is next to run
        self.rows: deque[np.ndarray] = deque()  # to run, from this step on
        self.executed: deque[np.ndarray] = deque(maxlen=robot.horizon)
        self._sessions = [str(uuid.uuid4()) for _ in range(1 + overlap)]
        self._answered = 0  # requests, of both sessions
        self._seen: dict[int, Mapping[str, Any]] = {}  # by control step, the observations that are yet to be sent
        self._reply: Mapping[str, Any] | None = None  # that `select` is holding back
        self._lag = np.zeros(len(robot.action_columns))  # the command less the pose, at the last request

    @property
    def asks_at(self) -> int:
        """The control step of the first request that has not been answered."""
        return self._frame_steps(self._answered)[0]

    @property
    def needs_frames(self) -> bool:
        return self._is_wanted(self.step)

    def see(self, observation: Mapping[str, Any]) -> None:
        """This control step's, as `read_observation` gives it."""
        if self.needs_frames:
            self._seen[self.step] = observation

    def request(self) -> dict[str, Any]:
        """Once this is the step that it `asks_at`."""
        index, session = divmod(self._answered, len(self._sessions))
        now, past = self._seen[self.step], [self._seen[step] for step in self._frame_steps(self._answered)[1]]
        request = {**now, "session_id": self._sessions[session], "step_index": index}
        for key in (camera.key for camera in self.robot.cameras):
            if len(shapes := {seen[key].shape if key in seen else None for seen in (*past, now)}) > 1:
                raise ValueError(f"{key!r} has had the shapes {shapes}; expected one throughout the episode")
            if key in now and len(past) > 1:
                request[key] = np.stack([seen[key] for seen in past])
            elif key in now and past:
                request[key] = past[0][key]
        if self.executed:
            self._lag = np.nan_to_num((self.rows[0] if self.rows else self.executed[-1]) - self.robot.pose(now))
        return request | {"executed": np.array(self.executed) if index and self.executed else None}

    def receive(self, reply: Mapping[str, Any], time_has_passed: bool) -> np.ndarray:
        """Returns the chunk's rows from this step on. They fade in from the last chunk's, while that has any left."""
        rows, index = np.array(reply["actions"], np.float64), self._answered // len(self._sessions)
        shape = (self.robot.horizon - self.robot.unused_rows(index), len(self.robot.action_columns))
        if rows.shape != shape:
            raise UnsafeAction(f"a chunk has the shape {rows.shape}; expected {shape}, as the robot's description says")
        if not np.isfinite(rows).all():
            raise UnsafeAction("a chunk holds NaN or infinity; expected finite actions")
        rows, old = rows[self.step - self.asks_at :], list(self.rows)[:FADE_STEPS]
        faded = [row + (place + 1) / (len(old) + 1) * (rows[place] - row) for place, row in enumerate(old)]
        joined = np.array([*faded, *rows[len(old) :]])
        if time_has_passed and self.executed and len(rows):
            joined = _without_stepping_back(joined, len(old), self.executed[-1], self._lag)
        self.rows, self._answered = deque(joined), self._answered + 1
        self._seen = {step: seen for step, seen in self._seen.items() if self._is_wanted(step)}
        return rows

    def advance(self, executed: np.ndarray) -> None:
        """This is what was run in the place of the first of `rows`."""
        self.rows.popleft()
        self.executed.append(executed)
        self.step += 1

    def select(
        self, observation: object, infer: Callable[[dict[str, Any]], Mapping[str, Any]], delay: int
    ) -> np.ndarray:
        """A whole control step, with no clock. A chunk takes effect `delay` steps after it is asked for."""
        if self.needs_frames:
            self.see(read_observation(self.robot, observation))
        while True:
            if self._reply is None and self.step == self.asks_at:
                self._reply = infer(self.request())
            if self._reply is None or (self.rows and self.step < self.asks_at + delay):
                break
            self.receive(self._reply, time_has_passed=self.step > self.asks_at)
            self._reply = None
        self.advance(row := self.rows[0].astype(np.float32))
        return row.copy()

    def _frame_steps(self, number: int) -> tuple[int, list[int]]:
        """The control step of the episode's request of this number, and those of the frames that it carries."""
        index, session = divmod(number, len(self._sessions))
        lag = session * (self.robot.horizon // 2)
        return self.robot.start_of(index) + lag, [step + lag for step in self.robot.frame_steps(index)]

    def _is_wanted(self, step: int) -> bool:
        for start, steps in map(self._frame_steps, count(self._answered)):
            if step == start or step in steps:
                return True
            if start + min(self.robot.frame_offsets, default=0) > step:
                break
        return False


def _without_stepping_back(rows: np.ndarray, faded: int, command: np.ndarray, lag: np.ndarray) -> np.ndarray:
    """A chunk goes on from the pose that was observed, and an arm that lags has since caught up with its command.

    So each column waits where it is until the chunk passes it, and never beyond the furthest that the chunk goes.
    """
    ahead, place = (rows - command) * np.sign(lag), np.arange(len(rows))[:, None]
    own = np.where(place >= min(faded, len(rows) - 1), ahead, -np.inf)
    reached = np.minimum(np.maximum.accumulate(ahead.clip(0)), own.max(0))
    waits = np.logical_and.accumulate(((ahead < reached) | (place < faded)) & (place < own.argmax(0)))
    behind = np.where(waits, reached - ahead, 0).clip(0)
    return rows + np.where(behind.max(0) <= _LAG_MARGIN * np.abs(lag), behind * np.sign(lag), 0)


def read_observation(robot: Robot, observed: object) -> dict[str, Any]:
    """One frame from each camera and the state: checked, and copied because drivers reuse their buffers."""
    if not isinstance(observed, Mapping):
        raise TypeError(f"the observation is a {type(observed).__name__}; expected a dict, by the robot's keys")
    widths = {state.key: state.width for state in robot.state}
    cameras = {camera.key: camera for camera in robot.cameras}
    observation = {key: copy.deepcopy(value) for key, value in observed.items() if key not in (*cameras, *widths)}
    for key in (*cameras, *widths):
        if observed.get(key) is None:
            if key in cameras and cameras[key].optional:
                continue
            raise ValueError(f"the observation has no {key!r}, only {list(observed)}; expected {[*cameras, *widths]}")
        value = observation[key] = np.asarray(observed[key]).copy()
        if value.dtype.kind not in "biuf":
            raise ValueError(f"the observation has {key!r} as {value.dtype}; expected numbers")
        if key in cameras and value.ndim != 3:
            raise ValueError(
                f"the observation has {key!r} in the shape {value.shape}; expected one frame, (height, width, 3)"
            )
        if key in widths:
            observation[key] = value.reshape(-1)
            if value.size != widths[key] or not np.isfinite(value).all():
                raise ValueError(f"the observation has {key!r} as {value}; expected {widths[key]} finite numbers")
    return observation
