"""Sessions: which journal a request continues, and when a journal is replaced or ended. Runs on the event loop."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from dreamserve.errors import Dropped, Refusal
from dreamserve.sessions.journal_file import Damaged, NewerFormat, SavedSession
from dreamserve.sessions.owner import SessionOwner
from dreamserve.sessions.store import SessionStore
from dreamserve.sessions.table import UNNAMED_ID, Session, SessionTable, key_of
from dreamserve.step import Journal, StepRequest, StepResult

log = logging.getLogger(__name__)

_EVICTED = "it was evicted or ended; if it was still in use, raise --max-sessions, or set --state-dir and its budget"


@dataclass
class _Turns:
    """The requests for one session, which go one at a time. It exists only while there are some."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    endings: int = 0  # how often the session has been ended under them


@dataclass(frozen=True)
class _Start:
    """What a request continues from."""

    session: Session | None = None
    loss: str | None = None  # why its history is gone, if it had one
    retry: bool = False
    takeover: bool = False


@dataclass(frozen=True)
class Turn:
    """An accepted request's hold on its session."""

    owner: SessionOwner
    request: StepRequest
    key: str
    journal: Journal  # to continue from
    start: _Start
    endings: int
    retried: StepResult | None  # if the request repeats the last, there is nothing to run


class Sessions:
    def __init__(self, max_sessions: int, store: SessionStore | None, release: Callable[[str], None]) -> None:
        """`release` is told of each episode whose blocks are no longer wanted."""
        self.table = SessionTable(max_sessions)
        self.counts: Counter[str] = Counter()  # steps by their history, "retried", and "evicted"
        self._store, self._release = store, release
        self._turns: dict[str, _Turns] = {}
        # Digests of requests refused to displaced robots. Clients reconnect and send them again by themselves.
        self._turned_away: deque[str] = deque(maxlen=1024)

    @asynccontextmanager
    async def turn(self, client: SessionOwner, request: StepRequest, identity: str) -> AsyncIterator[Turn]:
        """Entering is the last point of refusal. Within it, `advance` keeps the step."""
        if request.session_id and UNNAMED_ID.fullmatch(request.session_id):
            raise Refusal(
                f"'session_id' is {request.session_id!r}, which the server made up; expected your own", "value"
            )
        key = key_of(request.session_id or client.own_id)
        async with self._turn(key) as turns:
            while True:  # a reset can come while the disk is read or an owner is asked, and then the answer is stale
                endings = turns.endings
                start = await self._find_start(client, key, request, identity)
                if turns.endings == endings:
                    break
            if not client.open:
                raise Dropped
            self.table.claim(key, client)
            if start.takeover:  # now, so that the other robot's history is gone even if this step fails
                self._end(key, lost=True)
                self.table.claim(key, client)
                with suppress(ValueError):
                    self._turned_away.remove(request.digest)
            retried = None
            if start.session and start.retry:
                self.table.put(key, start.session)
                self.counts["retried"] += 1
                retried = replace(start.session.saved.result, retried=True)
            elif start.session is None and (replaced := self.table.sessions.get(key)):
                self._release(replaced.journal.episode)
            journal = start.session.journal if start.session else Journal(identity)
            try:
                yield Turn(client, request, key, journal, start, turns.endings, retried)
            finally:
                session = self.table.sessions.get(key)
                if not (client.open and session and session.journal.episode == journal.episode):
                    self._release(journal.episode)
                self._evict_excess()

    async def advance(self, turn: Turn, result: StepResult) -> StepResult:
        """Make a step its session's last, on disk first. Returns the result as the robot is told it."""
        request, session, key = turn.request, turn.start.session, turn.key
        if session is None:
            history = "lost" if turn.start.loss else "new"
        else:
            history = "rebuilt" if session.restored else result.history
        result = replace(result, history=history, session_id=request.session_id or turn.owner.own_id)
        saved = SavedSession(replace(result, frames=None), request.cameras, request.digest)

        def was_ended() -> bool:  # a reset wins over a step in flight
            return self._turns[key].endings != turn.endings

        if self._store and request.session_id and not was_ended():
            for dropped in await self._store.save(key, saved, {*self.table.sessions, *self._turns}):
                self.table.mark_evicted(dropped)
        self.counts[history] += 1
        if turn.start.loss:
            log.warning("session %r starts over without its history: %s", result.session_id, turn.start.loss)
        if not was_ended():
            session = session or _session(saved, request)
            session.saved, session.prompt, session.restored = saved, request.prompt, False
            for kind in request.conversions.keys() - session.noted:
                log.info("session %r: %s", result.session_id, request.conversions[kind])
                session.noted.add(kind)
            self.table.put(key, session)
        return result

    async def reset(self, client: SessionOwner, session_ids: Iterable[str] | None) -> None:
        """End the named sessions, or all of this connection's, but none that another live robot owns."""
        keys = list(client.owned) if session_ids is None else map(key_of, session_ids)
        living: set[SessionOwner] = set()
        deletions = []
        for key in keys:
            owner = self.table.owners.get(key, client)
            if owner is not client and owner not in living and await self._is_alive(owner):
                living.add(owner)
            if self.table.owners.get(key, client) is client and key not in client.displaced:
                deletions.append(self._end(key, lost=False))
        await asyncio.gather(*filter(None, deletions))

    async def end(self, session_id: str) -> bool:
        """An operator's ending, which the robot is told as `lost`. Returns whether there was such a session."""
        key = key_of(session_id)
        known = key in self.table.sessions or key in self._turns
        if not known and self._store is None:
            return False
        deletion = self._end(key, lost=known or self.table.was_evicted(key))
        on_disk = deletion is not None and await deletion
        if on_disk and key not in self.table.sessions:
            self.table.mark_evicted(key)
        return known or on_disk

    async def end_idle(self, seconds: float) -> list[str]:
        limit = time.monotonic() - seconds
        idle = {key: s for key, s in self.table.sessions.items() if s.used_at < limit and key not in self._turns}
        await asyncio.gather(*filter(None, [self._end(key, lost=True) for key in idle]))
        return [session.saved.result.session_id for session in idle.values()]

    def disconnect(self, client: SessionOwner) -> None:
        if not client.open:
            return
        client.close()
        for key in list(client.owned):
            self.table.disown(key)
            if session := self.table.sessions.get(key):
                self._release(session.journal.episode)
        self._end(key_of(client.own_id), lost=False, stored=False)

    def is_connected(self, key: str) -> bool:
        return key in self.table.owners

    def is_busy(self, key: str) -> bool:
        return key in self._turns

    @asynccontextmanager
    async def _turn(self, key: str) -> AsyncIterator[_Turns]:
        turns = self._turns.setdefault(key, _Turns())
        turns.requests += 1
        try:
            async with turns.lock:
                yield turns
        finally:
            turns.requests -= 1
            if not turns.requests:
                del self._turns[key]

    async def _find_start(self, client: SessionOwner, key: str, request: StepRequest, identity: str) -> _Start:
        if key in client.displaced:
            self._turned_away.append(request.digest)
            raise Refusal(
                f"session_id {request.session_id!r} has been taken over by another connection; "
                "give each robot its own id",
                "ownership",
            )
        session, loss = await self._recall(key, request)
        same_model = session is not None and session.journal.identity == identity

        owner = self.table.owners.get(key)
        if owner is not client:
            if session and same_model and session.saved.request_digest == request.digest:
                return _Start(session, retry=True)
            if request.digest in self._turned_away or (owner and await self._is_alive(owner)):
                return _Start(loss="another live connection was using its id; give each robot its own", takeover=True)
        if session is None:
            return _Start(loss=loss)
        if not same_model:
            return _Start(loss="its history is from other weights, another adapter or another precision")
        if session.saved.cameras != request.cameras:
            raise Refusal(
                f"the cameras sent are {list(request.cameras)}, but this session began with "
                f"{list(session.saved.cameras)}; send the same cameras throughout, or reset",
                "cameras",
            )
        return _Start(session)

    async def _recall(self, key: str, request: StepRequest) -> tuple[Session | None, str | None]:
        """The session from memory or disk, or else why it is lost, if it is."""
        if session := self.table.sessions.get(key):
            return session, None
        try:
            record = await self._store.load(key) if self._store and request.session_id else None
        except Damaged as error:
            return None, f"its file is damaged: {error}"
        except NewerFormat as error:
            message = f"the stored session {request.session_id!r} is from a newer release: {error}; use another id"
            raise Refusal(message, "stored_format") from None
        if record:
            return _session(record, request, restored=True), None
        return None, _EVICTED if self.table.was_evicted(key) else None

    async def _is_alive(self, owner: SessionOwner) -> bool:
        if not await owner.is_alive():
            self.disconnect(owner)
        return owner.open

    def _evict_excess(self) -> None:
        for session in self.table.evict_excess(busy=self._turns):
            self._release(session.journal.episode)
            self.counts["evicted"] += 1

    def _end(self, key: str, lost: bool, stored: bool = True) -> asyncio.Future[bool] | None:
        """Takes effect at once. The result, if any, is the deletion of the session's file."""
        if session := self.table.remove(key):
            self._release(session.journal.episode)
        if turns := self._turns.get(key):
            turns.endings += 1
        if lost:
            self.table.mark_evicted(key)
        return self._store.delete(key) if self._store and stored else None


def _session(saved: SavedSession, request: StepRequest, restored: bool = False) -> Session:
    return Session(saved, request.session_id is not None, request.model_request.adapter, request.prompt, restored)
