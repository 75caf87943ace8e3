"""What the sessions run their steps on: one worker, or a fleet."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dreamserve.errors import Dropped, StepError
from dreamserve.policy import Adapter, Request
from dreamserve.runner.blocks import PoolState
from dreamserve.step import Journal, Reply


@dataclass(eq=False)
class Job:
    """Its future can be cancelled until the step starts, and not after."""

    journal: Journal
    request: Request
    future: Future[tuple[Journal, Reply]] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float = 0.0
    deaths: int = 0  # of replicas, while they ran it

    def start(self) -> bool:
        self.started_at = time.monotonic()
        return self.future.running() or self.future.set_running_or_notify_cancel()

    def succeed(self, journal: Journal, reply: Reply) -> None:
        with suppress(InvalidStateError):  # given up on already
            self.future.set_result((journal, replace(reply, queue_seconds=self.started_at - self.queued_at)))

    def fail(self, error: StepError | Dropped) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(frozen=True)
class BackendStats:
    """A snapshot, for status and metrics."""

    queued: int
    running: int
    block_bytes: int
    pools: list[PoolState]  # one per runner that has loaded
    evictions: int
    runtime: Mapping[str, Any] | None = None  # see Runner.runtime
    replicas: list[dict[str, Any]] | None = None


class Backend(ABC):
    """The queue, and the two ways in which a backend ends its loading. All methods are safe from any thread."""

    def __init__(self) -> None:
        self.ready: Future[Mapping[Adapter, str]] = Future()  # the identities, once a step would be served
        self.failed: Future[str] = Future()  # the reason, once none ever will be
        self.draining = False
        self._changed = threading.Condition()
        self._queue: list[Job] = []
        self._running: list[Job] = []
        self._stopped = False

    def run(self, journal: Journal, request: Request) -> Future[tuple[Journal, Reply]]:
        job = Job(journal, request)
        with self._changed:
            if self.failed.done():
                job.fail(StepError(self.failed.result()))
            elif self.draining:
                job.fail(Dropped())
            else:
                self._queue.append(job)
                job.future.add_done_callback(lambda _: self._forget(job))
                self._changed.notify_all()
        return job.future

    def problem(self) -> str | None:
        """Why a step would not be served now."""
        if self.failed.done():
            return self.failed.result()
        if self.draining:
            return "the server is stopping"
        return None if self.ready.done() else "the model is loading"

    def drain(self) -> None:
        """Drop the steps that are queued, and accept no more. Those that are running go on."""
        with self._changed:
            self.draining = True
            for job in list(self._queue):
                job.fail(Dropped())

    def fail(self, reason: str) -> None:
        """Give up for good, and tell all who wait."""
        with self._changed:
            if self._stopped:
                return
            self._stopped = True
            self.failed.set_result(reason)
            for job in (*self._running, *self._queue):
                job.fail(StepError(reason))
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def release(self, episode: str) -> None:
        """The episode's blocks are no longer wanted."""

    @abstractmethod
    def stats(self) -> BackendStats: ...

    def _take(self, job: Job) -> bool:
        """Move a job from the queue to the running, unless it was cancelled. Call with the lock held."""
        self._queue.remove(job)
        if started := job.start():
            self._running.append(job)
        return started

    def _forget(self, job: Job) -> None:
        with self._changed:
            for jobs in (self._queue, self._running):
                if job in jobs:
                    jobs.remove(job)
