"""What the live page keeps of each session's last step. It goes at the first step after the session has left memory."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dreamserve.engine.engine import Engine
from dreamserve.errors import one_line
from dreamserve.policy import Picture
from dreamserve.sessions.table import key_of
from dreamserve.step import StepRequest, StepResult
from dreamserve.video import encode_mp4

log = logging.getLogger(__name__)


@dataclass
class Preview:
    state: Mapping[str, np.ndarray]
    picture: Picture | None
    episode: str
    step: int
    version: str  # another for every step that runs
    actions: np.ndarray
    video_wanted: bool = False  # by an operator, for the next step
    video: tuple[int, bytes] | None = None  # the newest predicted video, and its step


class Previews:
    def __init__(self, engine: Engine) -> None:
        self._policy, self._sessions = engine.policy, engine.sessions.table.sessions
        self._previews: dict[str, Preview] = {}  # by the session's key

    def get(self, key: str) -> Preview | None:
        session = self._sessions.get(key)
        preview = self._previews.get(key)
        return preview if session and preview and preview.episode == session.journal.episode else None

    def with_wanted_video(self, session_id: str, request: StepRequest) -> StepRequest:
        """For one try only, so that a decoder that fails cannot block the robot."""
        preview = self.get(key_of(session_id))
        if preview is None or not preview.video_wanted:
            return request
        preview.video_wanted = False
        return replace(request, model_request=replace(request.model_request, return_video=True))

    async def note(self, request: StepRequest, result: StepResult) -> None:
        key, journal = key_of(result.session_id), result.journal
        if key not in self._sessions:
            return
        preview = Preview(request.state, request.picture, journal.episode, journal.step, journal.tag, result.actions)
        if last := self.get(key):
            preview.video_wanted, preview.video = last.video_wanted, last.video
        self._previews[key] = preview
        for ended in self._previews.keys() - self._sessions.keys():
            del self._previews[ended]
        if result.video:
            preview.video = journal.step, result.video
        elif result.frames is not None:
            seconds = self._policy.robots[request.model_request.adapter].chunk_seconds
            try:
                preview.video = journal.step, await asyncio.to_thread(encode_mp4, result.frames, seconds)
            except Exception as error:  # the step has been taken, and its robot must get its actions
                log.error("the page's video could not be encoded: %s", one_line(error))
