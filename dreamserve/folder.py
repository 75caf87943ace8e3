"""A private folder that one server fills with files, within a byte budget."""

import fcntl
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from dreamserve.errors import StartupError


class Folder:
    """Counts and deletes only the files that match its pattern. One thread at a time may use it."""

    def __init__(self, path: Path, pattern: str, budget: int) -> None:
        self.path, self.budget, self._pattern = path, budget, pattern
        try:
            self._take()
        except BlockingIOError:
            raise StartupError(
                f"the folder {path} is in use by another server; give each server, and each use, its own"
            ) from None
        except OSError as error:
            raise StartupError(f"cannot use the folder {path}: {error.strerror}") from error

    def _take(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # On the folder itself, so that it works on a read-only disk, and ends with the process however that ends.
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found = sorted(
                ((file.stat(), file.name) for file in self.path.glob(self._pattern) if file.is_file()), key=_age
            )
        except OSError:
            os.close(handle)
            raise
        self._handle = handle
        self.sizes = OrderedDict((name, status.st_size) for status, name in found)  # oldest first
        self.used = sum(self.sizes.values())

    def open(self, name: str, mode: str) -> IO[bytes]:
        """For writing, readable by the owner alone."""
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._handle))):
            removed = self._handle
            self._take()
            os.close(removed)
        return open(self.path / name, mode, opener=lambda path, flags: os.open(path, flags, 0o600))

    def wrote(self, name: str, size: int) -> None:
        self.used += size - self.sizes.pop(name, 0)
        self.sizes[name] = size

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        self.used -= self.sizes.pop(name, 0)

    def make_room(self, extra: int, spared: Callable[[str], bool]) -> list[str]:
        """Delete the oldest files until `extra` more bytes fit, or only spared ones are left. Returns their names."""
        deleted = []
        for name in list(self.sizes) if self.used + extra > self.budget else ():
            if self.used + extra > self.budget and not spared(name):
                with suppress(OSError):
                    self.delete(name)
                    deleted.append(name)
        return deleted

    def sync(self) -> None:
        """Make renames and deletions durable."""
        os.fsync(self._handle)

    def close(self) -> None:
        if self._handle >= 0:
            os.close(self._handle)
            self._handle = -1


def _age(file: tuple[os.stat_result, str]) -> tuple[int, str]:
    return file[0].st_mtime_ns, file[1]
