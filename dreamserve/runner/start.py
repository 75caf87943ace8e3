"""From an opened model to a runner that can serve: download, plan, load and warm up."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from dreamserve.config import Config
from dreamserve.loading.families import OpenedModel
from dreamserve.planning.machine import inspect_machine
from dreamserve.planning.plan import make_plan
from dreamserve.policy import Policy
from dreamserve.runner.runner import Runner
from dreamserve.runner.second_rank import SecondRank
from dreamserve.runner.warmup import warm_up

log = logging.getLogger(__name__)

Hook = Callable[[Runner], None] | None  # called in the thread that owns the device


def check_fit(policy: Policy, config: Config) -> None:
    machine = inspect_machine(config.device, rank=0)
    make_plan(policy, config, machine).check()
    if machine.kind == "cpu" and config.compile:
        # With no GPU, a CUDA build keeps this in the first thread to compile, and crashes once that thread has ended.
        torch._C._ensureCUDADeviceGuardSet()
    if machine.kind == "cpu" and config.device == ("auto",) and policy.trained and not policy.toy:
        log.warning("this machine has no GPU, so %s will run on the CPU", config.model_name)


def start_runner(model: OpenedModel, config: Config, on_loaded: Hook = None, on_warm: Hook = None) -> Runner:
    model.downloads.fetch()
    start = time.perf_counter()
    runner = load_runner(model, config)
    loaded = time.perf_counter()
    if on_loaded:
        on_loaded(runner)
    timings = warm_up(runner, durable=config.state_dir != "none")
    runner.timings = replace(timings, load_seconds=loaded - start, warm_up_seconds=time.perf_counter() - loaded)
    if on_warm:
        on_warm(runner)
    return runner


def load_runner(model: OpenedModel, config: Config) -> Runner:
    """The pool is sized last, from the memory that is free after the download and after NCCL has started."""
    second_rank = SecondRank(config, model.downloads.commits) if len(config.device) == 2 else None
    try:
        machine = inspect_machine(config.device, rank=0)
        if second_rank:
            machine = replace(machine, memory_bytes=min(machine.memory_bytes, second_rank.memory_bytes))
        plan = make_plan(model.policy, config, machine).check()
        for line in plan.describe():
            log.info("%s", line)
        runner = Runner(model.policy, plan, second_rank)
    except BaseException:
        if second_rank:
            second_rank.stop()
        raise
    for adapter, identity in runner.model.identities.items():
        name = f"the adapter {adapter}" if adapter else config.model_name
        log.info("loaded %s for %s, with identity %s", name, model.policy.robots[adapter].name, identity[:16])
    return runner
