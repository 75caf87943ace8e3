"""What the commands' parsers share."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dreamserve.config import SETTINGS, Config, load_config, validator
from dreamserve.errors import StartupError, complaint


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        meaning = SETTINGS[name].metadata["help"]
        if name == "model":
            parser.add_argument("model", nargs="?", metavar="MODEL", help=meaning)
            parser.add_argument("--config", type=Path, help="a YAML file of settings; flags override it")
        else:
            action = "append" if meaning.endswith("repeatable") else "store"
            parser.add_argument("--" + name.replace("_", "-"), action=action, help=meaning)


def read_config(arguments: argparse.Namespace) -> Config:
    flags = {name: value for name, value in vars(arguments).items() if name in SETTINGS and value is not None}
    if (model := Path(flags.get("model", ""))).suffix in (".yaml", ".yml") and model.is_file():
        raise StartupError(f"{model} is a file of settings, and no model; give it with --config")
    return load_config(flags, getattr(arguments, "config", None))


def typed(kind: Any) -> Callable[[str], Any]:
    """A setting's kind, as an argument's type."""

    def parse(value: str) -> Any:
        try:
            return validator(kind)(value)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"it {complaint(error)}") from None

    return parse
