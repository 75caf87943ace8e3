"""The sessions in memory, what is known of each id, and the bounds on both."""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from dreamserve.events import StepName
from dreamserve.policy import Adapter
from dreamserve.sessions.journal_file import SavedSession
from dreamserve.sessions.owner import SessionOwner
from dreamserve.step import Journal

REMEMBERED_IDS = 65_536  # besides those of the sessions in memory
UNNAMED_ID = re.compile("unnamed-[0-9a-f]{32}(/.*)?", re.DOTALL)  # such a session ends with its socket


def key_of(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()


@dataclass(eq=False)
class Session:
    saved: SavedSession
    named: bool
    adapter: Adapter
    # Of its last request:
    prompt: str
    state: Mapping[str, np.ndarray]
    env_id: str | None
    restored: bool = False  # read from disk, and not stepped since
    used_at: float = field(default_factory=time.monotonic)

    @property
    def journal(self) -> Journal:
        return self.saved.result.journal


@dataclass(eq=False)
class Claim:
    """What is known of an id. It outlasts the session, or a second robot could resume that from disk."""

    owner: SessionOwner | None = None  # the open connection whose request was accepted last
    shared: bool = False  # two robots have used it, and nothing tells them apart once they reconnect
    lost: bool = False  # its history went without its robot asking
    over_budget: bool = False  # and it went for the journals' size
    received: StepName | None = None  # whose chunk its robot is known to have got, since it has sent something after it
    unnamed: bool = False  # it ends with its owner
    env_id: str | None = None  # of the last request that was accepted
    noted: set[str] = field(default_factory=set)  # what has been logged of its requests


class SessionTable:
    def __init__(self, capacity: int, budget: int) -> None:
        self.capacity, self.budget = capacity, budget  # sessions, and the bytes of their journals
        self.sessions: OrderedDict[str, Session] = OrderedDict()  # least recently used first
        self.claims: OrderedDict[str, Claim] = OrderedDict()  # likewise

    def put(self, key: str, session: Session) -> None:
        self.sessions[key] = session
        self.sessions.move_to_end(key)
        claim = self.claim(key)
        claim.lost = claim.over_budget = False
        session.used_at = time.monotonic()

    def claim(self, key: str) -> Claim:
        """The id's claim, made if need be."""
        claim = self.claims.setdefault(key, Claim())
        self.claims.move_to_end(key)
        if len(self.claims) > REMEMBERED_IDS + len(self.sessions):
            forgotten = next(other for other in self.claims if other not in self.sessions)
            if owner := self.claims.pop(forgotten).owner:
                owner.stepped.discard(forgotten)
        return claim

    def owner_of(self, key: str) -> SessionOwner | None:
        return self.claims[key].owner if key in self.claims else None

    def disown(self, key: str) -> None:
        """A claim that is left with nothing to say goes, so that finished episodes do not push out the others."""
        if claim := self.claims.get(key):
            claim.owner = None
            if not (claim.shared or claim.lost or key in self.sessions):
                del self.claims[key]

    def journal_bytes(self) -> int:
        return sum(session.journal.nbytes for session in self.sessions.values())

    def evict_excess(self, busy: Container[str]) -> list[tuple[Session, bool]]:
        """By last use, but each open connection's newest goes last. Busy ones never go, so both bounds can run over.

        Returns the sessions, each with whether it went for the budget and not for the count.
        """
        held, evicted = self.journal_bytes(), []
        if len(self.sessions) <= self.capacity and held <= self.budget:
            return []
        for key in sorted((key for key in self.sessions if key not in busy), key=self._is_newest):
            few_enough = len(self.sessions) <= self.capacity
            if few_enough and held <= self.budget:
                break
            claim = self.claim(key)
            claim.lost, claim.over_budget = True, few_enough
            evicted.append((session := self.sessions.pop(key), few_enough))
            held -= session.journal.nbytes
        return evicted

    def _is_newest(self, key: str) -> bool:
        owner = self.owner_of(key)
        return owner is not None and owner.newest == key
