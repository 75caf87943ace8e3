"""The values that pass between the sessions and a runner."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dreamserve.policy import Arrays


def _unique() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Journal:
    """All that is needed to recompute a session's blocks. Replaced, never changed, and only when a step succeeds."""

    identity: str  # of the model and adapter that wrote it
    arrays: Arrays = field(default_factory=dict)
    step: int = 0
    episode: str = field(default_factory=_unique)  # the name under which its blocks are held
    # Blocks are reused only for the journal with their tag. A step number would not do: a step can run twice, with
    # different observations, if its first result was discarded.
    tag: str = field(default_factory=_unique)

    def followed_by(self, arrays: Arrays) -> "Journal":
        return Journal(self.identity, arrays, self.step + 1, self.episode)


@dataclass(frozen=True)
class Reply:
    actions: np.ndarray  # (horizon, columns) float32, all finite
    context_frames: int
    rebuilt: bool
    seconds: float  # from the start of the step until the actions are on the host
    stages: Mapping[str, float]  # seconds, by the model's own names
    video: np.ndarray | None = None
    queue_seconds: float = 0.0


@dataclass(frozen=True)
class Answer:
    """What a robot is told about a step."""

    actions: np.ndarray
    infer_ms: float
    context_frames: int
    history: str  # new, kept, rebuilt or lost
    video: bytes | None = None  # MP4


@dataclass(frozen=True)
class SavedSession:
    """A session after a step: its journal, and enough to recognise and answer a retry."""

    session_id: str
    journal: Journal
    cameras: tuple[str, ...]
    request_digest: str
    answer: Answer
