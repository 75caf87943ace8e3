"""The control loop. Row `i` of a chunk belongs to control step `t + i`, where `t` is the step of its observation.

With overlap, two sessions take turns half a chunk apart. Each asks once a chunk, as in training:

    control step   0           12          24          36          48
    session A      ask . . . . . . . . . . ask . . . . . . . . . . ask
    session B                  ask . . . . . . . . . . ask
    the arm runs   A, from its arrival | B, from its arrival | A ...

While the arm holds, control steps stop counting, so frames and rows stay aligned whatever the delay.
"""

from __future__ import annotations

import logging
import math
import uuid
import warnings
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dreamserve_client.cameras import CameraWatch
from dreamserve_client.chunks import Chunks
from dreamserve_client.clock import Clock, Pacer
from dreamserve_client.environment import find_loss
from dreamserve_client.errors import HistoryLost, ServerUnavailable, UnsafeAction
from dreamserve_client.limits import Limits
from dreamserve_client.robot import Robot

log = logging.getLogger(__name__)

_WAIT_SECONDS, _WAIT_STEPS = 10.0, 3  # max_wait is by default the longer of these, the latter in the server's own steps


class Arm(Protocol):
    def observe(self) -> Mapping[str, Any]:
        """One frame per camera and the state, by the robot's keys."""

    def act(self, row: np.ndarray) -> None:
        """Take one row of actions, and return at once. The arm must hold its pose until the next."""


class Policy(Protocol):
    @property
    def robot(self) -> Mapping[str, Any]: ...
    def infer(self, obs: Mapping[str, Any], /) -> Mapping[str, Any]: ...
    def reset(self) -> None: ...


@dataclass(frozen=True)
class EpisodeReport:
    """Its times run from the first command, so the wait for the first chunk is only in `round_trips`."""

    steps: int
    seconds: float
    still_seconds: float
    round_trips: tuple[float, ...]  # seconds, for each chunk
    late_chunks: int  # with overlap, those that the arm had to stop for
    clipped_rows: int


def run_episode(
    policy: Policy,
    arm: Arm,
    prompt: str,
    steps: int,
    overlap: bool = False,
    *,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    max_change: ArrayLike | None = None,
    max_jump: ArrayLike | None = None,
    max_wait: float | None = None,
) -> EpisodeReport:
    """Give the arm `steps` rows at the robot's rate, and then reset the policy.

    Each limit is a number, or one for each action column. Rows are clipped to `low` and `high`, and to `max_change`
    from the row before. A command that is more than `max_jump` from the arm's pose raises `UnsafeAction`, and so does
    a camera that freezes. The last two limits default to a tenth of the column's range in training, and to none for a
    gripper. A chunk that takes more than `max_wait` seconds raises `ServerUnavailable`.
    Any exception, Ctrl-C included, ends the episode with no further command.
    """
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 0:
        raise ValueError(f"steps is {steps!r}; expected a whole number of control steps")
    if not isinstance(prompt, str):
        raise TypeError(f"prompt is of type {type(prompt).__name__}; expected text")
    if not (max_wait is None or (isinstance(max_wait, Real) and max_wait > 0)):
        raise ValueError(f"max_wait is {max_wait!r}; expected seconds above 0, or math.inf")
    robot = Robot(policy.robot)
    if overlap and not (robot.may_overlap and robot.horizon > 1):
        raise ValueError(f"the server does not say that {robot.name} may overlap its chunks; expected overlap=False")
    if robot.frames_used > 1 and not robot.frame_offsets:
        message = f"the server does not say how the frames of {robot.name} are spaced, so each request has only one"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    limits = Limits(robot, low, high, max_change, max_jump)
    loop = _Loop(policy, arm, robot, limits, prompt, int(steps), overlap, max_wait)
    try:
        return loop.run()
    except BaseException as error:
        log.warning("the episode ended after %d of %d control steps: %s", loop.step, steps, type(error).__name__)
        raise
    finally:
        policy.reset()


class _Request(NamedTuple):
    start: int  # the control step of its observation
    session_id: str
    sent_at: float
    answer: Future[tuple[Mapping[str, Any], float]]


class _Loop:
    def __init__(
        self,
        policy: Policy,
        arm: Arm,
        robot: Robot,
        limits: Limits,
        prompt: str,
        steps: int,
        overlap: bool,
        max_wait: float | None,
    ) -> None:
        self._policy, self._arm, self._robot, self._limits = policy, arm, robot, limits
        self._prompt, self._steps, self._overlap = prompt, steps, overlap
        # By the place in a chunk at which it asks.
        self._sessions = {place: str(uuid.uuid4()) for place in ((0, robot.horizon // 2) if overlap else (0,))}
        self._offsets = robot.frame_offsets or [0]
        self._history: deque[dict[str, Any]] = deque(maxlen=1 - self._offsets[0])  # one for each control step
        self._clock = Clock()
        self._pacer, self._chunks = Pacer(self._clock, robot.fps), Chunks()
        self._request: _Request | None = None  # at most one is in flight
        self._round_trips: list[float] = []
        self._late_chunks = self._clipped_rows = 0
        self._warned = False
        self._cameras, self._given_wait, self._step_seconds = CameraWatch(robot), max_wait, 0.0
        self.step = 0

    def run(self) -> EpisodeReport:
        command = None
        while self.step < self._steps:
            with self._pacer.observing():
                self._history.append(self._observe())
            asked = self._get_a_row()
            row, pose = self._chunks.row(self.step), self._robot.pose(self._history[-1])
            previous = pose if command is None else command
            command = self._limits.clip(row, previous)
            self._clipped_rows += not np.array_equal(command, row)
            self._limits.check_jump(command, pose, "the next command has")
            self._cameras.check(self._history[-1], np.where(np.isnan(pose), command, pose))
            if (overdue := self._pacer.overdue_seconds) > self._max_wait:  # as when this process was suspended
                raise UnsafeAction(
                    f"the arm has stood for {overdue:.3g} s, longer than max_wait, {self._max_wait:.3g} s"
                )
            self._pacer.tick()
            self._arm.act(command.copy())
            # After the command, which must not wait for pictures to be packed.
            if not asked and self.step % self._robot.horizon in self._sessions and self._chunks.end < self._steps:
                self._ask()
            self.step += 1
        seconds, still_seconds = self._pacer.finish(), self._pacer.still_seconds
        round_trips = tuple(self._round_trips)
        return EpisodeReport(self.step, seconds, still_seconds, round_trips, self._late_chunks, self._clipped_rows)

    @property
    def _max_wait(self) -> float:
        return self._given_wait or max(_WAIT_SECONDS, _WAIT_STEPS * self._step_seconds)

    def _observe(self) -> dict[str, Any]:
        return self._robot.copy_observation(self._arm.observe())

    def _get_a_row(self) -> bool:
        """Take a chunk that has arrived, and hold for one if this step has no row. Returns whether it had to ask."""
        out_of_rows = self.step == self._chunks.end
        asks = out_of_rows and self._request is None
        if asks:
            self._ask()
        if self._request is None:
            return False
        holds = asks or (out_of_rows and not self._request.answer.done())
        if holds or self._request.answer.done():
            request, self._request = self._request, None
            rows = self._receive(request)
            if holds:
                self._late_chunks += not asks
                self._history[-1] = self._observe()  # the wait may have been long, and the arm may have been moved
            pose = self._robot.pose(self._history[-1])
            self._limits.check_jump(rows[self.step - request.start], pose, "a chunk starts with")
            self._chunks.add(request.start, rows, self.step)
        return asks

    def _ask(self) -> None:
        assert self._request is None
        now, horizon = self._history[-1], self._robot.horizon
        offsets = self._offsets if self.step >= horizon else [0]  # a session's first request has one frame
        past = [self._history[max(len(self._history) - 1 + offset, 0)] for offset in offsets]
        frames = {}
        for camera in self._robot.cameras:
            shapes = {observation[camera].shape if camera in observation else None for observation in (*past, now)}
            if len(shapes) > 1:
                raise ValueError(f"observe() gave {camera!r} the shapes {shapes}; expected one throughout the episode")
            if camera in now:
                frames[camera] = [observation[camera] for observation in past]
        session_id = self._sessions[self.step % horizon]

        def infer() -> Mapping[str, Any]:
            clips = {camera: np.stack(clip) if len(clip) > 1 else clip[0] for camera, clip in frames.items()}
            return self._policy.infer({**now, **clips, "prompt": self._prompt, "session_id": session_id})

        self._request = _Request(self.step, session_id, self._clock.now(), self._clock.start(infer))

    def _receive(self, request: _Request) -> np.ndarray:
        """(horizon, columns), as soon as they are there."""
        # Only the first reply tells how long the server's steps are, so by default it is awaited, and then judged.
        patience = self._max_wait if self._given_wait or self._round_trips else math.inf
        if not self._clock.wait_until(request.sent_at + patience, request.answer):
            raise self._too_late()
        reply, seconds = request.answer.result()
        self._step_seconds = max(self._step_seconds, reply.get("server_timing", {}).get("infer_ms", 0) / 1000)
        if seconds > self._max_wait:
            raise self._too_late()
        if loss := find_loss(reply, last_step=request.start // self._robot.horizon):
            raise HistoryLost(f"session {request.session_id!r} {loss}")
        rows, shape = np.array(reply["actions"], np.float64), (self._robot.horizon, len(self._robot.columns))
        if rows.shape != shape:
            raise UnsafeAction(f"a chunk has the shape {rows.shape}; expected {shape}, as the robot's description says")
        if not np.isfinite(rows).all():
            raise UnsafeAction("a chunk holds NaN or infinity; expected finite actions")

        self._round_trips.append(seconds)
        chunk_seconds, last_two = self._robot.horizon / self._robot.fps, self._round_trips[-2:]
        # Two in a row, because one alone may be a first step or a restart.
        if self._overlap and not self._warned and len(last_two) == 2 and min(last_two) > chunk_seconds:
            self._warned = True
            warnings.warn(
                f"the round trip is {seconds:.2f} s, and overlap helps only below a chunk's {chunk_seconds:.2f} s; "
                "the arm would stand still less with overlap=False",
                RuntimeWarning,
                stacklevel=5,
            )
        return rows

    def _too_late(self) -> ServerUnavailable:
        return ServerUnavailable(
            f"no chunk came within max_wait, {self._max_wait:.3g} s. Somebody may have come near the arm since, so it "
            "stays where it is; start a new episode once that is safe"
        )
