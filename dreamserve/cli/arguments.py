"""What the commands' parsers share."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from dreamserve.config import REPEATABLE, SETTINGS, Config, load_config
from dreamserve.errors import StartupError

MODEL_SETTINGS = [name for name, setting in SETTINGS.items() if setting.metadata["model"]]


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        meaning = SETTINGS[name].metadata["help"]
        if name == "model":
            parser.add_argument("model", nargs="?", metavar="MODEL", help=meaning)
            parser.add_argument("--config", type=Path, help="a YAML file of settings; flags override it")
        else:
            action = "append" if name in REPEATABLE else "store"
            parser.add_argument("--" + name.replace("_", "-"), action=action, help=meaning)


def read_config(arguments: argparse.Namespace) -> Config:
    flags = {name: value for name, value in vars(arguments).items() if name in SETTINGS and value is not None}
    if (model := Path(flags.get("model", ""))).suffix in (".yaml", ".yml") and model.is_file():
        raise StartupError(f"{model} is a file of settings, and no model; give it with --config")
    return load_config(flags, getattr(arguments, "config", None))


def typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """One of `parsers` as an argument's type."""

    def parse_flag(value: str) -> Any:
        try:
            return parse(value)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{value!r} is not {expected}") from None

    return parse_flag
