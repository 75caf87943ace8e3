"""Which journal a request continues, and when a journal is replaced or ended. Runs on the event loop.

An id's owner is the connection whose request under it was accepted last. The owner continues the history. A connection
that has been the owner, and is no longer, is refused. A newcomer continues it only if it can be the same robot: it
repeats the last request, or else the owner is gone and no two robots have ever been seen with that id.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from dreamserve.errors import Dropped, Refusal, StepError
from dreamserve.protocol.step import EpisodePart, Journal, ResetRequest, StepRequest, StepResult
from dreamserve.robot import Robot
from dreamserve.sessions import order
from dreamserve.sessions.events import Events
from dreamserve.sessions.ids import group_of, is_made_up, key_of, with_environment
from dreamserve.sessions.journal_file import Damaged, NewerFormat, SavedSession
from dreamserve.sessions.owner import SessionOwner
from dreamserve.sessions.store import SessionStore
from dreamserve.sessions.table import Claim, Session, SessionTable, Standing

_EVICTED = "it was evicted or ended; if it was still in use, raise --max-sessions or --state-budget"
_OVER_BUDGET = "it was evicted to free memory; raise --journal-budget or --state-budget"
_STARTED_OVER, _BY_OPERATOR = "its robot started over", "an operator ended it"
_NO_ROOM = "there is no room for a new episode beside the running ones"
_ROOM_REMEDY = "try again once one has ended, or raise that limit"
_IN_USE = "another live connection was using its id; give each robot its own"
_SHARED = "two robots have used its id, and this connection could be either; give each robot its own"


@dataclass
class _Line:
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
    ends: bool = False  # whatever history the id has must go, even if this step fails
    shared: bool = False


@dataclass(frozen=True)
class Turn:
    """An accepted request's hold on its session."""

    session_id: str
    owner: SessionOwner
    request: StepRequest
    journal: Journal  # to continue from
    retried: StepResult | None  # if the request repeats the last, there is nothing to run
    known: StepResult | None  # a result that needs no step, though the session moves on
    start: _Start
    endings: int


class Sessions:
    def __init__(
        self, max_sessions: int, journal_budget: int, store: SessionStore | None, release: Callable[[str], None]
    ) -> None:
        """`release` is told of each episode whose blocks are no longer wanted."""
        self.table = SessionTable(max_sessions, journal_budget)
        self.counts: Counter[str] = Counter()  # steps by their history, "retried", "evicted" and "over_budget"
        self.events = Events()
        # Told of each session that leaves memory or the disk, and whether it can still go on from the disk.
        self.on_end: Callable[[str, str, bool], None] = lambda key, why, on_disk: None
        self._store, self._release = store, release
        self._lines: dict[str, _Line] = {}

    @asynccontextmanager
    async def turn(self, owner: SessionOwner, request: StepRequest, identity: str, robot: Robot) -> AsyncIterator[Turn]:
        """Entering is the last point of refusal. Within it, `advance` keeps the step."""
        if request.session_id and is_made_up(request.session_id):
            made_up = f"'session_id' is {request.session_id!r}, which the server made up; expected your own"
            raise Refusal(made_up, "value")
        session_id = owner.session_id(request.session_id, request.env_id)
        async with self._in_line(key := key_of(session_id)) as line:
            endings = None
            while endings != line.endings:  # a reset can come while the disk is read or an owner is asked
                endings = line.endings
                start = await self._find_start(owner, key, request, identity)
            if not owner.open:
                raise Dropped
            if request.part and request.part.kind != "reset":
                start = self._in_order(owner, key, request.part, start, robot)
            last = start.session.saved if start.session else None
            request = order.in_episode(request, last)
            journal = last.result.journal if last else Journal(identity)
            retried = replace(last.result, ran=False) if last and start.retry else None
            known = order.without_a_step(request, journal, last, robot)
            if last is None:
                self._check_room(owner, key, named=request.session_id is not None)
            self._accept(owner, key, request, start, journal, continues=journal.step > 0 and not (retried or known))
            try:
                yield Turn(session_id, owner, request, journal, retried, known, start, line.endings)
            finally:
                session = self.table.sessions.get(key)
                if not (owner.open and session and session.journal.episode == journal.episode):
                    self._release(journal.episode)
                self._evict_excess()

    async def advance(self, turn: Turn, result: StepResult, robot: Robot) -> StepResult:
        """Make a step its session's last, on disk first. Returns the result as the robot is told it."""
        request, last, key = turn.request, turn.start.session, key_of(turn.session_id)
        if last is None or not last.journal.step:
            history = "lost" if turn.start.loss and result.ran else "new"
        else:
            history = "rebuilt" if last.restored and result.ran else result.history
        result = replace(result, history=history, session_id=turn.session_id)
        shared = key in self.table.claims and self.table.claims[key].shared
        progress = order.progress_after(request)
        # A commit can still be sent again once its prediction has been answered, by a client that sent the two at once.
        digest = last.saved.request_digest if last and not result.ran else request.digest
        saved = SavedSession(replace(result, frames=None), request.cameras, digest, shared, progress, request.stacked)

        def was_ended() -> bool:  # a reset wins over a step in flight
            return self._lines[key].endings != turn.endings

        if self._store and request.session_id and not was_ended():
            await self._save(self._store, key, saved, last)
        if result.ran:
            self.counts[history] += 1
        if turn.start.loss:
            self.events.add("lost", turn.start.loss, turn.session_id, turn.owner.address, (turn.journal.episode, 1))
        if not was_ended():
            self._log_once(self.table.claim(key), turn)
            self.table.put(key, _session(saved, request))
        return result

    async def reset(self, owner: SessionOwner, request: ResetRequest) -> bool:
        """End the named sessions, or all of this owner's, but none that another live robot has. Were there any?"""
        keys = self._keys_to_reset(owner, request)
        known = any(key in owner.stepped or key in self.table.sessions for key in keys)
        deletions = self._reset_unless_held(owner, keys)
        if others := {other for key in keys if (other := self.table.owner_of(key)) and owner.has_reset(key)}:
            await asyncio.gather(*map(self._is_alive, others))
            deletions += self._reset_unless_held(owner, keys)
        on_disk = any(await asyncio.gather(*deletions))
        self._check_deleted(keys)
        return on_disk or known

    def disconnect(self, owner: SessionOwner, resets: Iterable[ResetRequest] = ()) -> None:
        """`resets` are those that it sent before it closed, and that had not been reached."""
        if not owner.open:
            return
        owner.close()
        for request in resets:
            self._reset_unless_held(owner, self._keys_to_reset(owner, request))
        left = []
        for key in [key for key in owner.stepped if self.table.owner_of(key) is owner]:
            if self.table.claims[key].unnamed:
                self._end(key, "its socket closed, and it had no session_id", lost=False)
            elif session := self.table.sessions.get(key):
                self._release(session.journal.episode)
                left.append(session)
            self.table.disown(key)
        if left:  # in one line, since a client that never resets leaves all its episodes
            last = max(left, key=lambda session: session.used_at).saved.result
            others = f", which leaves {len(left)} sessions in all" if len(left) > 1 else ""
            closed = f"is left at step {last.journal.step}: its socket has closed{others}"
            self.events.add("ended", closed, last.session_id, owner.address)

    async def end(self, session_id: str) -> bool:
        """An operator's ending, with all its environments. Its robot is told `lost`. Was there such a session?"""
        keys = [key_of(session_id)] if is_made_up(session_id) else self._keys_under([session_id])
        return any([await self._end_by_operator(key) for key in keys])

    async def _end_by_operator(self, key: str) -> bool:
        known = key in self.table.sessions or key in self._lines
        lost = known or (key in self.table.claims and self.table.claims[key].lost)
        deletion = self._end(key, _BY_OPERATOR, lost)
        on_disk = deletion is not None and await deletion
        if on_disk and key not in self.table.sessions:
            self.table.claim(key).lost = True
        self._check_deleted([key])
        return known or on_disk

    async def end_idle(self, seconds: float) -> list[str]:
        limit = time.monotonic() - seconds
        idle = {key: s for key, s in self.table.sessions.items() if s.used_at < limit and key not in self._lines}
        await asyncio.gather(*filter(None, [self._end(key, _BY_OPERATOR, lost=True) for key in idle]))
        self._check_deleted(idle)
        return [session.saved.result.session_id for session in idle.values()]

    def unsaved(self) -> dict[str, SavedSession]:
        """The named sessions that may go on, and that a restart would lose."""
        return {
            key: session.saved
            for key, session in self.table.sessions.items()
            if session.named and not self._is_on_disk(key, session) and self._standing(key) > Standing.FINISHED
        }

    def note_error(self, owner: SessionOwner, session_id: str) -> None:
        """A robot that commits has got its last chunk, then, and may have run it. That must not be sent again."""
        if (session := self.table.sessions.get(key := key_of(session_id))) and self.table.owner_of(key) is owner:
            self._note_received(key, session)

    def describe(self, key: str, session: Session) -> dict[str, Any]:
        result = session.saved.result
        return {
            "id": result.session_id,
            "named": session.named,
            "adapter": session.adapter,
            "prompt": session.prompt,
            "step": result.journal.step,
            "history": result.history,
            "context_frames": result.context_frames,
            "infer_ms": result.infer_ms,
            "connected": self.is_connected(key),
            "busy": self.is_busy(key),
            "idle_seconds": time.monotonic() - session.used_at,
        }

    def is_connected(self, key: str) -> bool:
        return self.table.owner_of(key) is not None

    def is_busy(self, key: str) -> bool:
        return key in self._lines

    @asynccontextmanager
    async def _in_line(self, key: str) -> AsyncIterator[_Line]:
        line = self._lines.setdefault(key, _Line())
        line.requests += 1
        try:
            async with line.lock:
                yield line
        finally:
            line.requests -= 1
            if not line.requests:
                del self._lines[key]

    async def _find_start(self, owner: SessionOwner, key: str, request: StepRequest, identity: str) -> _Start:
        if not owner.open:
            raise Dropped
        if self._was_displaced(owner, key):
            self.table.claim(key).shared = True  # so the newcomer was no retry of this robot's
            taken = f"session_id {request.session_id!r} has been taken over by another connection"
            raise Refusal(f"{taken}; give each robot its own id", "ownership")
        session, loss = await self._recall(key, request)
        claim = self.table.claims.get(key, Claim())
        shared = claim.shared or (session is not None and session.saved.shared)
        same_model = session is not None and session.journal.identity == identity

        if claim.owner is not owner:
            repeats = session is not None and request.digest != "" and session.saved.request_digest == request.digest
            if repeats and same_model and not owner.has_reset(key):
                return _Start(session, retry=True, shared=shared)
            if claim.owner and await self._is_alive(claim.owner):
                return _Start(loss=_IN_USE, ends=True, shared=True)
            # A client that stacks frames sends a single one only to begin, so this is its script run again.
            if session and session.saved.stacked and not request.stacked:
                return _Start(ends=True, shared=shared or owner.has_reset(key))
            if owner.has_reset(key):  # a history that is there all the same is another robot's
                return _Start(ends=True, shared=shared or session is not None)
            if session and shared and not request.starts_over:
                return _Start(loss=_SHARED, ends=True, shared=True)
        if request.starts_over:
            return _Start(ends=True, shared=shared)
        if session is None:
            return _Start(loss=loss, shared=shared)
        if not same_model:
            return _Start(loss="its history is from other weights, another adapter or another precision", shared=shared)
        if session.saved.cameras != request.cameras:
            raise Refusal(
                f"the cameras sent are {list(request.cameras)}, but this session began with "
                f"{list(session.saved.cameras)}; send the same cameras throughout, or reset",
                "cameras",
            )
        return _Start(session, shared=shared)

    def _in_order(self, owner: SessionOwner, key: str, part: EpisodePart, start: _Start, robot: Robot) -> _Start:
        """For a prediction or a commit, which must continue its episode or be refused."""
        if start.loss == _IN_USE:
            self.table.claim(key).shared = True
            raise Refusal(f"{_IN_USE}. The episode can now go on only on that connection, or be reset", "ownership")
        if (session := start.session) is None:
            raise order.no_episode(part, start.loss, robot)
        if start.retry:
            session.saved = order.before_its_prediction(session.saved)
            return start
        if part.kind == "commit":
            self._note_received(key, session)
        claim = self.table.claims.get(key, Claim())
        may_repeat = claim.owner is not owner and claim.received != session.journal.name
        return replace(start, retry=order.check_order(part, session.saved, may_repeat, robot))

    def _note_received(self, key: str, session: Session) -> None:
        if session.saved.progress and session.saved.progress.expects == "commit":
            self.table.claim(key).received = session.journal.name

    async def _recall(self, key: str, request: StepRequest) -> tuple[Session | None, str | None]:
        """The session from memory or disk, or else why it is lost, if it is."""
        claim = self.table.claims.get(key)
        if session := self.table.sessions.get(key) or (claim and claim.leaving):
            return session, None
        try:
            stored = self._store and (request.session_id or self._store.holds(key))
            saved = await self._store.load(key) if self._store and stored else None
        except Damaged as error:
            return None, f"its file is damaged: {error}"
        except NewerFormat as error:
            message = f"the stored session {request.session_id!r} is from a newer release: {error}; use another id"
            raise Refusal(message, "stored_format") from None
        if saved:
            return _session(saved, request, restored=True), None
        if (claim := self.table.claims.get(key)) and claim.lost:
            return None, _OVER_BUDGET if claim.over_budget else _EVICTED
        return None, None

    async def _save(self, store: SessionStore, key: str, saved: SavedSession, last: Session | None) -> None:
        try:
            self._note_dropped(await store.save(key, saved, self._standing))
        except asyncio.CancelledError:  # the write goes on, and the file must not be a step ahead of its robot
            if last:
                store.save(key, last.saved, self._standing)
            else:
                store.delete(key)
            raise

    def _note_dropped(self, keys: list[str]) -> None:
        for key in keys:
            if key not in self.table.sessions:
                self.table.claim(key).lost = True
                self.on_end(key, "it made way under --state-budget", False)

    def _standing(self, key: str) -> Standing:
        """The store's thread asks too, so this only reads."""
        return Standing.RUNNING if key in self._lines else self.table.standing(key)

    def _is_on_disk(self, key: str, session: Session) -> bool:
        return self._store is not None and (session.named or session.restored) and self._store.holds(key)

    def _check_deleted(self, keys: Iterable[str]) -> None:
        if self._store and any(map(self._store.is_stale, keys)):
            raise StepError(
                "the session's file cannot be removed, so a restart would bring it back; see the server's log"
            )

    def _check_room(self, owner: SessionOwner, key: str, named: bool) -> None:
        """Refuse a new episode that could be held only at the cost of a running one."""
        table, store = self.table, self._store

        def stays_running(other: str) -> bool:
            claim = table.claims.get(other)
            gives_way = claim is None or other == key or (claim.owner is owner and claim.gap <= 1)
            return not gives_way and table.standing(other) is Standing.RUNNING

        if table.standing(key) is Standing.RUNNING:  # it takes the place of that one
            return
        if store and not store.is_failing:
            if store.has_room(filter(stays_running, table.claims)):
                return
            if named:
                raise Refusal(f"{_NO_ROOM}, whose files fill --state-budget; {_ROOM_REMEDY}", "capacity")
        running = [other for other in {*table.sessions, *self._lines} if stays_running(other)]
        if len(running) >= table.capacity:
            raise Refusal(f"{_NO_ROOM}, which fill --max-sessions; {_ROOM_REMEDY}", "capacity")
        if sum(table.sessions[other].journal.nbytes for other in running if other in table.sessions) >= table.budget:
            raise Refusal(f"{_NO_ROOM}, which fill --journal-budget; {_ROOM_REMEDY}", "capacity")

    def _accept(
        self, owner: SessionOwner, key: str, request: StepRequest, start: _Start, journal: Journal, continues: bool
    ) -> None:
        """Nothing before this has changed a session or its owner."""
        claim = self.table.claim(key)
        if claim.owner and claim.owner is not owner:
            other = claim.owner.address or "another connection"
            how = "repeated its last request" if start.retry else "starts over; give each robot its own id"
            taken = f"a new connection has taken the id from {other}, whose socket is still open, and {how}"
            self.events.add("takeover", taken, request.session_id, owner.address, (journal.episode, journal.step or 1))
        self.table.take_turn(key, owner, continues)
        claim.shared, claim.unnamed, claim.env_id = claim.shared or start.shared, not request.session_id, request.env_id
        if start.ends:
            self._end(key, start.loss or _STARTED_OVER, lost=start.loss is not None)
        elif start.session and start.retry:
            self.table.put(key, start.session)
            self.counts["retried"] += 1
        elif start.session is None and (replaced := self.table.sessions.get(key)):
            self._release(replaced.journal.episode)

    def _log_once(self, claim: Claim, turn: Turn) -> None:
        notes = {topic: ("converted", text) for topic, text in turn.request.conversions.items()}
        notes |= {topic: ("doubtful", text) for topic, text in turn.request.warnings.items()}
        for topic, (kind, text) in notes.items():
            if topic not in claim.noted:
                claim.noted.add(topic)
                self.events.add(kind, text, turn.session_id)

    def _was_displaced(self, owner: SessionOwner, key: str) -> bool:
        return key in owner.stepped and self.table.owner_of(key) is not owner

    async def _is_alive(self, owner: SessionOwner) -> bool:
        if not await owner.is_alive():
            self.disconnect(owner)
        return owner.open

    def _keys_to_reset(self, owner: SessionOwner, request: ResetRequest) -> list[str]:
        if request.session_ids is not None:
            if request.env_ids is None:
                return self._keys_under(request.session_ids, owner.stepped)
            pairs = product(request.session_ids, (None, *request.env_ids))
            return [key_of(with_environment(*pair)) for pair in pairs]
        env_ids = {key: self.table.claims[key].env_id for key in owner.stepped if key in self.table.claims}
        if request.env_ids is None or (request.env_ids and not any(env_ids.values())):  # its steps name none
            return list(owner.stepped)
        named = set(request.env_ids)
        return [key for key, env_id in env_ids.items() if env_id in named]

    def _keys_under(self, session_ids: Iterable[str], claimed: Iterable[str] = ()) -> list[str]:
        """Of these ids, and of every environment that is known under them."""
        keys = {key_of(session_id) for session_id in session_ids}
        groups = {group_of(key_of(session_id)) for session_id in session_ids if not is_made_up(session_id)}
        known = (*self.table.sessions, *self._lines, *claimed, *(self._store.keys() if self._store else ()))
        return [*keys, *{key for key in known if group_of(key) in groups} - keys]

    def _reset_unless_held(self, owner: SessionOwner, keys: Iterable[str]) -> list[asyncio.Future[bool]]:
        deletions = []
        for key in keys:
            if not self._was_displaced(owner, key):
                owner.note_reset(key)
                if self.table.owner_of(key) in (None, owner):
                    deletions.append(self._end(key, "its robot reset it", lost=False))
                    self.table.disown(key)
        return [deletion for deletion in deletions if deletion]

    def _evict_excess(self) -> None:
        for session, over_budget in self.table.evict_excess(self._lines, has_disk=self._store is not None):
            key = key_of(session.saved.result.session_id)
            on_disk = self._is_on_disk(key, session)
            if self._store and not on_disk:
                if on_disk := self._standing(key) > Standing.FINISHED:
                    self._move_to_disk(self._store, key, session)
                else:
                    self._store.delete(key)  # of an earlier step
            why = f"it made way under {'--journal-budget' if over_budget else '--max-sessions'}"
            self._let_go(session, why, on_disk)
            self.counts["over_budget" if over_budget else "evicted"] += 1

    def _move_to_disk(self, store: SessionStore, key: str, session: Session) -> None:
        """It has left the table. If it cannot be saved and is running, it comes back."""
        claim = self.table.claim(key)
        claim.leaving = session

        def settle(saving: asyncio.Future[list[str]]) -> None:
            failed = saving.cancelled() or saving.exception() is not None
            self._note_dropped([] if failed else saving.result())
            if claim.leaving is not session:  # it has been ended, or has gone on
                return
            claim.leaving = None
            if not failed and store.holds(key):
                return
            if self._standing(key) is Standing.RUNNING:
                self.table.put(key, session)
            else:
                store.delete(key)
                self.on_end(key, "it was evicted, and could not be saved", False)

        store.save(key, session.saved, self._standing).add_done_callback(settle)

    def _end(self, key: str, why: str, lost: bool) -> asyncio.Future[bool] | None:
        """Takes effect at once. The result, if any, is the deletion of the session's file."""
        claim, store = self.table.claims.get(key, Claim()), self._store
        may_have_a_file = store and (not claim.unnamed or claim.leaving or store.holds(key))
        claim.leaving = None
        if session := self.table.sessions.pop(key, None):
            self._let_go(session, why)
        elif self._store and self._store.holds(key):
            self.on_end(key, why, False)
        if line := self._lines.get(key):
            line.endings += 1
        if lost or key in self.table.claims:
            claim = self.table.claim(key)
            claim.lost, claim.over_budget = lost, False
        return store.delete(key) if store and may_have_a_file else None

    def _let_go(self, session: Session, why: str, on_disk: bool = False) -> None:
        """It has left the table."""
        session_id, step = session.saved.result.session_id, session.journal.step
        self._release(session.journal.episode)
        self.on_end(key_of(session_id), why, on_disk)
        if why != _STARTED_OVER or step > 1:  # which, with history off, is every request
            self.events.add("ended", f"{'waits on disk' if on_disk else 'has ended'} at step {step}: {why}", session_id)


def _session(saved: SavedSession, request: StepRequest, restored: bool = False) -> Session:
    named, adapter = request.session_id is not None, request.model_request.adapter
    prompt = saved.progress.prompt if saved.progress else request.prompt
    return Session(saved, named, adapter, prompt, restored)
