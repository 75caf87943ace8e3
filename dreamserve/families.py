"""Finds the package that serves a model, through entry points."""

from dataclasses import fields
from importlib.metadata import entry_points

from dreamserve.checkpoint import Checkpoint
from dreamserve.errors import StartupError
from dreamserve.policy import ModelOptions, Policy


def is_built_in(model: str) -> bool:
    return model in entry_points(group="dreamserve.models").names


def open_policy(model: str, options: ModelOptions) -> Policy:
    if is_built_in(model):
        policy: Policy = entry_points(group="dreamserve.models")[model].load()(options)
    else:
        checkpoint = Checkpoint(model)
        families = entry_points(group="dreamserve.families")
        config = checkpoint.json("config.json")
        named = config.get("architectures") if isinstance(config, dict) else None
        architecture = named[0] if isinstance(named, list) and named else None
        if not isinstance(architecture, str) or architecture not in families.names:
            known = ", ".join(f"{family.name} ({family.module.split('.')[0]})" for family in families)
            raise StartupError(f"{model} has the unknown architecture {architecture!r}; known: {known}")
        policy = families[architecture].load()(checkpoint, options)
    if None not in policy.robots or not all(robot.cameras and robot.actions for robot in policy.robots.values()):
        raise StartupError(f"the family of {model} must give a robot under None, and each robot a camera and an action")
    for option in fields(options):
        if option.name != "dry" and getattr(options, option.name) and option.name not in policy.supports:
            raise StartupError(f"{model} has no use for the option {option.name!r}; leave it out")
    return policy
