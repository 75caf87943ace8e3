"""The queue of steps. Its order is decided here alone, for one worker and for a fleet."""

import bisect
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dreamserve.errors import Dropped, StepError
from dreamserve.policy import BlockNeed, Request
from dreamserve.protocol.step import Chunk, Journal


@dataclass(eq=False)
class ScheduledStep:
    """Its future can be cancelled until the step starts, and not after."""

    journal: Journal
    request: Request
    need: BlockNeed
    priority: str
    future: Future[Chunk] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float = 0.0
    deaths: int = 0  # of replicas, while they ran it

    @property
    def urgent(self) -> bool:
        return self.priority == "high"

    def succeed(self, result: Chunk) -> None:
        with suppress(InvalidStateError):  # given up on already
            self.future.set_result(replace(result, queue_ms=1000 * (self.started_at - self.queued_at)))

    def fail(self, error: StepError | Dropped) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


def _place_in_queue(step: ScheduledStep) -> tuple[bool, float]:
    """High priority first, and then first come, first served. A step that must start again keeps its place."""
    return not step.urgent, step.queued_at


class Scheduler:
    """Call it with the backend's lock held."""

    def __init__(self) -> None:
        self.waiting: list[ScheduledStep] = []  # the next to run first
        self.running: list[ScheduledStep] = []

    def enqueue(self, step: ScheduledStep) -> None:
        """A new step, or a running one that must start again."""
        self.remove(step)
        bisect.insort(self.waiting, step, key=_place_in_queue)

    def start(self, step: ScheduledStep) -> bool:
        """Move a waiting step to the running. False if it was cancelled."""
        self.waiting.remove(step)
        if not (step.future.running() or step.future.set_running_or_notify_cancel()):
            return False
        step.started_at = time.monotonic()
        self.running.append(step)
        return True

    def remove(self, step: ScheduledStep) -> None:
        for steps in (self.waiting, self.running):
            if step in steps:
                steps.remove(step)

    def urgent_is_waiting(self) -> bool:
        return bool(self.waiting) and self.waiting[0].urgent

    def waiting_episodes(self) -> list[str]:
        """In order, so that eviction can spare the blocks that will be needed first."""
        return [step.journal.episode for step in self.waiting]
