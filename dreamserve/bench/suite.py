"""The benchmark's measurements, in order."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dreamserve.bench.robots import open_page, request_frame, time_many_robots, time_one_robot
from dreamserve.bench.steps import matmul_tflops, peak_memory_bytes, time_windows, write_trace
from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.engine.worker import Worker
from dreamserve.errors import StartupError
from dreamserve.families import OpenedModel, open_model
from dreamserve.launch import make_backend
from dreamserve.runner.dry_run import tflop_per_call
from dreamserve.runner.runner import Runner
from dreamserve.runner.start import check_fit, load_runner
from dreamserve.runner.warmup import WarmupTimings, warm_up
from dreamserve.server.lifecycle import Server
from dreamserve.server.listener import reserve_port
from dreamserve.server.service import VERSION, Service

log = logging.getLogger(__name__)

_ROUNDS = 3


def run_suite(config: Config, layers: int | None, windows: int, robots: int, trace: Path | None) -> dict[str, Any]:
    # Of the config, only what concerns the model applies: the benchmark's servers are private and store nothing.
    config = replace(config, host="127.0.0.1", port=0, reply="map", api_key=None, tls_cert=None, tls_key=None)
    config = replace(config, state_dir=None, record=None)
    if config.replicas and (layers or trace or not robots):
        raise StartupError(
            "--replicas times only robots through the socket; leave out --layers, --trace and --robots 0"
        )
    if layers and len(config.device) > 1:
        raise StartupError("--layers cannot be combined with two devices")
    model = open_model(config, layers=layers)
    figures: dict[str, Any] = {
        "version": VERSION,
        "torch": torch.__version__,
        "model": config.model_name,
        "revision": model.commit,
        "layers": layers,
    }
    if config.replicas:
        return figures | {"fleets": _time_fleets(config, model, windows, robots)}

    modest = replace(config, max_sessions=max(robots, 1))  # the pool is only as large as these robots can use
    check_fit(model.policy, modest)
    model.downloads.fetch()
    start = time.perf_counter()
    runner = load_runner(model, modest)
    plan, loaded = runner.plan, time.perf_counter()
    try:
        timings = warm_up(runner)
        figures |= {"plan": plan.figures(), "threads": torch.get_num_threads()}
        figures |= {"load_seconds": loaded - start, "warm_up_seconds": time.perf_counter() - loaded}
        figures |= _time_steps(runner, windows)
        dry_policy = open_model(config, model.downloads.commits, layers=layers, dry=True).policy
        if (tflop := tflop_per_call(dry_policy, plan.placement)) is not None:
            figures["tflop_per_call"] = tflop
        if trace:
            write_trace(runner, trace)
        if robots:
            steps = windows * len(figures["kept"]["calls"])
            figures["socket"] = _time_socket(config, model, runner, timings, robots, steps)
    finally:
        runner.close()
    return figures | {"runtime": runner.runtime, "compile": runner.runtime["compile"]}


def _time_steps(runner: Runner, windows: int) -> dict[str, Any]:
    placement = runner.plan.placement
    log.info("timing %d windows, then the same with a rebuild on every call, then the baseline", windows)
    figures: dict[str, Any] = {
        "kept": time_windows(runner, windows),
        "rebuilt": time_windows(runner, windows, filled=False),
    }
    figures["peak_memory_bytes"] = peak_memory_bytes(placement.device)
    if placement.ranks == 1:
        with runner.model.baseline():
            figures["baseline"] = time_windows(runner, windows)
    return figures | {"matmul_tflops": matmul_tflops(placement.device, placement.dtype)}


class _Borrower(Worker):
    """A worker that leaves its runner open for the next one."""

    def stop(self) -> None:
        Backend.stop(self)


def _time_socket(
    config: Config, model: OpenedModel, runner: Runner, timings: WarmupTimings, robots: int, steps: int
) -> dict[str, Any]:
    robot = model.policy.robots[None]
    log.info("timing robots through the socket")
    figures: dict[str, Any] = {"request_bytes": len(request_frame(robot, "bench"))}
    with serving(config, model, _Borrower(lambda: runner, lambda _: timings)) as url:
        figures["plain"] = time_one_robot(url, robot, steps)
        with open_page(url):
            figures["page_open"] = time_one_robot(url, robot, steps)
        figures["many"] = time_many_robots(url, robot, robots, max(steps // _ROUNDS, 4), _ROUNDS)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(replace(config, record=Path(folder)), model, _Borrower(lambda: runner, lambda _: timings)) as url,
    ):
        figures["recording"] = time_one_robot(url, robot, steps)
    return figures


def _time_fleets(config: Config, model: OpenedModel, windows: int, robots: int) -> list[dict[str, Any]]:
    fleets = []
    for replicas in sorted({1, config.replicas or 1}):
        sized = replace(config, replicas=replicas)
        with serving(sized, model, backend := make_backend(sized, model)) as url:
            timed = time_many_robots(url, model.policy.robots[None], robots, 4 * windows, 5)
            fleets.append({"replicas": replicas, "runtime": backend.stats().runtime} | timed)
    return fleets


@contextmanager
def serving(config: Config, model: OpenedModel, backend: Backend) -> Iterator[str]:
    """A server that is ready, as its URL."""
    server = Server(Service(config, model, backend), reserve_port(config))
    with server.in_background():
        while backend.problem():
            if backend.failed.done():
                raise StartupError(backend.failed.result())
            time.sleep(0.05)
        yield server.url
