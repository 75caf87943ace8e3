"""The command line."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points, version
from typing import NoReturn

from dreamserve.cli.arguments import on_stop
from dreamserve.errors import StartupError
from dreamserve.loading.home import keep_compiled_code

# Files beside this one. Each has `add_arguments`, and `run`, which returns the exit status or raises StartupError.
COMMANDS = ("demo", "serve", "plan", "bench", "replay", "view", "eval")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments, unknown = _parser().parse_known_args(argv)
    if unknown:  # under the command's own usage, which lists its flags
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    families = {family.module.partition(".")[0] for family in entry_points(group="dreamserve.families")}
    for package in ("dreamserve", *families):
        logging.getLogger(package).setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its failures reach the user as our one line
    keep_compiled_code()
    on_stop(_interrupt)
    try:
        status = arguments.run(arguments)
    except StartupError as error:
        print(f"dreamserve: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt as interrupt:
        status = 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    with suppress(OSError):  # the terminal has gone
        sys.stdout.flush()
    os._exit(status)  # a worker that is loading, or hung on its device, would block or crash the interpreter's clean-up


def _interrupt(number: int, frame: object) -> NoReturn:
    """So that a command finishes its files after any signal to stop, as it does after Ctrl-C."""
    raise KeyboardInterrupt(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dreamserve", description="A policy server for autoregressive-diffusion robot models."
    )
    parser.add_argument("--version", action="version", version=version("dreamserve"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"dreamserve.cli.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=command.run, parser=subparser)
        command.add_arguments(subparser)
    return parser
