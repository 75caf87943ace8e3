"""Builds the backend that a config asks for. It fails here if it can, before any weights are read."""

import logging
from functools import partial

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.engine.fleet.cluster import start_fleet
from dreamserve.engine.machine import inspect_machine
from dreamserve.engine.plan import Plan, make_plan
from dreamserve.engine.runner import Runner
from dreamserve.engine.warmup import warm_up
from dreamserve.engine.worker import Worker
from dreamserve.policy import Policy

log = logging.getLogger(__name__)


def make_backend(config: Config, policy: Policy) -> Backend:
    if config.replicas:
        return start_fleet(config, policy, config.replicas)
    plan = make_plan(policy, config, inspect_machine(config.device)).check()
    return Worker(partial(load_runner, policy, plan, config), warm_up, config.step_timeout)


def load_runner(policy: Policy, plan: Plan, config: Config) -> Runner:
    for line in plan.describe():
        log.info("%s", line)
    runner = Runner(policy, plan, config)
    for adapter, identity in runner.model.identities.items():
        name = f"the adapter {adapter}" if adapter else config.model_name
        log.info("loaded %s for %s, with identity %s", name, policy.robots[adapter].name, identity[:16])
    return runner
