"""Named sessions on disk. One thread does all the reading and writing, in the order asked."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from dreamserve.errors import one_line
from dreamserve.folder import Folder
from dreamserve.sessions import journal_file
from dreamserve.sessions.journal_file import Damaged, SavedSession

log = logging.getLogger(__name__)

T = TypeVar("T")
HUNG_SECONDS = 60
_SUFFIX = ".journal"
_UNFINISHED = "journal.unfinished"


class SessionStore:
    """Sessions are known here by their key, a digest of the id. A failing disk raises nothing on save or delete."""

    def __init__(self, path: Path, budget: int) -> None:
        self._folder = Folder(path, "[0-9a-f]" * 64 + _SUFFIX, budget)
        self._thread = ThreadPoolExecutor(1, "store")
        self._stale: set[str] = set()  # files that are out of date and could not be deleted
        self._failures = self._dropped = 0
        self._error: str | None = None
        self._busy_since: float | None = None

    async def load(self, key: str) -> SavedSession | None:
        """Raises Damaged or NewerFormat."""
        return await self._call(self._load, key + _SUFFIX)

    async def save(self, key: str, saved: SavedSession, live: Container[str]) -> list[str]:
        """Returns the keys whose files were dropped to stay within the budget."""
        return await self._call(self._save, key + _SUFFIX, saved, live)

    def delete(self, key: str) -> asyncio.Future[bool]:
        """Takes its place in the order at once, awaited or not. The result is whether there was a file."""
        return self._call(self._delete, key + _SUFFIX)

    def status(self) -> dict[str, Any]:
        return {
            "files": len(self._folder.sizes),
            "bytes": self._folder.used,
            "budget_bytes": self._folder.budget,
            "dropped": self._dropped,
            "failures": self._failures,
            "error": self._error,
        }

    def is_hung(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > HUNG_SECONDS

    def close(self) -> None:
        if self.is_hung():
            return
        self._thread.shutdown()
        self._discard_stale()
        if self._stale:
            log.error(
                "%d files in %s are behind their robots: empty it before the next start",
                len(self._stale),
                self._folder.path,
            )
        self._folder.close()

    def _call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        def timed() -> T:
            self._busy_since = time.monotonic()
            try:
                return function(*arguments)
            finally:
                self._busy_since = None

        return asyncio.get_running_loop().run_in_executor(self._thread, timed)

    def _load(self, name: str) -> SavedSession | None:
        if name in self._stale:
            return None
        try:
            return journal_file.decode((self._folder.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Damaged(one_line(error)) from error

    def _save(self, name: str, saved: SavedSession, live: Container[str]) -> list[str]:
        folder, content = self._folder, journal_file.encode(saved)
        growth = len(content) - folder.sizes.get(name, 0)
        dropped = folder.make_room(growth, lambda old: old.removesuffix(_SUFFIX) in live or self._is_newer(old))
        self._dropped += len(dropped)
        try:
            with folder.open(_UNFINISHED, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(folder.path / _UNFINISHED, folder.path / name)
            folder.wrote(name, len(content))
            folder.sync()
        except OSError as error:
            self._note_failure(error)
            with suppress(OSError):
                folder.delete(_UNFINISHED)
            self._discard(name)  # after a restart, the step before must not pass for the session's last
        else:
            self._stale.discard(name)
            self._discard_stale()
            if self._error:
                log.info("sessions are being saved again")
            self._error = None
        return [old.removesuffix(_SUFFIX) for old in dropped]

    def _delete(self, name: str) -> bool:
        if not os.path.exists(self._folder.path / name) or self._is_newer(name):
            return False
        if error := self._discard(name):
            self._note_failure(error)
        return True

    def _discard(self, name: str) -> OSError | None:
        try:
            self._folder.delete(name)
            self._folder.sync()
        except OSError as error:
            if os.path.exists(self._folder.path / name):
                self._stale.add(name)
            return error
        self._stale.discard(name)
        return None

    def _discard_stale(self) -> None:
        for name in list(self._stale):
            self._discard(name)

    def _is_newer(self, name: str) -> bool:
        with suppress(OSError), open(self._folder.path / name, "rb") as file:
            return (journal_file.format_of(file.read(journal_file.HEADER_BYTES)) or 0) > journal_file.FORMAT
        return False

    def _note_failure(self, error: OSError) -> None:
        if self._error is None:
            log.error(
                "cannot write to %s (%s): serving goes on, but a restart would lose history", self._folder.path, error
            )
        self._failures += 1
        self._error = error.strerror or one_line(error)
