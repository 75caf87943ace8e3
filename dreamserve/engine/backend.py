"""What the engine runs its steps on: one worker, or a fleet."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from dreamserve.engine.scheduler import ScheduledStep, Scheduler
from dreamserve.errors import Dropped, StartupError, StepError
from dreamserve.policy import Adapter, Policy, Request
from dreamserve.protocol.step import Chunk, Journal
from dreamserve.runner.blocks import PoolState, block_need

T = TypeVar("T")


@dataclass(frozen=True)
class BackendStats:
    queued: int
    running: int
    block_bytes: int
    pools: list[PoolState]  # one per runner that has loaded
    evictions: int
    runtime: Mapping[str, Any] | None = None  # see Runner.runtime
    replicas: list[dict[str, Any]] | None = None


class Backend(ABC):
    """The queue, and the two ways in which a backend ends its loading. All methods are safe from any thread."""

    def __init__(self, policy: Policy, ranks: int) -> None:
        self.ready: Future[Mapping[Adapter, str]] = Future()  # the identities, once a step would be served
        self.failed: Future[str] = Future()  # the reason, once none ever will be
        self.draining = False
        self.interruptions = 0
        self._policy, self._ranks = policy, ranks
        self._changed = threading.Condition()
        self._scheduler = Scheduler()
        self._stopped = False

    def run(self, journal: Journal, request: Request, priority: str) -> Future[Chunk]:
        step = ScheduledStep(journal, request, block_need(self._policy, journal.arrays, request, self._ranks), priority)
        with self._changed:
            if self.failed.done():
                step.fail(StepError(self.failed.result()))
            elif self.draining:
                step.fail(Dropped())
            else:
                self._scheduler.enqueue(step)
                step.future.add_done_callback(lambda _: self._forget(step))
                self._changed.notify_all()
        return step.future

    def wait_for(self, outcome: Future[T]) -> T:
        """From a thread other than the event loop's. Raises StartupError if the backend fails first."""
        either: list[Future[Any]] = [outcome, self.failed]
        if self.failed in wait(either, return_when=FIRST_COMPLETED).done:
            raise StartupError(self.failed.result())
        return outcome.result()

    def waiting(self) -> Counter[str]:
        """The steps in the queue, by priority."""
        with self._changed:
            return Counter(step.priority for step in self._scheduler.waiting)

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
            for step in list(self._scheduler.waiting):
                step.fail(Dropped())

    def fail(self, reason: str) -> None:
        """Give up for good, and tell all who wait."""
        with self._changed:
            if self._stopped:
                return
            self._stopped = True
            self.failed.set_result(reason)
            for step in (*self._scheduler.running, *self._scheduler.waiting):
                step.fail(StepError(reason))
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def join(self) -> None:
        """After `stop`, wait until the device is free and the threads have ended."""

    @abstractmethod
    def release(self, episode: str) -> None:
        """The episode's blocks are no longer wanted."""

    @abstractmethod
    def stats(self) -> BackendStats: ...

    def _run_again(self, step: ScheduledStep) -> None:
        with self._changed:
            if self.draining:
                step.fail(Dropped())
            elif step in self._scheduler.running:
                self._scheduler.enqueue(step)
                self._changed.notify_all()

    def _forget(self, step: ScheduledStep) -> None:
        with self._changed:
            self._scheduler.remove(step)
