"""Writes steps to disk from a thread of its own. When it cannot keep up, or cannot write, it drops them and counts."""

import logging
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dreamserve.errors import one_line
from dreamserve.protocol.step import Chunk
from dreamserve.recording.entries import KIND, Entry, sealed
from dreamserve.recording.format import PATTERN
from dreamserve.sessions.folder import Folder
from dreamserve.sessions.ids import key_of

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 << 20
_COUNTS = ("written", "dropped", "files_deleted", "episodes_deleted", "running_episodes_deleted")
_OPEN_EPISODES = 4096  # an episode that has dropped out of these goes on in a new file


@dataclass
class _OpenFile:
    name: str
    key: str  # its session's
    step: int  # its last
    takes_error: bool  # only one after each step, or a robot that is refused in a loop would fill the budget


class Recorder:
    def __init__(self, path: Path, budget: int, model_name: str, may_go_on: Callable[[str], bool]) -> None:
        """`may_go_on` is asked about a session's key, from the recorder's thread."""
        self._folder, self._may_go_on = Folder(path, PATTERN, budget), may_go_on
        self._model_name, self._release = model_name, version("dreamserve")
        # The episode, the header for a new file if the entry may begin one, and the entry.
        self._queue: queue.SimpleQueue[tuple[str, dict[str, Any] | None, dict[str, Any]] | None] = queue.SimpleQueue()
        self._files: OrderedDict[str, _OpenFile] = OrderedDict()  # by episode
        self._lock = threading.Lock()
        self._queued_bytes, self._counts = 0, dict.fromkeys(_COUNTS, 0)
        self._error: str | None = None
        self._thread = threading.Thread(target=self._write_all, name="recorder", daemon=True)
        self._thread.start()

    def add(self, chunk: Chunk, address: str | None) -> None:
        """A step, or what opened an episode before its first. Never waits."""
        entry = Entry.of(chunk, address)
        header = {"kind": KIND} | vars(entry.header) | {"model": self._model_name, "release": self._release}
        header |= {"identity": chunk.journal.identity, "robot": chunk.step.robot.describe()}
        self._enqueue(chunk.journal.episode, header, entry.as_map())

    def add_error(self, episode: str, kind: str, message: bytes, error: str, address: str | None) -> None:
        """A request that was "refused" or "failed", if it follows a step of this episode that is on the disk."""
        entry = {"kind": kind, "time": time.time(), "address": address, "request": message, "error": error}
        self._enqueue(episode, None, entry)

    def status(self) -> dict[str, Any]:
        return self._counts | {"bytes": self._folder.used, "budget_bytes": self._folder.budget, "error": self._error}

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(10)
        self._folder.close()

    def _enqueue(self, episode: str, header: dict[str, Any] | None, entry: dict[str, Any]) -> None:
        with self._lock:
            if self._queued_bytes + _weight(entry) > QUEUE_BYTES:
                self._counts["dropped"] += entry["kind"] == "step"
            else:
                self._queued_bytes += _weight(entry)
                self._queue.put((episode, header, entry))

    def _write_all(self) -> None:
        while item := self._queue.get():
            _, header, entry = item
            try:
                error = self._write(*item)
            except Exception as failure:
                error = one_line(failure)
            if header:  # a step, or the reset that its replay needs
                if error and not self._error:
                    log.error("steps are not being recorded: %s", error)
                self._error = error
            with self._lock:
                self._queued_bytes -= _weight(entry)
                self._counts["dropped" if error else "written"] += entry["kind"] == "step"

    def _write(self, episode: str, header: dict[str, Any] | None, entry: dict[str, Any]) -> str | None:
        folder, last = self._folder, self._files.get(episode)
        folder.renew()
        if last and (last.name not in folder.sizes or folder.size_on_disk(last.name) is None):
            last = None
        if last and (header or last.takes_error):
            name, key, entry = last.name, last.key, {"step": last.step + 1} | entry
            content = sealed(entry)
        elif header:
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{episode[:8]}.msgpack"
            key, content = key_of(header["session_id"]), sealed(header) + sealed(entry)
        else:
            return None
        if folder.used + len(content) > folder.budget:
            self._make_room(len(content), episode, key)
        if folder.used + len(content) > folder.budget:
            return "the episode does not fit in --record-budget"

        self._files.pop(episode, None)  # if the write fails, its file may end in half a step: nothing can follow that
        try:
            with folder.open(name, "ab") as file:
                file.write(content)
        finally:
            with suppress(OSError):
                folder.wrote(name, folder.size_on_disk(name) or 0)
                if folder.sizes[name] == 0:
                    folder.delete(name)
        self._files[episode] = _OpenFile(name, key, entry["step"], takes_error=header is not None)
        if len(self._files) > _OPEN_EPISODES:
            self._files.popitem(last=False)
        return None

    def _make_room(self, extra: int, episode: str, key: str) -> None:
        """Deletes other episodes, each whole: the finished ones first, and of those the oldest."""
        folder = self._folder
        files: dict[str, list[str]] = {}  # by the start of an episode's name, in the order of their last writes
        for name in folder.sizes:
            short = name.removesuffix(".msgpack")[-8:]
            files[short] = [*files.pop(short, ()), name]
        if sum(folder.sizes[name] for name in files.pop(episode[:8], ())) + extra > folder.budget:
            return
        newest = {file.key: other[:8] for other, file in self._files.items()} | {key: episode[:8]}  # of each session
        running = {short for session, short in newest.items() if short in files and self._may_go_on(session)}
        for short in sorted(files, key=lambda short: short in running):
            if folder.used + extra <= folder.budget:
                return
            with suppress(OSError):
                for name in files[short]:
                    folder.delete(name)
                    self._counts["files_deleted"] += 1
                self._counts["episodes_deleted"] += 1
                self._counts["running_episodes_deleted"] += short in running


def _weight(entry: dict[str, Any]) -> int:
    """In memory. A reset is a few bytes, and comes with a header."""
    return len(entry["request"]) + (16 << 10)
