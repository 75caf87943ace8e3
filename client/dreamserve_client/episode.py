"""The control loop: a `Playback` with a clock and limits. While the arm holds, control steps stop counting."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dreamserve_client.clock import Clock, Pacer
from dreamserve_client.errors import ServerUnavailable, UnsafeAction
from dreamserve_client.limits import CameraWatch, Limits
from dreamserve_client.playback import Playback, read_observation
from dreamserve_client.robot import Robot

log = logging.getLogger(__name__)

_WAIT_SECONDS, _WAIT_STEPS = 10.0, 3  # max_wait is by default the longer of these, the latter in the server's own steps


class EndEpisode(Exception):
    """Raise it in `observe` or `act` to end the episode, as on success. `run_episode` then returns its report."""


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
    ended_by_arm: bool = False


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
    fps: float | None = None,
) -> EpisodeReport:
    """Give the arm `steps` rows at the robot's rate, and then reset the policy.

    Each limit is a number, or one for each action column. Rows are clipped to `low` and `high`, and to `max_change`
    from the row before. A command that is more than `max_jump` from the arm's pose raises `UnsafeAction`, and so does
    a camera that freezes. The last two limits default to a tenth of the column's range in training, and to none for a
    gripper. A chunk that takes more than `max_wait` seconds raises `ServerUnavailable`. `fps` is for a robot that
    states no rate. Any exception, Ctrl-C included, ends the episode with no further command.
    """
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 0:
        raise ValueError(f"steps is {steps!r}; expected a whole number of control steps")
    robot = Robot.from_description(policy.robot)
    loop = ControlLoop(
        policy, arm, robot, prompt, overlap, Limits(robot, low, high, max_change, max_jump), max_wait, fps
    )
    try:
        return loop.run(int(steps))
    except BaseException as error:
        log.warning("the episode ended after %d of %d control steps: %s", loop.steps, steps, type(error).__name__)
        raise
    finally:
        policy.reset()


def control_rate(robot: Robot, fps: float | None, name: str = "fps") -> float:
    if robot.fps and fps not in (None, robot.fps):
        raise ValueError(f"{name} is {fps!r}, and {robot.name} was trained at {robot.fps:g}; expected that, or none")
    if not (rate := fps or robot.fps):
        raise ValueError(f"the server states no control rate for {robot.name}; expected that of training as {name}")
    return rate


class ControlLoop:
    """One episode. Call `run`, or keep the time yourself and call `observe` and `command` for each control step."""

    def __init__(
        self,
        policy: Policy,
        arm: Arm,
        robot: Robot,
        prompt: str,
        overlap: bool,
        limits: Limits,
        max_wait: float | None,
        fps: float | None,
    ) -> None:
        if not isinstance(prompt, str):
            raise TypeError(f"prompt is of type {type(prompt).__name__}; expected text")
        for name, value in (("max_wait", max_wait), ("fps", fps)):
            if not (value is None or (isinstance(value, Real) and value > 0)):
                raise ValueError(f"{name} is {value!r}; expected a number above 0")
        fps, playback = control_rate(robot, fps), Playback(robot, overlap)
        self._policy, self._arm, self._playback, self._limits, self._prompt = policy, arm, playback, limits, prompt
        self._clock, self._chunk_seconds = Clock(), robot.horizon / fps
        self._pacer, self._cameras = Pacer(self._clock, fps), CameraWatch(playback.robot)
        self._answer: Future[tuple[Mapping[str, Any], float]] | None = None  # at most one request is in flight
        self._asked_at = self._step_seconds = 0.0
        self._given_wait, self._warned = max_wait, False
        self._round_trips: list[float] = []
        self._late_chunks = self._clipped_rows = 0

    @property
    def steps(self) -> int:
        return self._playback.step

    def command(self, of: float = math.inf) -> None:
        """The rest of a control step, after `observe`. It asks for no chunk beyond an episode `of` so many steps."""
        playback = self._playback
        self._get_a_row()
        command = self._check(playback.rows[0])
        self._pacer.tick()
        try:
            self._arm.act(command.copy())
            # After the command, which must not wait for pictures to be packed.
            if playback.step == playback.asks_at and playback.step + len(playback.rows) < of:
                self._ask()
        finally:
            playback.advance(command)

    def run(self, steps: int) -> EpisodeReport:
        ended_by_arm = False
        try:
            while self.steps < steps:
                with self._pacer.observing():
                    self.observe()
                self.command(of=steps)
        except EndEpisode:
            ended_by_arm = True
        seconds, still, trips = self._pacer.finish(), self._pacer.still_seconds, tuple(self._round_trips)
        return EpisodeReport(self.steps, seconds, still, trips, self._late_chunks, self._clipped_rows, ended_by_arm)

    @property
    def _max_wait(self) -> float:
        return self._given_wait or max(_WAIT_SECONDS, _WAIT_STEPS * self._step_seconds)

    def observe(self) -> None:
        self._observation = read_observation(self._playback.robot, self._arm.observe()) | {"prompt": self._prompt}
        self._pose = self._playback.robot.pose(self._observation)
        self._playback.see(self._observation)

    def _get_a_row(self) -> None:
        """Take a chunk that has arrived, and hold for one while this step has no row."""
        while not self._playback.rows or (self._answer and self._answer.done()):
            holds = self._answer is None or not self._answer.done()
            self._late_chunks += holds and self._answer is not None
            reply = self._receive(self._answer or self._ask())
            rows = self._playback.receive(reply, time_has_passed=True)
            if holds:  # the wait may have been long, and the arm may have been moved
                self.observe()
            for row in rows[:1]:
                self._limits.check_jump(row, self._pose, "a chunk starts with")

    def _check(self, row: np.ndarray) -> np.ndarray:
        """The command for this row, if it is safe to give."""
        command = self._limits.clip(row, self._playback.executed[-1] if self._playback.step else self._pose)
        self._clipped_rows += not np.array_equal(command, row)
        self._limits.check_jump(command, self._pose, "the next command has")
        self._cameras.check(self._observation, np.where(np.isnan(self._pose), command, self._pose))
        if (overdue := self._pacer.overdue_seconds) > self._max_wait:  # as when this process was suspended
            raise UnsafeAction(f"the arm has stood for {overdue:.3g} s, longer than max_wait, {self._max_wait:.3g} s")
        return command

    def _ask(self) -> Future[tuple[Mapping[str, Any], float]]:
        request, self._asked_at = self._playback.request(), self._clock.now()
        self._answer = self._clock.start(lambda: self._policy.infer(request))
        return self._answer

    def _receive(self, answer: Future[tuple[Mapping[str, Any], float]]) -> Mapping[str, Any]:
        # Only the first reply tells how long the server's steps are, so by default it is awaited, and then judged.
        patience = self._max_wait if self._given_wait or self._round_trips else math.inf
        if not self._clock.wait_until(self._asked_at + patience, answer):
            raise self._too_late()
        (reply, seconds), self._answer = answer.result(), None
        self._step_seconds = max(self._step_seconds, reply.get("server_timing", {}).get("infer_ms", 0) / 1000)
        if seconds > self._max_wait:
            raise self._too_late()
        self._round_trips.append(seconds)
        # Two in a row, because one alone may be a first step or a restart.
        too_slow = len(self._round_trips) > 1 and min(self._round_trips[-2:]) > self._chunk_seconds
        if self._playback.overlap and too_slow and not self._warned:
            self._warned = True
            warnings.warn(
                f"the round trip is {seconds:.2f} s, and overlap helps only below a chunk's "
                f"{self._chunk_seconds:.2f} s; the arm would stand still less with overlap=False",
                RuntimeWarning,
                stacklevel=6,
            )
        return reply

    def _too_late(self) -> ServerUnavailable:
        return ServerUnavailable(
            f"no chunk came within max_wait, {self._max_wait:.3g} s. Somebody may have come near the arm since, so it "
            "stays where it is; start a new episode once that is safe"
        )
