"""The one record of a session."""

import asyncio
import time
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

from dreamserve.protocol.step import Chunk
from dreamserve.sessions.owner import SessionOwner

_MISSED_TURNS = 8  # after so many, an environment that took turns with others counts as finished


class History(Enum):
    EMPTY = auto()  # as far as this process knows: the last one may have left a file
    IN_MEMORY = auto()
    ON_DISK = auto()
    LOST = auto()


class Standing(IntEnum):
    """How likely a session is to go on. Many clients never reset, and end an episode by taking a new id."""

    FINISHED = 0  # its connection has gone on to other ids
    AWAY = 1  # its connection has closed, and may come back
    DOUBTFUL = 2  # its connection has just begun another id, as the next episode or as the next environment
    RUNNING = 3


@dataclass(eq=False)
class Session:
    """What is known of an id. It outlasts the history, or a second robot could resume that from the disk."""

    key: str
    history: History = History.EMPTY
    last: Chunk | None = None  # while it is in memory, or has been read from the disk for a request
    loss: str | None = None  # why it is lost
    used_at: float = field(default_factory=time.monotonic)

    owner: SessionOwner | None = None  # the open connection whose request was accepted last
    named: bool = True  # if not, it ends with its owner
    env_id: str | None = None
    shared: bool = False  # two robots have used the id, and nothing tells them apart once they reconnect
    answered_on: str = ""  # the `own_id` of the connection that the last chunk was made for
    received: bool = False  # that robot has sent something since, so it has the chunk
    logged: set[str] = field(default_factory=set)  # the conversions that have been

    turn: int = 0  # its owner's count of turns, at its last
    gap: int = 0  # the most turns that have passed from one of its own to the next
    finished: bool = False  # as it stood when its owner closed

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # its requests go one at a time
    requests: int = 0  # that hold the lock or wait for it
    endings: int = 0  # counted, so that a request can tell that the session was ended under it

    def leave_memory(self, history: History, loss: str | None = None) -> None:
        self.history, self.last, self.loss = history, None, loss

    def take_turn(self, owner: SessionOwner, continues: bool) -> None:
        """Become the owner's newest session. `continues` says that it runs a step after its first."""
        if self.owner is not owner:
            self.owner, self.turn, self.gap = owner, owner.turns + 1, 0
        if continues:
            owner.lapped = max(owner.lapped, self.turn)
        if continues or self.turn != owner.turns:
            owner.turns += 1
            self.turn, self.gap = owner.turns, max(self.gap, owner.turns - self.turn)
        owner.note_step(self.key)

    def standing(self, capacity: int) -> Standing:
        """A connection runs at most `capacity` episodes at once. This only reads, since the store's thread asks too."""
        if (owner := self.owner) is None:
            return Standing.FINISHED if self.finished else Standing.AWAY
        idle, takes_turns = owner.turns - self.turn, self.gap > 1
        if idle <= takes_turns * _MISSED_TURNS * self.gap:
            return Standing.RUNNING
        return Standing.FINISHED if takes_turns or self.turn < owner.lapped or idle >= capacity else Standing.DOUBTFUL

    def was_taken_from(self, owner: SessionOwner) -> bool:
        return self.key in owner.stepped and self.owner is not owner

    def describe(self) -> dict[str, Any]:
        """Of one that is in memory."""
        assert self.last
        return {
            "id": self.last.session_id,
            "named": self.named,
            "adapter": self.last.step.request.adapter,
            "prompt": self.last.step.prompt,
            "step": self.last.journal.step,
            "history": self.last.history,
            "context_frames": self.last.context_frames,
            "infer_ms": self.last.infer_ms,
            "connected": self.owner is not None,
            "busy": self.requests > 0,
            "idle_seconds": time.monotonic() - self.used_at,
        }
