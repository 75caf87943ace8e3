"""One environment's sessions: their ids, the step that each has reached, and their ending."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dreamserve_client.channel import Channel
from dreamserve_client.codec import pack, unpack_reply
from dreamserve_client.errors import HistoryLost, PolicyError

log = logging.getLogger(__name__)

_IDS_PER_RESET = 1000  # the server bounds the length of a list


@dataclass
class _Session:
    step: int | None  # the last that was answered. None: the caller chose the id, and the server may know it already
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    loss: str | None = None


class Environment:
    """It has a socket of its own, since the server answers one socket's requests in order."""

    def __init__(self, new_channel: Callable[[], Channel], env_id: str | None) -> None:
        self._env_id = env_id
        self._new_channel, self.channel = new_channel, new_channel()
        self._own_id = str(uuid.uuid4())
        self._sessions: dict[str, _Session] = {}
        self._unended: list[str] = []  # reset here, while the server has not been told

    def prepare(self, request: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
        """Pack a request. The function that is returned sends it and returns the reply, on any thread."""
        own = request.get("session_id") is None
        session_id = self._own_id if own else as_id("session_id", request["session_id"])
        session = self._sessions.setdefault(session_id, _Session(step=0 if own else None))
        # The counter tells a retry from a new step whose observation happens to equal the last.
        frame = pack({**request, "session_id": session_id, "request_id": f"{session.nonce}-{session.step}"})
        channel = self.channel

        def send() -> dict[str, Any]:
            if session.loss is None:
                self._send_resets(channel.request)
                reply = unpack_reply(channel.request(frame))
                session.loss = find_loss(reply, session.step)
                session.step = reply.get("session", {}).get("step", (session.step or 0) + 1)
            if session.loss:  # and it stays lost, or the next reply would pass for the episode's own
                raise HistoryLost(f"session {session_id!r} {session.loss}; call reset() and start the episode again")
            return reply

        return send

    def end(self, session_id: str) -> None:
        """The server is told before the next request."""
        self._sessions.pop(session_id, None)
        self._unended.append(session_id)

    def end_all(self) -> None:
        self.abandon_request()
        for session_id in list(self._sessions):
            self.end(session_id)
        self._own_id = str(uuid.uuid4())

    def tell_server(self) -> None:
        """Of the sessions that have ended. One that is away is told before the next request instead."""
        try:
            self._send_resets(self.channel.request_briefly)
        except PolicyError as error:
            log.warning("the server could not be told that the episode has ended: %s", error)

    def abandon_request(self) -> None:
        if self.channel.busy:
            self.channel.close()
            self.channel = self._new_channel()

    def _send_resets(self, send: Callable[[bytes], object]) -> None:
        while ids := self._unended[:_IDS_PER_RESET]:
            send(pack({"endpoint": "reset", "session_ids": ids, "env_id": self._env_id}))
            told = set(ids)
            self._unended = [session_id for session_id in self._unended if session_id not in told]


def find_loss(reply: Mapping[str, Any], last_step: int | None) -> str | None:
    """Why a reply does not continue its session, if it does not. After a restart a server says `new`, not `lost`."""
    session = reply.get("session", {})
    history, step = session.get("history"), session.get("step")
    if history == "lost":
        return f"has lost its history: the server says 'lost' at step {step}, and its log says why"
    if last_step is not None and step not in (None, last_step + 1):
        hint = "; a server with --state-dir none forgets it in a restart" if history == "new" else ""
        return f"has lost its history: the server says {history!r} at step {step}, not step {last_step + 1}{hint}"
    return None


def as_id(name: str, value: Any) -> str:
    """As the server reads an id, so that 7, '7' and an array of one 7 are the same."""
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, bool) or not isinstance(value, (str, int)) or not 0 < len(str(value).encode()) <= 256:
        raise ValueError(f"{name} is {repr(value)[:80]}; expected an integer, or text of 1 to 256 bytes")
    return str(value)
