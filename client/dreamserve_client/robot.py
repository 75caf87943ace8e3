"""The contract between a robot and a policy: what the robot sends, and what the action columns mean.

A model's family declares a `Robot`. The server sends its description, and clients and recordings read it back.
"""

from __future__ import annotations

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
    """For a robot that runs each chunk whole, and whose next step commits it: reports what it saw and did.

    A chunk's rows make up `frames` frames. An episode's frame 0 is its first picture, and its rows are no actions.
    """

    frames: int
    pictures_per_frame: int
    max_chunks: int  # in an episode


@dataclass(frozen=True)
class Robot:
    name: str
    cameras: tuple[Camera, ...]
    state: tuple[StateField, ...]
    actions: tuple[ActionField, ...]
    horizon: int  # rows of actions in a chunk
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
    dialect: str = "openpi"  # how its stock clients talk: a file of dreamserve/protocol
    commits: CommitShape | None = None  # it sets `frames` and `frame_offsets`
    action_meaning: str = ""  # a sentence, where the columns' names leave a doubt

    def __post_init__(self) -> None:
        if self.commits:
            count = self.commits.frames * self.commits.pictures_per_frame
            object.__setattr__(self, "frames", count)
            object.__setattr__(self, "frame_offsets", tuple(-(n * self.horizon // count) for n in range(count))[::-1])

    @property
    def chunk_seconds(self) -> float:
        return self.horizon / self.fps if self.fps else 0.0

    @property
    def action_columns(self) -> list[str]:
        return [f"{f.name}[{i}]" if f.width > 1 else f.name for f in self.actions for i in range(f.width)]

    @property
    def action_ranges(self) -> np.ndarray:
        """(2, columns): each column's low and high in training, or else those of its state, or else NaN."""
        reported = [self.pose({state.key: getattr(state, end) for state in self.state}) for end in ("low", "high")]
        own = np.hstack([[f.low or [np.nan] * f.width, f.high or [np.nan] * f.width] for f in self.actions])
        return np.where(np.isnan(own), reported, own)

    def pose(self, state: Mapping[str, Any]) -> np.ndarray:
        """(columns,): where the arm is, as a row of actions. NaN where no state reports it."""
        return np.hstack([state.get(f.state_key or "", np.full(f.width, np.nan)) for f in self.actions])

    def unused_rows(self, index: int) -> int:
        """How many of the model's first rows for this step are no actions. An episode's first step has index 0."""
        return self.horizon // self.commits.frames if self.commits and index == 0 else 0

    def start_of(self, index: int) -> int:
        """The control step at which this step is sent, and to which its first row belongs."""
        return index * self.horizon - self.unused_rows(0) if index else 0

    def frame_steps(self, index: int) -> list[int]:
        """The control steps whose frames this step carries."""
        steps = [self.start_of(index) + offset for offset in self.frame_offsets or (0,)]
        return [max(step, 0) for step in steps if step > 0 or not self.commits] if index else [0]

    def describe(self) -> dict[str, Any]:
        """Everything that a client needs in order to build a request and read its reply."""

        def entry(item: Camera | StateField, kind: str, shape: list[int], dtype: str, required: bool) -> dict[str, Any]:
            return {"kind": kind, "shape": shape, "dtype": dtype, "required": required, "aliases": list(item.aliases)}

        inputs = {c.key: entry(c, "camera", [c.height, c.width, 3], "uint8", not c.optional) for c in self.cameras}
        for s in self.state:
            inputs[s.key] = entry(s, "state", [s.width], "float32", True) | {"min": list(s.low), "max": list(s.high)}
        inputs["prompt"] = {"kind": "text", "required": True, "aliases": list(self.prompt_aliases)}
        return {
            "name": self.name,
            "inputs": inputs,
            "frames_used": self.frames,
            "frame_offsets": list(self.frame_offsets),
            "may_overlap": self.may_overlap,
            "dialect": self.dialect,
            "commits": asdict(self.commits) if self.commits else None,
            "actions": {
                "shape": [self.horizon, len(self.action_columns)],
                "columns": self.action_columns,
                "fields": [asdict(f) | {"low": list(f.low), "high": list(f.high)} for f in self.actions],
                "meaning": self.action_meaning,
                "fps": self.fps or None,
                "chunk_seconds": self.chunk_seconds or None,
            },
        }

    @classmethod
    def from_description(cls, described: Mapping[str, Any]) -> Robot:
        inputs, actions = described["inputs"], described["actions"]
        cameras, state = ({k: s for k, s in inputs.items() if s["kind"] == kind} for kind in ("camera", "state"))
        return cls(
            name=described["name"],
            cameras=tuple(
                Camera(k, s["shape"][0], s["shape"][1], tuple(s["aliases"]), not s["required"])
                for k, s in cameras.items()
            ),
            state=tuple(StateField(k, tuple(s["min"]), tuple(s["max"]), tuple(s["aliases"])) for k, s in state.items()),
            actions=tuple(
                ActionField(**f | {"low": tuple(f["low"]), "high": tuple(f["high"])}) for f in actions["fields"]
            ),
            horizon=actions["shape"][0],
            fps=actions["fps"] or 0,
            frames=described["frames_used"],
            prompt_aliases=tuple(inputs["prompt"]["aliases"]),
            frame_offsets=tuple(described["frame_offsets"]),
            may_overlap=described["may_overlap"],
            dialect=described["dialect"],
            commits=CommitShape(**described["commits"]) if described["commits"] else None,
            action_meaning=actions["meaning"],
        )
