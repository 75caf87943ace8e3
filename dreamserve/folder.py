"""A private folder that one server fills with files, within a byte budget."""

import fcntl
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dreamserve.errors import StartupError


class Folder:
    """Counts and deletes only the files that match its pattern. One thread at a time may use it."""

    def __init__(self, path: Path, pattern: str, budget: int) -> None:
        self.path, self.budget = path, budget
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise StartupError(f"cannot use the folder {path}: {error.strerror}") from error
        try:
            # On the folder itself, so that it works on a read-only disk, and ends with the process however that ends.
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._handle)
            problem = "is in use by another server" if isinstance(error, BlockingIOError) else "cannot be locked"
            raise StartupError(f"the folder {path} {problem}; give each server, and each use, its own") from error
        found = sorted(((file.stat(), file.name) for file in path.glob(pattern) if file.is_file()), key=_age)
        self.sizes = OrderedDict((name, status.st_size) for status, name in found)  # oldest first
        self.used = sum(self.sizes.values())

    def open(self, name: str, mode: str) -> BinaryIO:
        """For writing, readable by the owner alone."""
        return open(self.path / name, mode, opener=lambda path, flags: os.open(path, flags, 0o600))  # type: ignore[return-value]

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
        os.close(self._handle)


def _age(file: tuple[os.stat_result, str]) -> tuple[int, str]:
    return file[0].st_mtime_ns, file[1]
