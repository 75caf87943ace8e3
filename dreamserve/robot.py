"""The contract between a robot and a policy: what the robot sends, and what the action columns mean."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Camera:
    key: str
    height: int
    width: int
    aliases: tuple[str, ...] = ()
    optional: bool = False  # black when absent
    other_sizes: tuple[tuple[int, int], ...] = ()  # (height, width) that the policy also takes, and gets as they came
    any_size: bool = False  # the policy gets frames of every size as they came


@dataclass(frozen=True)
class StateField:
    key: str
    low: tuple[float, ...]  # the least and greatest value seen in training, per column
    high: tuple[float, ...]
    aliases: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.low)


@dataclass(frozen=True)
class ActionField:
    name: str
    width: int
    state_key: str | None = None  # the state that reports the same quantity
    low: tuple[float, ...] = ()  # the usual range in training, per column, if that is known
    high: tuple[float, ...] = ()


@dataclass(frozen=True)
class CommitShape:
    """For a robot that runs each chunk whole, and then commits it: reports what it saw and did.

    A chunk's rows make up `frames` frames. An episode's frame 0 is its first picture, and its rows are no actions.
    """

    frames: int
    pictures_per_frame: int
    max_chunks: int  # in an episode

    def pictures(self, chunk: int) -> int:
        """From each camera, in the commit of this chunk."""
        return self.pictures_per_frame * (self.frames - 1 if chunk == 0 else self.frames)


@dataclass(frozen=True)
class Robot:
    name: str
    cameras: tuple[Camera, ...]
    state: tuple[StateField, ...]
    actions: tuple[ActionField, ...]
    horizon: int  # rows of actions in a reply
    fps: float  # rows a second, or 0 if that is not known
    frames: int = 1  # of a camera's frames, only the newest this many are used
    action_space: str = "joint_position"
    prompt_aliases: tuple[str, ...] = ()  # shell patterns, tried in order
    # Another numbering of the cameras, as {key sent: key meant}. It applies when the first camera's key is absent.
    renumbering: Mapping[str, str] = field(default_factory=dict)
    # The control steps, relative to now and oldest first, whose frames a request carries once the episode is a chunk
    # old. Empty: the present frame alone.
    frame_offsets: tuple[int, ...] = ()
    may_overlap: bool = False  # whether a client may ask again while it is still playing the last chunk
    dialect: str = "openpi"  # how its clients talk: a file of dreamserve/protocol
    commits: CommitShape | None = None  # for the dialect "lingbot"

    @property
    def chunk_seconds(self) -> float:
        return self.horizon / self.fps if self.fps else 0.0

    @property
    def action_columns(self) -> list[str]:
        return [f"{f.name}[{i}]" if f.width > 1 else f.name for f in self.actions for i in range(f.width)]

    @property
    def action_ranges(self) -> np.ndarray:
        """(2, columns): each column's low and high, or NaN."""
        return np.hstack([[f.low or [np.nan] * f.width, f.high or [np.nan] * f.width] for f in self.actions])

    def describe(self) -> dict[str, Any]:
        """Everything that a client needs in order to build a request and read its reply."""
        cameras = {
            c.key: {
                "kind": "camera",
                "shape": [c.height, c.width, 3],
                "dtype": "uint8",
                "required": not c.optional,
                "aliases": list(c.aliases),
            }
            for c in self.cameras
        }
        state = {
            s.key: {
                "kind": "state",
                "shape": [s.width],
                "dtype": "float32",
                "required": True,
                "aliases": list(s.aliases),
                "min": list(s.low),
                "max": list(s.high),
            }
            for s in self.state
        }
        prompt = {"prompt": {"kind": "text", "required": True, "aliases": list(self.prompt_aliases)}}
        return {
            "name": self.name,
            "inputs": cameras | state | prompt,
            "frames_used": self.frames,
            "frame_offsets": list(self.frame_offsets),
            "may_overlap": self.may_overlap,
            "dialect": self.dialect,
            "commits": asdict(self.commits) if self.commits else None,
            "actions": {
                "shape": [self.horizon, len(self.action_columns)],
                "columns": self.action_columns,
                "fps": self.fps or None,
                "chunk_seconds": self.chunk_seconds or None,
            },
        }


@dataclass(frozen=True)
class Observation:
    """A request that has passed validation, in the robot's own terms."""

    frames: tuple[np.ndarray, ...]  # per camera: (T, H, W, 3) uint8 RGB, oldest first, the same T for all
    state: Mapping[str, np.ndarray]  # by key: (width,) float32
    prompt: str  # empty for a robot that commits, whose prompt has gone to Policy.begin
    executed: np.ndarray | None = None  # in a commit: the actions that were run, (horizon, columns) float64


def sample_observation(robot: Robot, seed: int = 0) -> Observation:
    """Noise from the cameras and a pose in the middle of its range, for warm-up and benchmarks."""
    random = np.random.default_rng(seed)
    frames = tuple(random.integers(0, 256, (robot.frames, c.height, c.width, 3), np.uint8) for c in robot.cameras)
    state = {s.key: np.mean([s.low, s.high], axis=0).astype(np.float32) for s in robot.state}
    return Observation(frames, state, "pick up the cup and put it in the bowl")


def sample_commit(robot: Robot, chunk: int) -> Observation:
    """Noise from the cameras and actions in the middle of their ranges, as the commit of this chunk."""
    assert robot.commits
    random, count = np.random.default_rng(chunk), robot.commits.pictures(chunk)
    frames = tuple(random.integers(0, 256, (count, c.height, c.width, 3), np.uint8) for c in robot.cameras)
    return Observation(frames, {}, "", np.tile(np.nan_to_num(robot.action_ranges.mean(0)), (robot.horizon, 1)))
