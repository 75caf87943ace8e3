"""A recorded episode as a video, with its cameras side by side."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dreamserve.errors import StartupError, needing_to
from dreamserve.recording.entries import Entry, Unreadable
from dreamserve.recording.format import Episode
from dreamserve.video import write_mp4

FPS = 10
_LONGEST_CHUNK_SECONDS = 60


def export_video(episode: Episode, path: Path) -> None:
    if not (steps := episode.of_kind("step")):
        raise StartupError(f"{episode.files[0]} holds no whole step")
    with needing_to(f"write {path}"), path.open("xb") as output:
        try:
            write_mp4(_frames(steps), FPS, output)
        except (Unreadable, OSError):
            path.unlink()
            raise


def _frames(steps: list[Entry]) -> Iterator[np.ndarray]:
    """Each step's frames are spread over one chunk's duration. Where that is not known, each is shown once."""
    for step in steps:
        clips = step.content().clips().values()
        height = max(clip.shape[1] for clip in clips)
        strip = np.concatenate([np.pad(c, ((0, 0), (0, height - c.shape[1]), (0, 0), (0, 0))) for c in clips], axis=2)
        seconds = min(step.header.robot.chunk_seconds, _LONGEST_CHUNK_SECONDS)
        shown = max(round(seconds * FPS), 1) if seconds and len(strip) else len(strip)
        yield from (strip[index * len(strip) // shown] for index in range(shown))
