"""The recent steps of all sessions, within fixed bounds. They outlast their session, since people look afterwards."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from dreamserve.errors import Dropped, Refusal, one_line
from dreamserve.page.steps import ShownStep, Still, lateness
from dreamserve.protocol.step import Chunk, Step, StepName
from dreamserve.recording.entries import Entry
from dreamserve.robot import Robot
from dreamserve.sessions.events import Events
from dreamserve.sessions.ids import key_of
from dreamserve.sessions.owner import SessionOwner
from dreamserve.video import encode_mp4

MAX_STEPS, MAX_BYTES = 2048, 128 << 20
MAX_ENDED_SESSIONS = 256
EXACT_BYTES = 16 << 20  # the newest pictures stay as they are, and older ones become JPEGs
_OVERHEAD_BYTES = 4096  # for a step's small objects
log = logging.getLogger(__name__)

_UNKNOWN_CHUNK_SECONDS = 1.0


@dataclass(eq=False, kw_only=True)
class KeptStep(ShownStep):
    track: "Track"
    priority: str
    stages: Mapping[str, float]

    @property
    def name(self) -> StepName:
        return self.entry.header.episode, self.entry.step

    @property
    def nbytes(self) -> int:
        media = (self.picture.nbytes if self.picture else 0) + len(self.entry.video or b"")
        return media + self.entry.actions.nbytes + 4 * len(self.entry.prompt) + _OVERHEAD_BYTES


@dataclass(eq=False)
class Track:
    """The steps under one session's id, which may be of several episodes."""

    key: str
    session_id: str
    # Steps have consecutive ids from here. It is the time, so that an old link never leads to another step.
    origin: int = field(default_factory=lambda: time.time_ns() // 1000)
    steps: deque[KeptStep] = field(default_factory=deque)  # never empty
    robot: tuple[str, str | None] = ("", None)  # the connection and the environment of its last step
    ended: str | None = None  # why, once the session has left memory
    on_disk: bool = False  # and it can go on from there
    successor: tuple[str, str] | None = None  # the key and id that its robot has gone on to
    prediction: str | None = None  # an operator's video is "wanted" of the next step, or "running"
    prediction_error: str | None = None

    @property
    def may_go_on(self) -> bool:
        return not self.ended or self.on_disk

    def find(self, step_id: int | None) -> KeptStep | None:
        index = len(self.steps) - 1 if step_id is None else step_id - self.steps[0].id
        return self.steps[index] if 0 <= index < len(self.steps) else None


class Timeline:
    """Belongs to the event loop."""

    def __init__(self, events: Events) -> None:
        self.tracks: dict[str, Track] = {}  # by the session's key
        self.steps: dict[KeptStep, None] = {}  # oldest first
        self.named: dict[StepName, KeptStep] = {}
        self.nbytes = 0
        self._events = events
        self._ended: dict[str, None] = {}  # keys, oldest first
        self._exact: dict[KeptStep, int] = {}  # the size of each picture that is no JPEG yet, oldest first
        self._compressing: asyncio.Task[None] | None = None

    def keep(self, owner: SessionOwner, chunk: Chunk, total_ms: float) -> KeptStep:
        track, picture = self._track(owner, chunk.step.env_id, chunk.session_id), chunk.step.picture
        step = KeptStep(
            id=track.steps[-1].id + 1 if track.steps else track.origin,
            entry=replace(Entry.of(chunk, owner.address), request=b"", actions=chunk.actions.copy()),
            total_ms=total_ms,
            picture=Still.of(picture.pixels, picture.views) if picture else None,
            track=track,
            priority=chunk.step.priority,
            stages=chunk.stages,
        )
        track.steps.append(step)
        self.steps[step], self.named[step.name] = None, step
        self.nbytes += step.nbytes
        if step.picture:
            self._exact[step] = step.picture.nbytes
        self._trim()
        if sum(self._exact.values()) > EXACT_BYTES and (self._compressing is None or self._compressing.done()):
            self._compressing = asyncio.create_task(self._compress())
        if late := step.lateness:
            cause = "; it also predicted video" if chunk.step.request.return_video else ""
            self._events.add("late", late + cause, chunk.session_id, owner.address, step.name)
        return step

    def note_abandoned(self, owner: SessionOwner, session_id: str, robot: Robot, waited_ms: float) -> None:
        """Its robot has closed the socket before the step could start."""
        if late := lateness(robot, "its robot left without a chunk after waiting", waited_ms):
            track = self.tracks.get(key_of(session_id))
            self._events.add("late", late, session_id, owner.address, track.steps[-1].name if track else None)

    def amend(self, step: KeptStep, **media: Any) -> None:
        """Give a step another `picture`, or an `entry` with a video, if it is still kept."""
        if step in self.steps:
            before = step.nbytes
            vars(step).update(media)
            self.nbytes += step.nbytes - before
            self._trim()

    def note_end(self, key: str, why: str, on_disk: bool = False) -> None:
        if (track := self.tracks.get(key)) is None:
            return
        track.ended, track.on_disk, self._ended[key] = why, on_disk, None
        if track.prediction == "wanted" and not on_disk:
            track.prediction, track.prediction_error = None, "the episode ended before its next step"
        if len(self._ended) > MAX_ENDED_SESSIONS:
            for step in list(self.tracks[next(iter(self._ended))].steps):
                self._drop(step)

    def _track(self, owner: SessionOwner, env_id: str | None, session_id: str) -> Track:
        key, robot = key_of(session_id), (owner.own_id, env_id)
        if key not in self.tracks:
            # Many clients never reset, and end an episode by taking a new id. One that only takes turns comes back.
            for last in self.tracks.values():
                if last.robot == robot and not last.successor:
                    last.successor = key, session_id
                    if last.may_go_on:
                        left = f"is left at step {last.steps[-1].entry.step}: its robot has begun {session_id!r}"
                        self._events.add("ended", left, last.session_id, owner.address)
            self.tracks[key] = Track(key, session_id)
        track = self.tracks[key]
        track.robot, track.ended, track.successor = robot, None, None
        self._ended.pop(key, None)
        return track

    def _trim(self) -> None:
        """Oldest first, but a session that may go on keeps its last step, as long as few do."""
        while len(self.steps) > MAX_STEPS or self.nbytes > MAX_BYTES:
            oldest = islice(self.steps, len(self.steps) // 4)
            spare = (step for step in oldest if not step.track.may_go_on or step is not step.track.steps[-1])
            self._drop(next(spare, next(iter(self.steps))))

    def _drop(self, step: KeptStep) -> None:
        """It is its track's oldest."""
        del self.steps[step]
        self.named.pop(step.name, None)
        self.nbytes -= step.nbytes
        self._exact.pop(step, None)
        step.track.steps.popleft()
        if not step.track.steps:
            del self.tracks[step.track.key]
            self._ended.pop(step.track.key, None)

    async def _compress(self) -> None:
        while sum(self._exact.values()) > EXACT_BYTES:
            # The older quarter at once, since waking a thread costs too.
            batch = {step: step.picture for step in islice(self._exact, 1 + len(self._exact) // 4) if step.picture}
            jpegs = await asyncio.to_thread(list, map(Still.as_jpeg, batch.values()))
            for step, jpeg in zip(batch, jpegs, strict=True):
                self._exact.pop(step, None)
                self.amend(step, picture=jpeg)


class Predictions:
    """The predicted video that an operator asks of a session's next step."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._encoding: dict[str, asyncio.Task[None]] = {}  # by the session's key

    def ask(self, key: str) -> bool:
        """Returns whether the session may take another step. Asking again before the video is there changes nothing."""
        track = self._timeline.tracks.get(key)
        if track is None or not track.may_go_on:
            return False
        track.prediction, track.prediction_error = track.prediction or "wanted", None
        return True

    def cancel(self, key: str) -> None:
        if (track := self._timeline.tracks.get(key)) and track.prediction == "wanted":
            track.prediction = None

    @contextmanager
    def around_step(self, key: str, step: Step) -> Iterator[Step]:
        """The step to run, within which to call `deliver`. It gets one try, so a failing decoder blocks no robot."""
        track = self._timeline.tracks.get(key)
        if track is None or track.prediction != "wanted":
            yield step
            return
        track.prediction = "running"
        try:
            yield replace(step, request=replace(step.request, return_video=True))
        except (Refusal, Dropped):
            raise
        except Exception as error:
            track.prediction, track.prediction_error = None, str(error)
            raise
        finally:
            if track.prediction == "running" and key not in self._encoding:  # no step has run
                track.prediction = "wanted"

    def deliver(self, step: KeptStep, chunk: Chunk) -> None:
        """Of a step that has predicted video. Its robot does not wait for the encoder."""
        track = step.track
        if track.prediction != "running" or track.key in self._encoding:
            return
        if chunk.video or chunk.frames is None:
            track.prediction, track.prediction_error = None, None if chunk.video else "the model gave none"
        else:
            self._encoding[track.key] = asyncio.create_task(
                self._encode(step, chunk.frames, chunk.step.robot.chunk_seconds)
            )

    async def _encode(self, step: KeptStep, frames: np.ndarray, seconds: float) -> None:
        try:
            video = await asyncio.to_thread(encode_mp4, frames, seconds or _UNKNOWN_CHUNK_SECONDS)
            self._timeline.amend(step, entry=replace(step.entry, video=video))
        except Exception as error:
            log.error("the page's video could not be encoded: %s", one_line(error))
            step.track.prediction_error = f"it could not be encoded: {one_line(error)}"
        finally:
            step.track.prediction = None
            del self._encoding[step.track.key]
