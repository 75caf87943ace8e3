"""Writes steps to disk from a thread of its own. When it cannot keep up, or cannot write, it drops them and counts."""

import logging
import queue
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dreamserve.errors import one_line
from dreamserve.folder import Folder
from dreamserve.protocol.codec import pack
from dreamserve.recording.format import FORMAT, KIND, PATTERN
from dreamserve.robot import Robot
from dreamserve.step import StepRequest, StepResult

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 << 20
_OPEN_EPISODES = 4096  # an episode that has dropped out of these goes on in a new file


class Recorder:
    def __init__(self, path: Path, budget: int, model_name: str) -> None:
        self._folder = Folder(path, PATTERN, budget)
        self._model_name = model_name
        self._queue: queue.SimpleQueue[tuple[dict[str, Any], dict[str, Any]] | None] = queue.SimpleQueue()
        self._files: OrderedDict[str, str] = OrderedDict()  # by episode
        self._lock = threading.Lock()
        self._queued_bytes = self._written = self._dropped = self._deleted = 0
        self._error: str | None = None
        self._thread = threading.Thread(target=self._write_all, name="recorder", daemon=True)
        self._thread.start()

    def add(self, request: StepRequest, result: StepResult, robot: Robot) -> None:
        """Never waits."""
        with self._lock:
            if self._queued_bytes + len(request.message) > QUEUE_BYTES:
                self._dropped += 1
                return
            self._queued_bytes += len(request.message)
        header = {
            "kind": KIND,
            "format": FORMAT,
            "episode": result.journal.episode,
            "session_id": result.session_id,
            "model": self._model_name,
            "adapter": request.model_request.adapter,
            "identity": result.journal.identity,
            "robot": robot.describe(),
        }
        step = {
            "step": result.journal.step,
            "time": time.time(),
            "request": request.message,
            "cameras": request.cameras,
            "actions": result.actions,
            "infer_ms": result.infer_ms,
            "context_frames": result.context_frames,
            "history": result.history,
            "video": result.video,
        }
        self._queue.put((header, step))

    def status(self) -> dict[str, Any]:
        return {
            "written": self._written,
            "dropped": self._dropped,
            "files_deleted": self._deleted,
            "bytes": self._folder.used,
            "budget_bytes": self._folder.budget,
            "error": self._error,
        }

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(10)
        self._folder.close()

    def _write_all(self) -> None:
        while item := self._queue.get():
            header, step = item
            try:
                error = self._write(header, step)
            except Exception as failure:
                error = one_line(failure)
            if error and not self._error:
                log.error("steps are not being recorded: %s", error)
            with self._lock:
                self._error = error
                self._queued_bytes -= len(step["request"])
                self._dropped += error is not None
                self._written += error is None

    def _write(self, header: dict[str, Any], step: dict[str, Any]) -> str | None:
        folder, episode = self._folder, header["episode"]
        name = self._files.get(episode, "")
        content = pack(step)
        folder.renew()
        if name not in folder.sizes or folder.size_on_disk(name) is None:
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{episode[:8]}.msgpack"
            content = pack(header) + content
        size = folder.sizes.get(name, 0)
        if size + len(content) <= folder.budget:
            self._deleted += len(folder.make_room(len(content), spared=name.__eq__))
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
        self._files[episode] = name
        if len(self._files) > _OPEN_EPISODES:
            self._files.popitem(last=False)
        return None
