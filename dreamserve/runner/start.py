"""From an opened model to a runner."""

import logging
from dataclasses import replace

from dreamserve.config import Config
from dreamserve.families import OpenedModel
from dreamserve.policy import Policy
from dreamserve.runner.machine import inspect_machine
from dreamserve.runner.plan import make_plan
from dreamserve.runner.runner import Runner
from dreamserve.runner.second_rank import SecondRank

log = logging.getLogger(__name__)


def check_fit(policy: Policy, config: Config) -> None:
    machine = inspect_machine(config.device, rank=0)
    make_plan(policy, config, machine).check()
    if machine.kind == "cpu" and config.device == ("auto",) and policy.trained:
        log.warning("this machine has no GPU, so %s will run on the CPU", config.model_name)


def load_runner(model: OpenedModel, config: Config) -> Runner:
    """The pool is sized last, from the memory that is free after the download and after NCCL has started."""
    model.downloads.fetch()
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
