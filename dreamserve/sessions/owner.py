"""Whoever sends requests: a connection, or a caller in this process."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dreamserve.errors import Dropped, Refusal
from dreamserve.sessions.ids import is_made_up, with_environment

T = TypeVar("T")
_REMEMBERED_RESETS = 4096  # as many as one reset can name


@dataclass(eq=False)
class SessionOwner:
    is_alive: Callable[[], Awaitable[bool]] = lambda: asyncio.sleep(0, True)  # asks it, and closes it if dead
    address: str | None = None  # for people to read
    own_id: str = field(default_factory=lambda: f"unnamed-{uuid.uuid4().hex}")  # for requests without an id
    open: bool = True
    stepped: set[str] = field(default_factory=set)  # the keys that it has claimed, and not reset since
    turns: int = 0  # how many its sessions have taken
    lapped: int = 0  # a session whose last turn was before this has since seen another take two steps
    _resets: dict[str, None] = field(default_factory=dict)  # the keys that it has reset, and not claimed since
    _awaited: Future[Any] | None = None

    def session_id(self, named: str | None, env_id: str | None) -> str:
        if named is not None:
            if is_made_up(named):
                raise Refusal(f"'session_id' is {named!r}, which the server made up; expected your own", "value")
            return with_environment(named, env_id)
        return self.own_id if env_id is None else f"{self.own_id}/{env_id}"

    def note_step(self, key: str) -> None:
        self.stepped.add(key)
        self._resets.pop(key, None)

    def note_reset(self, key: str) -> None:
        self.stepped.discard(key)
        self._resets[key] = None
        if len(self._resets) > _REMEMBERED_RESETS:
            del self._resets[next(iter(self._resets))]

    def has_reset(self, key: str) -> bool:
        return key in self._resets

    async def wait_for(self, work: Future[T]) -> T:
        """Raises Dropped if this owner closes before the work has started."""
        self._awaited = work
        if not self.open:
            work.cancel()
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if self.open:
                raise
            raise Dropped from None
        finally:
            self._awaited = None

    def close(self) -> None:
        self.open = False
        if self._awaited:
            self._awaited.cancel()
