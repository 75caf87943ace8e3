"""Builds the backend that a config asks for. It fails here if it can, before any weights are downloaded."""

import logging
from dataclasses import replace
from functools import partial

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.engine.fleet.cluster import start_fleet
from dreamserve.engine.machine import inspect_machine
from dreamserve.engine.partner import Partner
from dreamserve.engine.plan import make_plan
from dreamserve.engine.runner import Runner
from dreamserve.engine.warmup import warm_up
from dreamserve.engine.worker import Worker
from dreamserve.families import OpenedModel
from dreamserve.policy import Policy

log = logging.getLogger(__name__)


def make_backend(config: Config, model: OpenedModel) -> Backend:
    if config.replicas:
        return start_fleet(config, model, config.replicas)
    check_fit(model.policy, config)
    return Worker(partial(load_runner, model, config), warm_up, config.step_timeout)


def check_fit(policy: Policy, config: Config) -> None:
    machine = inspect_machine(config.device, rank=0)
    make_plan(policy, config, machine).check()
    if machine.kind == "cpu" and config.device == ("auto",) and policy.trained:
        log.warning("this machine has no GPU, so %s will run on the CPU", config.model_name)


def load_runner(model: OpenedModel, config: Config) -> Runner:
    """The pool is sized last, from the memory that is free after the download and after NCCL has started."""
    model.downloads.fetch()
    partner = Partner(config, model.downloads.commits) if len(config.device) == 2 else None
    try:
        machine = inspect_machine(config.device, rank=0)
        if partner:
            machine = replace(machine, memory_bytes=min(machine.memory_bytes, partner.memory_bytes))
        plan = make_plan(model.policy, config, machine).check()
        for line in plan.describe():
            log.info("%s", line)
        runner = Runner(model.policy, plan, partner)
    except BaseException:
        if partner:
            partner.stop()
        raise
    for adapter, identity in runner.model.identities.items():
        name = f"the adapter {adapter}" if adapter else config.model_name
        log.info("loaded %s for %s, with identity %s", name, model.policy.robots[adapter].name, identity[:16])
    return runner
