"""A step as the page shows it, whether it was kept in memory or recorded."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from dreamserve.policy import View
from dreamserve.robot import Robot

PROMPT_CHARACTERS = 300  # in the list of sessions
_BARS = 80


@dataclass(frozen=True)
class Still:
    """A step's picture."""

    pixels: np.ndarray | bytes  # (H, W, 3) uint8, or a JPEG
    width: int
    height: int
    views: tuple[View, ...]

    @classmethod
    def of(cls, pixels: np.ndarray, views: tuple[View, ...]) -> "Still":
        return cls(pixels, pixels.shape[1], pixels.shape[0], views)

    @property
    def nbytes(self) -> int:
        """With whatever it keeps alive."""
        if isinstance(self.pixels, bytes):
            return len(self.pixels)
        return max(self.pixels.nbytes, getattr(self.pixels.base, "nbytes", 0))

    def as_jpeg(self) -> "Still":
        return self if isinstance(self.pixels, bytes) else replace(self, pixels=_encode(self.pixels, "JPEG"))

    def describe(self) -> dict[str, Any]:
        views, exact = [vars(view) for view in self.views], not isinstance(self.pixels, bytes)
        return {"width": self.width, "height": self.height, "views": views, "exact": exact}


def encode_png(pixels: np.ndarray) -> bytes:
    return _encode(pixels, "PNG", compress_level=1)


def _encode(pixels: np.ndarray, kind: str, **options: Any) -> bytes:
    if pixels[..., 0].flags.c_contiguous:  # stored as planes, which Pillow joins many times faster than numpy
        image = Image.merge("RGB", [Image.fromarray(pixels[..., channel]) for channel in range(3)])
    else:
        image = Image.fromarray(pixels)
    image.save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


def around(index: int, count: int) -> range:
    """The steps that get a bar on the timeline."""
    start = max(min(index - _BARS // 2, count - _BARS), 0)
    return range(start, min(start + _BARS, count))


def lateness(robot: Robot, what: str, total_ms: float) -> str | None:
    """In words, if the robot has waited for longer than a chunk takes to play."""
    if not robot.fps or total_ms <= 1000 * robot.chunk_seconds:
        return None
    return f"{what} {total_ms / 1000:.2f} s, and a chunk lasts {robot.chunk_seconds:.2f} s"


def describe_chunk(
    robot: Robot, step: int, actions: np.ndarray, pose: list[float | None], sampling: Mapping[str, Any]
) -> dict[str, Any]:
    unused = robot.horizon // robot.commits.frames if robot.commits and step == 1 else 0  # see CommitShape
    return {
        "columns": robot.action_columns,
        "pose": pose,
        "actions": actions[unused:].tolist(),
        "unused_rows": unused,
        "chunk_seconds": robot.chunk_seconds or None,
        # As text, since JavaScript would round a large seed.
        "sampling": {name: json.dumps(value, default=str).strip('"') for name, value in sampling.items()},
    }
