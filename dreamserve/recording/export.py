"""A recorded episode as a video, with its cameras side by side."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dreamserve.errors import StartupError
from dreamserve.protocol import limits
from dreamserve.protocol.codec import unpack
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.frames import read_frames
from dreamserve.recording.format import Episode
from dreamserve.robot import Camera
from dreamserve.video import write_mp4

FPS = 10


def export_video(episode: Episode, path: Path) -> None:
    if next(episode.steps(), None) is None:
        raise StartupError(f"{episode.files[0]} holds no whole step")
    try:
        with path.open("xb") as output:
            write_mp4(_frames(episode), FPS, output)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


def _frames(episode: Episode) -> Iterator[np.ndarray]:
    """Each step's frames are spread over one chunk's duration."""
    robot = episode.header["robot"]
    cameras = {key: spec for key, spec in robot["inputs"].items() if spec["kind"] == "camera"}
    height, width, _ = next(iter(cameras.values()))["shape"]
    shown = max(round(robot["actions"]["chunk_seconds"] * FPS), 1)
    for step in episode.steps():
        message, clips = unpack(step["request"]), []
        for name in step["cameras"]:
            key = next(key for key in (name, *cameras.get(name, {}).get("aliases", ())) if message.get(key) is not None)
            clips.append(read_frames(key, message[key], Camera(key, height, width), limits.FRAMES, {}, Effort())[0])
        strip = np.concatenate(clips, axis=2)
        yield from (strip[index * len(strip) // shown] for index in range(shown))
