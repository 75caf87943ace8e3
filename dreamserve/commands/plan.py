"""Say what fits, without weights or a GPU."""

import argparse
import json
import logging

from dreamserve.commands.arguments import MODEL_SETTINGS, add_settings, read_config, typed
from dreamserve.config import Config
from dreamserve.errors import StartupError
from dreamserve.units import parse_bytes

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, MODEL_SETTINGS)
    parser.add_argument("--memory", type=typed(parse_bytes), help="plan for a GPU with this much, such as 80GiB")
    parser.add_argument("--json", action="store_true", help="print JSON, with the counted work of a call")


def run(arguments: argparse.Namespace) -> int:
    return plan(read_config(arguments), arguments.memory, arguments.json)


def plan(config: Config, memory: int | None, as_json: bool) -> int:
    if config.model is None:
        raise StartupError("name the model to plan for, as MODEL or in --config")
    log.info("reading %s", config.model)

    from dreamserve.families import open_model
    from dreamserve.runner.dry_run import tflop_per_call
    from dreamserve.runner.machine import imagined_gpus, inspect_machine
    from dreamserve.runner.plan import make_plan

    model = open_model(config, dry=True)
    policy = model.policy
    machine = inspect_machine(config.device) if memory is None else imagined_gpus(len(config.device), memory)
    planned = make_plan(policy, config, machine)
    if as_json:
        tflop = tflop_per_call(policy, planned.placement)
        extras = {"tflop_per_call": tflop, "assumptions": list(policy.assumptions), "problem": planned.problem}
        print(json.dumps(planned.figures() | {"revision": model.commit} | extras, indent=2))
    else:
        print(*policy.assumptions, *planned.describe(), sep="\n")
    planned.check()
    return 0
