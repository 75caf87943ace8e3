"""The sessions in memory, what is known of each id, and the bounds on both."""

import time
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum

from dreamserve.policy import Adapter
from dreamserve.protocol.step import Journal, StepName
from dreamserve.sessions.journal_file import SavedSession
from dreamserve.sessions.owner import SessionOwner

REMEMBERED_IDS = 65_536  # besides those of the sessions in memory
_MISSED_TURNS = 8  # after so many, an environment that took turns with others counts as finished


class Standing(IntEnum):
    """How likely a session is to go on. Many clients never reset, and end an episode by taking a new id."""

    FINISHED = 0  # its connection has gone on to other ids
    AWAY = 1  # its connection has closed, and may come back
    DOUBTFUL = 2  # its connection has just begun another id, as the next episode or as the next environment
    RUNNING = 3


@dataclass(eq=False)
class Session:
    saved: SavedSession
    named: bool
    adapter: Adapter
    prompt: str  # of its last request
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
    turn: int = 0  # its owner's count of turns, at its last
    gap: int = 0  # the most turns that have passed from one of its own to the next
    finished: bool = False  # as it stood when its owner closed
    leaving: Session | None = None  # evicted, and on its way to the disk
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
        claim.lost, claim.over_budget, claim.leaving = False, False, None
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

    def take_turn(self, key: str, owner: SessionOwner, continues: bool) -> None:
        """Make it the owner's newest session. `continues` says that it runs a step after its first."""
        claim = self.claim(key)
        if claim.owner is not owner:
            claim.owner, claim.turn, claim.gap = owner, owner.turns + 1, 0
        if continues:
            owner.lapped = max(owner.lapped, claim.turn)
        if continues or claim.turn != owner.turns:
            owner.turns += 1
            claim.turn, claim.gap = owner.turns, max(claim.gap, owner.turns - claim.turn)
        owner.note_step(key)

    def standing(self, key: str) -> Standing:
        """A connection runs at most as many episodes at once as there is room for sessions."""
        claim = self.claims.get(key)
        if claim is None or (owner := claim.owner) is None:
            return Standing.FINISHED if claim and claim.finished else Standing.AWAY
        idle, takes_turns = owner.turns - claim.turn, claim.gap > 1
        if idle <= takes_turns * _MISSED_TURNS * claim.gap:
            return Standing.RUNNING
        finished = takes_turns or claim.turn < owner.lapped or idle >= self.capacity
        return Standing.FINISHED if finished else Standing.DOUBTFUL

    def disown(self, key: str) -> None:
        """A claim that is left with nothing to say goes, so that finished episodes do not push out the others."""
        if claim := self.claims.get(key):
            claim.finished, claim.owner = self.standing(key) is Standing.FINISHED, None
            if not (claim.shared or claim.lost or key in self.sessions):
                del self.claims[key]

    def journal_bytes(self) -> int:
        return sum(session.journal.nbytes for session in self.sessions.values())

    def evict_excess(self, busy: Container[str], has_disk: bool) -> list[tuple[Session, bool]]:
        """By last use, but running ones go last, and only to a disk. Busy ones never go, so both bounds can run over.

        Returns the sessions, each with whether it went for the budget and not for the count.
        """
        held, evicted = self.journal_bytes(), []
        if len(self.sessions) <= self.capacity and held <= self.budget:
            return []
        running = {key for key in self.sessions if self.standing(key) is Standing.RUNNING}
        movable = [key for key in self.sessions if key not in busy and (has_disk or key not in running)]
        for key in sorted(movable, key=running.__contains__):
            few_enough = len(self.sessions) <= self.capacity
            if few_enough and held <= self.budget:
                break
            claim = self.claim(key)
            claim.lost, claim.over_budget = True, few_enough
            evicted.append((session := self.sessions.pop(key), few_enough))
            held -= session.journal.nbytes
        return evicted
