"""Say what fits, and estimate how fast it would run, without weights or a GPU."""

import argparse
import json
import logging
from functools import cache

from dreamserve.cli.arguments import add_settings, read_config, typed
from dreamserve.config import MODEL_SETTINGS, Bytes
from dreamserve.errors import StartupError
from dreamserve.planning.known_gpus import KNOWN_GPUS

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, MODEL_SETTINGS)
    parser.add_argument(
        "--gpu", type=str.lower, choices=KNOWN_GPUS, help="plan for this GPU, and not for the one in this machine"
    )
    parser.add_argument("--memory", type=typed(Bytes), help="plan for a GPU with this much, such as 80GiB")
    parser.add_argument("--json", action="store_true", help="print JSON, with the counted work of a call")


def run(arguments: argparse.Namespace) -> int:
    config, memory, as_json, gpu = read_config(arguments), arguments.memory, arguments.json, arguments.gpu
    if config.model is None:
        raise StartupError("name the model to plan for, as MODEL or in --config")
    log.info("reading %s", config.model)

    from dreamserve.loading.families import open_model
    from dreamserve.planning.dry_run import count_model
    from dreamserve.planning.estimate import (
        NoEstimate,
        describe_estimate,
        estimate,
        estimate_figures,
        judge_motion,
        rated_gpu,
    )
    from dreamserve.planning.machine import imagined_gpus, inspect_machine, named_gpus
    from dreamserve.planning.plan import make_plan

    if gpu:
        machine = named_gpus(len(config.device), KNOWN_GPUS[gpu], memory)
    elif memory is not None:
        machine = imagined_gpus(len(config.device), memory)
    else:
        try:
            machine = inspect_machine(config.device)
        except StartupError as error:
            raise StartupError(f"{error}; to plan for another machine, give --gpu or --memory") from error
    model = open_model(config, dry=True)
    policy, robot = model.policy, model.policy.robots[None]
    planned = make_plan(policy, config, machine)
    problem = planned.problem
    if not as_json:
        print(*policy.assumptions, *planned.describe(), sep="\n", flush=True)

    work = cache(lambda: count_model(config, model, planned.placement))  # takes seconds, so only if it is shown
    try:
        if problem:
            raise NoEstimate("the model would not start")
        rated_gpu(planned, config.attention)
        estimated = estimate(work(), planned, config.attention, robot)
    except NoEstimate as reason:
        speed, lines = estimate_figures(reason) | {"arm_keeps_moving": None}, [f"no estimate of the speed: {reason}"]
    else:
        keeps_moving, motion = judge_motion(estimated, robot, planned.robots)
        speed = estimate_figures(estimated) | {"arm_keeps_moving": keeps_moving}
        lines = [*describe_estimate(estimated, policy.long_window), f"an arm: {motion}"]

    if as_json:
        counted = work()
        extras = {
            "revision": model.commit,
            "tflop_per_call": counted.tflop_per_call if counted else None,
            "assumptions": list(policy.assumptions),
            "problem": problem,
        }
        print(json.dumps(planned.figures() | extras | speed, indent=2))
    else:
        print(*lines, sep="\n")
    if problem:
        raise StartupError(problem)
    return 0
