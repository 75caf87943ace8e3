"""The backend for one runner: a thread that owns the device, and a second that watches it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from dreamserve.engine.backend import Backend, BackendStats
from dreamserve.engine.scheduler import ScheduledStep
from dreamserve.errors import DeviceLost, StartupError, StepError, one_line
from dreamserve.planning.machine import free_device_memory
from dreamserve.policy import Policy
from dreamserve.runner.runner import Interrupted, Runner
from dreamserve.runner.second_rank import leave_group

log = logging.getLogger(__name__)

T = TypeVar("T")
RunnerFactory = Callable[[Callable[[Runner], None]], Runner]  # as start_runner, given what to tell once it has loaded

_IDLE_PROBE_SECONDS = 2  # a device that is lost between steps must not leave health at 200
_WATCH_SECONDS = 0.2


class Worker(Backend):
    def __init__(self, policy: Policy, ranks: int, start_runner: RunnerFactory, step_timeout: float | None) -> None:
        super().__init__(policy, ranks)
        self.runner: Runner | None = None
        self._start_runner, self._step_timeout = start_runner, step_timeout
        self._deadline = math.inf  # by which the device must have answered
        self._timeout = math.inf
        self._urgent_steps_come = False
        self._errands: list[tuple[Callable[[Runner], Any], Future[Any]]] = []
        self._thread = threading.Thread(target=self._work, name="worker", daemon=True)
        self._watchdog = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._watchdog.start()

    def stop(self) -> None:
        super().stop()
        if runner := self.runner:
            runner.close()

    def join(self) -> None:
        """A worker that is hung, or still loading, is left to end by itself."""
        self._watchdog.join()
        past_loading = self.ready.done() or self.failed.done()
        while past_loading and self._thread.is_alive() and time.monotonic() < self._deadline:
            self._thread.join(_WATCH_SECONDS)

    def release(self, episode: str) -> None:
        if runner := self.runner:
            runner.pool.release(episode)

    def stats(self) -> BackendStats:
        with self._changed:
            queued, running = len(self._scheduler.waiting), len(self._scheduler.running)
        if (runner := self.runner) is None:
            return BackendStats(queued, running, 0, [], 0)
        pool, runtime = runner.pool.state(), runner.runtime if self.ready.done() else None
        return BackendStats(queued, running, runner.plan.block_bytes, [pool], pool.evictions, runtime)

    def on_device(self, errand: Callable[[Runner], T]) -> T:
        """Run a function between two steps, in the thread that owns the device. It must leave no block held."""
        done: Future[T] = Future()
        with self._changed:
            self._errands.append((errand, done))
            self._changed.notify_all()
        return self.wait_for(done)

    def _work(self) -> None:
        try:
            self._serve()
        except (StartupError, DeviceLost) as error:
            self.fail(str(error))
        except BaseException as error:
            log.exception("the worker died")
            self.fail(f"the worker died: {one_line(error)}")
        self._free_device()

    def _free_device(self) -> None:
        if self.runner:
            self.runner.close()
            if self.runner.second_rank and not self.failed.done():  # after a failure, NCCL could hang in it
                leave_group()
            device, self.runner = self.runner.plan.placement.device, None
            free_device_memory(device)

    def _serve(self) -> None:
        runner = self._start_runner(lambda loaded: setattr(self, "runner", loaded))
        self.ready.set_result(runner.model.identities)
        while not self._stopped:
            step, waiting = self._next_step()
            self._start_clock(runner)
            if step:
                self._run(runner, step, waiting)
            elif not self._stopped:
                runner.probe()
            self._deadline = math.inf
            self._run_errands(runner)

    def _start_clock(self, runner: Runner, rebuild_cost: float = 0) -> None:
        self._timeout = runner.timings.timeout(self._step_timeout, rebuild_cost)
        self._deadline = time.monotonic() + self._timeout

    def _next_step(self) -> tuple[ScheduledStep | None, list[str]]:
        scheduler = self._scheduler
        with self._changed:
            self._changed.wait_for(lambda: scheduler.waiting or self._errands or self._stopped, _IDLE_PROBE_SECONDS)
            while scheduler.waiting and not self._stopped:
                if scheduler.start(step := scheduler.waiting[0]):
                    return step, scheduler.waiting_episodes()
        return None, []

    def _run(self, runner: Runner, step: ScheduledStep, waiting: list[str]) -> None:
        def yield_point() -> None:
            if step.urgent or runner.second_rank:  # the two ranks run in step, and only one of them would stop
                return
            if self._urgent_steps_come:
                runner.probe()  # or the host would have sent the GPU the whole step before it could change its mind
            with self._changed:
                if self._scheduler.urgent_is_waiting():
                    raise Interrupted

        self._urgent_steps_come |= step.urgent
        allow_rebuild = partial(self._start_clock, runner, step.need.rebuild_cost)
        try:
            step.succeed(
                runner.run(step.journal, step.request, step.need, waiting, step.urgent, yield_point, allow_rebuild)
            )
        except Interrupted:
            self.interruptions += 1
            self._run_again(step)
        except StepError as error:
            step.fail(StepError(str(error)))  # a copy, without the traceback that holds the step's tensors

    def _run_errands(self, runner: Runner) -> None:
        while self._errands:
            errand, done = self._errands.pop(0)
            try:
                done.set_result(errand(runner))
            except Exception as error:
                done.set_exception(error)

    def _watch(self) -> None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._stopped, _WATCH_SECONDS):
                second_rank = self.runner.second_rank if self.runner else None
                if time.monotonic() > self._deadline:
                    self.fail(
                        f"a step hung: the device has not answered for {self._timeout:.0f} s (see --step-timeout)"
                    )
                elif second_rank and (problem := second_rank.problem()):
                    self.fail(problem)
