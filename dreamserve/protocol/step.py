"""A step's request, its result, and the journal that it advances. All the packages pass these, and no others."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dreamserve.errors import StepError
from dreamserve.policy import Arrays, Picture, Request

StepName = tuple[str, int]  # an episode, and a step's number in it
PRIORITIES = ("normal", "high")
_STORABLE_DTYPES = {"bool", "complex64", *(f"float{bits}" for bits in (16, 32, 64))}
_STORABLE_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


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

    @cached_property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in self.arrays.values())

    @property
    def name(self) -> StepName:
        return self.episode, self.step

    def followed_by(self, arrays: Arrays) -> "Journal":
        return Journal(self.identity, arrays, self.step + 1, self.episode)


def storable(arrays: Arrays) -> dict[str, np.ndarray]:
    """A journal's arrays as a file takes them. Raises StepError for one that no file can hold."""
    result = {}
    for name, value in arrays.items():
        try:
            result[name] = np.asarray(value, order="C")
            if not isinstance(name, str) or result[name].dtype.name not in _STORABLE_DTYPES:
                raise TypeError(f"it is of {result[name].dtype}")
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"the journal's {name!r} cannot be saved ({error}); expected an array of numbers, named by text"
            raise StepError(problem) from None
    return result


@dataclass(frozen=True)
class EpisodePart:
    """Which message this is in an episode of a reset, and then a prediction and a commit for each chunk.

    The steps are the first prediction and the commits, each of which also computes the prediction after it. A reset's
    `model_request.inputs` are the first journal.
    """

    kind: Literal["reset", "prediction", "commit"]
    sampling: Mapping[str, Any]  # only what the message names, which holds for the rest of the episode
    pictures: int = 0  # from each camera
    unreadable: tuple[str, str] | None = None  # the refusal and its cause, should the prediction be the first


@dataclass(frozen=True)
class StepRequest:
    """A robot's request that has been decoded, validated and prepared for the model."""

    session_id: str | None  # None: the session of the connection that it came on
    env_id: str | None  # one of several sessions under that id, or of that connection
    starts_over: bool
    priority: str
    model_request: Request
    return_video: bool  # whether the robot asked for it; an operator can have the model predict one too
    message: bytes  # as it came, for a recording; empty if it is not to be recorded
    digest: str = ""  # of the message, to recognise a retry; empty where equal bytes do not show one
    cameras: tuple[str, ...] = ()  # the keys that the frames came under
    stacked: bool = False  # each of them sent several frames
    conversions: Mapping[str, str] = field(default_factory=dict)  # by kind: what to log, once per session
    warnings: Mapping[str, str] = field(default_factory=dict)  # likewise
    part: EpisodePart | None = None  # from a robot that commits
    # For people to look at:
    prompt: str = ""
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    picture: Picture | None = None


@dataclass(frozen=True)
class ResetRequest:
    """With neither list, it ends all the sessions of the connection that it came on."""

    session_ids: Sequence[str] | None = None
    env_ids: Sequence[str] | None = None  # without them, all the environments under those ids


@dataclass(frozen=True)
class StepResult:
    """A runner fills in what the device knows, and the engine the rest."""

    journal: Journal  # after the step
    actions: np.ndarray  # (horizon, columns) float32, all finite
    context_frames: int
    history: str  # kept or rebuilt; from the engine also new or lost
    infer_ms: float  # from the start of the step until the actions are on the host
    stages: Mapping[str, float] = field(default_factory=dict)  # seconds, by the model's own names
    frames: np.ndarray | None = None  # the predicted video, (T, H, W, 3) uint8
    queue_ms: float = 0.0
    session_id: str = ""
    video: bytes | None = None  # `frames` as MP4, if the robot asked for it
    ran: bool = True  # if not, this is the result of the session's last step again, or an empty one
