"""The sessions in memory, who owns them, and the bound on their count."""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field

from dreamserve.policy import Adapter
from dreamserve.sessions.journal_file import SavedSession
from dreamserve.sessions.owner import SessionOwner
from dreamserve.step import Journal

REMEMBERED_EVICTIONS = 65_536
UNNAMED_ID = re.compile("unnamed-[0-9a-f]{32}")  # such a session ends with its socket, whoever names it


def key_of(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()


@dataclass(eq=False)
class Session:
    saved: SavedSession
    named: bool
    adapter: Adapter
    prompt: str
    restored: bool = False  # read from disk, and not stepped since
    used_at: float = field(default_factory=time.monotonic)
    noted: set[str] = field(default_factory=set)  # conversions already logged

    @property
    def journal(self) -> Journal:
        return self.saved.result.journal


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

    def claim(self, key: str, owner: SessionOwner) -> None:
        previous = self.owners.get(key)
        if previous is not None and previous is not owner:
            previous.displaced.add(key)
            self.disown(key)
        self.owners[key] = owner
        owner.owned.add(key)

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
