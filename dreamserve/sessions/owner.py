"""Whoever sends requests: a connection, or a caller in this process."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dreamserve.errors import Dropped

T = TypeVar("T")


async def _always() -> bool:
    return True


@dataclass(eq=False)
class SessionOwner:
    is_alive: Callable[[], Awaitable[bool]] = _always  # asks it, and closes it if it is dead
    own_id: str = field(default_factory=lambda: f"unnamed-{uuid.uuid4().hex}")  # for requests without an id
    open: bool = True
    owned: set[str] = field(default_factory=set)  # keys
    displaced: set[str] = field(default_factory=set)  # keys that another connection has taken from it
    _awaited: Future[Any] | None = None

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
