"""One thread that owns the device, and a second that watches it."""

import logging
import math
import threading
import time
from collections.abc import Callable

from dreamserve.engine.backend import Backend, BackendStats, Job
from dreamserve.errors import DeviceLost, StartupError, StepError, one_line
from dreamserve.runner.machine import use_device
from dreamserve.runner.runner import Runner
from dreamserve.runner.warmup import WarmupTimings

log = logging.getLogger(__name__)

_IDLE_PROBE_SECONDS = 2  # a device that is lost between steps must not leave health at 200
_WATCH_SECONDS = 0.2


class Worker(Backend):
    def __init__(
        self, load: Callable[[], Runner], warm_up: Callable[[Runner], WarmupTimings], step_timeout: float | None = None
    ) -> None:
        super().__init__()
        self._load, self._warm_up, self._step_timeout = load, warm_up, step_timeout
        self._timeout = math.inf
        self.runner: Runner | None = None
        self._busy_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._work, name="worker", daemon=True).start()

    def stop(self) -> None:
        super().stop()
        if self.runner:
            self.runner.close()

    def release(self, episode: str) -> None:
        if self.runner:
            self.runner.pool.release(episode)

    def stats(self) -> BackendStats:
        with self._changed:
            queued, running = len(self._queue), len(self._running)
        if self.runner is None:
            return BackendStats(queued, running, 0, [], 0)
        pool, runtime = self.runner.pool.state(), self.runner.runtime if self.ready.done() else None
        return BackendStats(queued, running, self.runner.plan.block_bytes, [pool], pool.evictions, runtime)

    def _work(self) -> None:
        try:
            runner = self.runner = self._load()
            use_device(runner.plan.placement.device)
            threading.Thread(target=self._watch, args=(runner,), name="watchdog", daemon=True).start()
            self._timeout = self._warm_up(runner).timeout(self._step_timeout)
            self.ready.set_result(runner.model.identities)
            while not self._stopped:
                self._serve_next(runner)
        except (StartupError, DeviceLost) as error:
            self.fail(str(error))
        except BaseException as error:
            log.exception("the worker died")
            self.fail(f"the worker died: {one_line(error)}")

    def _serve_next(self, runner: Runner) -> None:
        job, waiting = self._next_job()
        self._busy_since = time.monotonic()
        try:
            if job:
                job.succeed(*runner.run(job.journal, job.request, waiting))
            elif not self._stopped:
                runner.probe()
        except StepError as error:
            if job:
                job.fail(StepError(str(error)))
        self._busy_since = None

    def _next_job(self) -> tuple[Job | None, list[str]]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped, _IDLE_PROBE_SECONDS)
            while self._queue and not self._stopped:
                if self._take(job := self._queue[0]):
                    return job, [queued.journal.episode for queued in self._queue]
        return None, []

    def _watch(self, runner: Runner) -> None:
        while not self._stopped:
            since, timeout = self._busy_since, self._timeout
            if since is not None and time.monotonic() - since > timeout:
                self.fail(f"a step hung: the device has not answered for {timeout:.0f} s (see --step-timeout)")
            elif runner.second_rank and (problem := runner.second_rank.problem()):
                self.fail(problem)
            time.sleep(_WATCH_SECONDS)
