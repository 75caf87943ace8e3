"""The command line. Heavy modules are imported by the command that needs them, so that a typo fails at once."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any, NoReturn

from dreamserve import commands
from dreamserve.config import REPEATABLE, SETTINGS, Config, load_config
from dreamserve.environment import keep_compiled_code
from dreamserve.errors import StartupError
from dreamserve.parsers import whole_number
from dreamserve.units import parse_bytes


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    families = {family.module.partition(".")[0] for family in entry_points(group="dreamserve.families")}
    for package in ("dreamserve", *families):
        logging.getLogger(package).setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its failures reach the user as our one line
    keep_compiled_code()
    try:
        status = arguments.run(arguments)
    except StartupError as error:
        print(f"dreamserve: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    _exit(status)


def _exit(status: int) -> NoReturn:
    """At once: a worker that is loading, or hung on its device, would block or crash the interpreter's clean-up."""
    if discard := getattr(sys.modules.get("dreamserve.hub"), "discard_own_partial_files", None):  # if it was imported
        discard()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _serve(arguments: argparse.Namespace) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # until the server takes them over, there is nothing to finish
        signal.signal(number, lambda *_: _exit(0))
    return commands.serve(_config(arguments))


def _plan(arguments: argparse.Namespace) -> int:
    return commands.plan(_config(arguments), arguments.memory, arguments.json)


def _bench(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("layers", "windows", "robots", "trace")}
    return commands.bench(_config(arguments), arguments.json, **options)


def _replay(arguments: argparse.Namespace) -> int:
    key = _config(arguments).api_key
    return commands.replay(arguments.recording, arguments.url, key, arguments.tolerance, arguments.video)


def _config(arguments: argparse.Namespace) -> Config:
    flags = {name: value for name, value in vars(arguments).items() if name in SETTINGS and value is not None}
    return load_config(flags, getattr(arguments, "config", None))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dreamserve", description="A policy server for autoregressive-diffusion robot models."
    )
    parser.add_argument("--version", action="version", version=version("dreamserve"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for_the_model = [name for name, setting in SETTINGS.items() if setting.metadata["model"]]

    def command(name: str, run: Callable[..., int], summary: str, settings: Sequence[str]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        for setting in settings:
            meaning = SETTINGS[setting].metadata["help"]
            if setting == "model":
                subparser.add_argument("model", nargs="?", metavar="MODEL", help=meaning)
                subparser.add_argument("--config", type=Path, help="a YAML file of settings; flags override it")
            else:
                action = "append" if setting in REPEATABLE else "store"
                subparser.add_argument("--" + setting.replace("_", "-"), action=action, help=meaning)
        return subparser

    command("serve", _serve, "Serve a model to robots. Without MODEL, a small untrained one.", list(SETTINGS))

    plan = command("plan", _plan, "Say what fits, without weights or a GPU.", for_the_model)
    plan.add_argument("--memory", type=_typed(parse_bytes), help="plan for a GPU with this much, such as 80GiB")
    plan.add_argument("--json", action="store_true", help="print JSON, with the counted work of a call")

    summary = "Time a model. Without MODEL, the released 14B shape on random weights."
    bench = command("bench", _bench, summary, [*for_the_model, "replicas"])
    bench.add_argument("--layers", type=_typed(whole_number(1)), help="cut the depth, for a small machine")
    bench.add_argument("--windows", type=_typed(whole_number(1)), default=5, help="per measurement (default: 5)")
    bench.add_argument(
        "--robots", type=_typed(whole_number(0)), default=4, help="at once; 0 skips the socket (default: 4)"
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    bench.add_argument("--trace", type=Path, metavar="FILE", help="write a profile of one window, for Perfetto")

    replay = command("replay", _replay, "Send a recording to a server and compare.", ["api_key", "api_key_file"])
    replay.add_argument("recording", type=Path, metavar="RECORDING", help="a file, or the folder given to --record")
    replay.add_argument("url", nargs="?", metavar="URL", help="an OpenPI server, such as ws://127.0.0.1:8000")
    replay.add_argument(
        "--tolerance", type=float, default=1e-4, help="the largest difference that passes (default: 1e-4)"
    )
    replay.add_argument("--video", type=Path, metavar="FILE", help="write the episode's cameras as an MP4")
    return parser


def _typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_flag(value: str) -> Any:
        try:
            return parse(value)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{value!r} is not {expected}") from None

    return parse_flag
