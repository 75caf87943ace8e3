"""The sessions in memory, who owns them, and the bound on their count."""

import hashlib
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dreamserve.policy import Adapter, Picture
from dreamserve.step import SavedSession

REMEMBERED_EVICTIONS = 65_536
UNNAMED_ID = re.compile("unnamed-[0-9a-f]{32}")  # such a session ends with its socket, whoever names it


def key_of(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()


@dataclass(eq=False)
class SessionOwner:
    """A connection, as the sessions see it."""

    is_alive: Callable[[], Awaitable[bool]]  # pings it, and closes it if it is dead
    own_id: str = field(default_factory=lambda: f"unnamed-{uuid.uuid4().hex}")  # for requests without an id
    open: bool = True
    owned: set[str] = field(default_factory=set)  # keys
    displaced: set[str] = field(default_factory=set)  # keys that another connection has taken from it
    step: Future[Any] | None = None


@dataclass(frozen=True)
class Preview:
    """What a request showed the model, for people to look at."""

    prompt: str
    state: Mapping[str, np.ndarray]
    adapter: Adapter
    picture: Picture | None


@dataclass(eq=False)
class Session:
    record: SavedSession
    preview: Preview
    named: bool
    restored: bool = False  # read from disk, and not stepped since
    used_at: float = field(default_factory=time.monotonic)
    noted: set[str] = field(default_factory=set)  # conversions already logged
    video_wanted: bool = False  # by an operator, for the next step
    video: tuple[int, bytes] | None = None  # the newest predicted video, and its step


class SessionTable:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.sessions: OrderedDict[str, Session] = OrderedDict()  # least recently used first
        # Open connections only. An evicted session keeps its owner, or a second robot could resume it from disk.
        self.owners: dict[str, SessionOwner] = {}
        self._evicted: OrderedDict[str, None] = OrderedDict()

    def put(self, key: str, session: Session) -> None:
        self.sessions[key] = session
        self.sessions.move_to_end(key)
        self._evicted.pop(key, None)
        session.used_at = time.monotonic()

    def remove(self, key: str) -> Session | None:
        """Forget all about a key, so that it is new if it returns."""
        self.disown(key)
        self._evicted.pop(key, None)
        return self.sessions.pop(key, None)

    def claim(self, key: str, client: SessionOwner) -> None:
        previous = self.owners.get(key)
        if previous is not None and previous is not client:
            previous.displaced.add(key)
            self.disown(key)
        self.owners[key] = client
        client.owned.add(key)

    def disown(self, key: str) -> None:
        if owner := self.owners.pop(key, None):
            owner.owned.discard(key)

    def was_evicted(self, key: str) -> bool:
        return key in self._evicted

    def mark_evicted(self, key: str) -> None:
        self._evicted[key] = None
        self._evicted.move_to_end(key)
        if len(self._evicted) > REMEMBERED_EVICTIONS:
            self.disown(self._evicted.popitem(last=False)[0])

    def evict_excess(self, busy: Container[str]) -> list[Session]:
        """Those without an open connection go first. Busy ones never go, so the count can run over for a while."""
        excess = len(self.sessions) - self.capacity
        if excess <= 0:
            return []
        victims = sorted((key for key in self.sessions if key not in busy), key=self.owners.__contains__)[:excess]
        for key in victims:
            self.mark_evicted(key)
        return [self.sessions.pop(key) for key in victims]
