"""A recording's files, and the episodes in them. Damage costs only what it has touched."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgpack

from dreamserve.errors import StartupError
from dreamserve.recording.entries import Entry, Header, Place, Unreadable, read_entry, read_header

PATTERN = "########T######.######Z-".replace("#", "[0-9]") + "[0-9a-f]" * 8 + ".msgpack"  # not a renamed one
_LARGEST_ENTRY = 256 << 20


@dataclass(eq=False)
class RecordingFile:
    """What has been read of a file, without its requests."""

    path: Path
    header: Header | None = None
    entries: list[Entry] = field(default_factory=list)
    damage: str | None = None  # the first
    cut_short: bool = False  # it ends within an entry, as after a crash or during a write
    _offset: int = 0
    _last_step: int = -1
    _last_was_damaged: bool = False

    @property
    def trouble(self) -> str | None:
        return self.damage or (
            f"{self.path} is cut short within an entry, by a crash or by damage" if self.cut_short else None
        )

    def read_on(self) -> None:
        """From where the last reading ended."""
        try:
            with self.path.open("rb") as stream:
                self._read(stream)
        except OSError as error:
            self.damage = self.damage or f"cannot read {self.path}: {error.strerror}"
        except Unreadable as error:
            self.damage = self.damage or str(error)

    def _read(self, stream: BinaryIO) -> None:
        start = stream.seek(self._offset)
        items = msgpack.Unpacker(stream, max_buffer_size=_LARGEST_ENTRY, read_size=1 << 20)
        while True:
            try:
                items.skip()
            except msgpack.OutOfData:
                self.cut_short = stream.tell() > self._offset
                return
            except (ValueError, msgpack.UnpackException):
                other = "" if self.header else ", or is not a dreamserve recording"
                raise Unreadable(f"{Place(self.path, self._offset, 0)} is damaged{other}") from None
            place = Place(self.path, self._offset, start + items.tell() - self._offset)
            self._take(os.pread(stream.fileno(), place.size, place.offset), place)
            self._offset += place.size

    def _take(self, data: bytes, place: Place) -> None:
        if self.header is None:
            self.header = read_header(data, place)
            return
        try:
            entry, content = read_entry(data, self.header, place)
            if content and entry.step <= self._last_step:
                raise Unreadable(f"{place} is damaged: step {entry.step} follows step {self._last_step}")
        except Unreadable as error:
            if self._last_was_damaged:  # so the first was in a length, and where the next entry starts is not known
                raise
            self.damage, self._last_was_damaged = self.damage or str(error), True
            return
        self._last_was_damaged = False
        self.entries.append(entry)
        self._last_step = entry.step if content else self._last_step


@dataclass(frozen=True)
class Episode:
    """One session's history. It spans several files if the server restarted, or the disk failed, along the way."""

    header: Header
    files: list[Path]
    entries: list[Entry]

    def of_kind(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind in kinds]


def find_files(path: Path) -> list[Path]:
    """A file itself, or those in a folder, by name."""
    try:
        path.stat()
        return sorted(file for file in path.iterdir() if _is_candidate(file)) if path.is_dir() else [path]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def _is_candidate(file: Path) -> bool:
    return file.suffix == ".msgpack" and file.is_file()


def episodes_in(files: Iterable[RecordingFile]) -> list[Episode]:
    """Oldest first. An episode's files go by their steps, since the clock may have been set back between them."""
    parts: dict[str, list[list[Entry]]] = {}
    for file in files:
        if entries := list(file.entries):
            parts.setdefault(entries[0].header.episode, []).append(entries)
    return sorted(map(_joined, parts.values()), key=lambda episode: episode.entries[0].time)


def _joined(parts: list[list[Entry]]) -> Episode:
    parts.sort(key=lambda part: part[0].step)
    entries: list[Entry] = []
    for part in parts:  # a server that restarted from an older journal has taken some steps again
        entries = [entry for entry in entries if entry.step < part[0].step + bool(entry.error)] + part
    return Episode(entries[0].header, [part[0].place.file for part in parts], entries)


def open_recording(path: Path, on_trouble: Callable[[RecordingFile], None] = lambda file: None) -> list[Episode]:
    """The episodes in a file, or in a folder of them. `on_trouble` gets each file that is damaged or cut short."""
    files = [RecordingFile(file) for file in find_files(path)]
    for file in files:
        file.read_on()
    episodes = episodes_in(files)
    if not episodes and len(files) == 1:
        raise StartupError(files[0].damage or f"{files[0].path} holds no whole step")
    for file in files:
        if file.trouble:
            on_trouble(file)
    if not episodes:
        raise StartupError(f"{path} holds no recordings" + (" that can be read" if files else ""))
    return episodes
