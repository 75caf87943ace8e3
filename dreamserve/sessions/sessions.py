"""Sessions: which journal a request continues, and when a journal is replaced or ended. Runs on the event loop."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from dreamserve.engine.backend import Backend
from dreamserve.errors import Dropped, Refusal
from dreamserve.policy import Request
from dreamserve.sessions.journal_file import Damaged, NewerFormat
from dreamserve.sessions.store import SessionStore
from dreamserve.sessions.table import UNNAMED_ID, Preview, Session, SessionOwner, SessionTable, key_of
from dreamserve.step import Answer, Journal, Reply, SavedSession
from dreamserve.video import encode_mp4

log = logging.getLogger(__name__)

_EVICTED = "it was evicted or ended; if it was still in use, raise --max-sessions, or set --state-dir and its budget"


@dataclass(frozen=True)
class Call:
    """A request that has passed every check that needs no session."""

    session_id: str | None
    request: Request
    digest: str  # of its bytes, to recognise a retry
    cameras: tuple[str, ...]
    conversions: Mapping[str, str]  # by kind: what to log, once per session
    preview: Preview
    chunk_seconds: float


@dataclass(frozen=True)
class Served:
    record: SavedSession
    reply: Reply | None  # None for a retry, for which nothing ran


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


class Sessions:
    def __init__(self, backend: Backend, max_sessions: int, store: SessionStore | None = None) -> None:
        self.table = SessionTable(max_sessions)
        self.counts: Counter[str] = Counter()  # steps by their history, "retried", and "evicted"
        self._backend, self._store = backend, store
        self._turns: dict[str, _Turns] = {}
        # Digests of requests refused to displaced robots. Clients reconnect and send them again by themselves.
        self._turned_away: deque[str] = deque(maxlen=1024)

    async def step(self, client: SessionOwner, call: Call) -> Served:
        """Only once the backend is ready. Never cancel it: `disconnect` drops the step if it has not started."""
        if call.session_id and UNNAMED_ID.fullmatch(call.session_id):
            raise Refusal(f"'session_id' is {call.session_id!r}, which the server made up; expected your own", "value")
        key = key_of(call.session_id or client.own_id)
        async with self._turn(key) as turns:
            while True:
                endings = turns.endings
                start = await self._find_start(client, key, call)
                if turns.endings == endings:
                    break
            if not client.open:
                raise Dropped
            # The request is accepted. Nothing before this line has changed anything.
            self.table.claim(key, client)
            if start.takeover:  # now, so that the other robot's history is gone even if this step fails
                self._end(key, lost=True)
                self.table.claim(key, client)
                with suppress(ValueError):
                    self._turned_away.remove(call.digest)
            try:
                if start.session and start.retry:
                    self.table.put(key, start.session)
                    self.counts["retried"] += 1
                    return Served(start.session.record, None)
                return await self._advance(client, key, call, start, turns)
            finally:
                self._evict_excess()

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
        return [session.record.session_id for session in idle.values()]

    def disconnect(self, client: SessionOwner) -> None:
        if not client.open:
            return
        client.open = False
        if client.step:
            client.step.cancel()
        for key in list(client.owned):
            self.table.disown(key)
            if session := self.table.sessions.get(key):
                self._backend.release(session.record.journal.episode)
        self._end(key_of(client.own_id), lost=False, stored=False)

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

    async def _find_start(self, client: SessionOwner, key: str, call: Call) -> _Start:
        if key in client.displaced:
            self._turned_away.append(call.digest)
            raise Refusal(
                f"session_id {call.session_id!r} has been taken over by another connection; give each robot its own id",
                "ownership",
            )
        session, loss = await self._recall(key, call)
        identity = self._backend.ready.result()[call.request.adapter]
        same_model = session is not None and session.record.journal.identity == identity

        owner = self.table.owners.get(key)
        if owner is not client:
            if session and same_model and session.record.request_digest == call.digest:
                return _Start(session, retry=True)
            if call.digest in self._turned_away or (owner and await self._is_alive(owner)):
                return _Start(loss="another live connection was using its id; give each robot its own", takeover=True)
        if session is None:
            return _Start(loss=loss)
        if not same_model:
            return _Start(loss="its history is from other weights, another adapter or another precision")
        if session.record.cameras != call.cameras:
            raise Refusal(
                f"the cameras sent are {list(call.cameras)}, but this session began with "
                f"{list(session.record.cameras)}; send the same cameras throughout, or reset",
                "cameras",
            )
        return _Start(session)

    async def _recall(self, key: str, call: Call) -> tuple[Session | None, str | None]:
        """The session from memory or disk, or else why it is lost, if it is."""
        if session := self.table.sessions.get(key):
            return session, None
        try:
            record = await self._store.load(key) if self._store and call.session_id else None
        except Damaged as error:
            return None, f"its file is damaged: {error}"
        except NewerFormat as error:
            message = f"the stored session {call.session_id!r} is from a newer release: {error}; use another id"
            raise Refusal(message, "stored_format") from None
        if record:
            return Session(record, call.preview, named=True, restored=True), None
        return None, _EVICTED if self.table.was_evicted(key) else None

    async def _is_alive(self, owner: SessionOwner) -> bool:
        if not await owner.is_alive():
            self.disconnect(owner)
        return owner.open

    async def _advance(self, client: SessionOwner, key: str, call: Call, start: _Start, turns: _Turns) -> Served:
        session, endings = start.session, turns.endings
        if session is None and (replaced := self.table.sessions.get(key)):
            self._backend.release(replaced.record.journal.episode)
        journal = session.record.journal if session else Journal(self._backend.ready.result()[call.request.adapter])
        request = call.request
        if session and session.video_wanted:  # for one try only, so that a decoder that fails cannot block the robot
            request, session.video_wanted = replace(request, return_video=True), False
        journal, reply = await self._run(client, journal, request)
        try:
            video = (
                None if reply.video is None else await asyncio.to_thread(encode_mp4, reply.video, call.chunk_seconds)
            )
        except Exception:
            self._backend.release(journal.episode)
            raise

        if session is None:
            history = "lost" if start.loss else "new"
        else:
            history = "rebuilt" if reply.rebuilt or session.restored else "kept"
        asked_video = video if call.request.return_video else None
        answer = Answer(reply.actions, 1000 * reply.seconds, reply.context_frames, history, asked_video)
        record = SavedSession(call.session_id or client.own_id, journal, call.cameras, call.digest, answer)
        self.counts[history] += 1
        if start.loss:
            log.warning("session %r starts over without its history: %s", record.session_id, start.loss)

        ended = turns.endings != endings  # a reset wins over a step in flight
        if ended or not client.open:
            self._backend.release(journal.episode)
        if not ended:
            session = session or Session(record, call.preview, named=call.session_id is not None)
            session.record, session.preview, session.restored = record, call.preview, False
            if video:
                session.video = (journal.step, video)
            for kind in call.conversions.keys() - session.noted:
                log.info("session %r: %s", record.session_id, call.conversions[kind])
                session.noted.add(kind)
            await self._keep(key, session)
        return Served(record, reply)

    async def _run(self, client: SessionOwner, journal: Journal, request: Request) -> tuple[Journal, Reply]:
        step = client.step = self._backend.run(journal, request)
        try:
            return await asyncio.wrap_future(step)
        except asyncio.CancelledError:
            raise Dropped from None
        finally:
            client.step = None

    async def _keep(self, key: str, session: Session) -> None:
        self.table.put(key, session)
        self._evict_excess()  # before the wait for the disk, so that the count is not seen over its bound
        if self._store and session.named:
            for dropped in await self._store.save(key, session.record, {*self.table.sessions, *self._turns}):
                self.table.mark_evicted(dropped)

    def _evict_excess(self) -> None:
        for session in self.table.evict_excess(busy=self._turns):
            self._backend.release(session.record.journal.episode)
            self.counts["evicted"] += 1

    def _end(self, key: str, lost: bool, stored: bool = True) -> asyncio.Future[bool] | None:
        """Takes effect at once. The result, if any, is the deletion of the session's file."""
        if session := self.table.remove(key):
            self._backend.release(session.record.journal.episode)
        if turns := self._turns.get(key):
            turns.endings += 1
        if lost:
            self.table.mark_evicted(key)
        return self._store.delete(key) if self._store and stored else None
