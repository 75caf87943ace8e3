"""Time a model. Without MODEL, the released 14B shape on random weights."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt

from dreamserve.cli.arguments import add_settings, check_writable, read_config, typed
from dreamserve.config import MODEL_SETTINGS, Count

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, [*MODEL_SETTINGS, "replicas"])
    add = parser.add_argument
    add("--layers", type=typed(Count), help="cut the depth, for a small machine")
    add("--windows", type=typed(Count), default=5, help="per measurement (default: 5)")
    add(
        "--robots",
        type=typed(NonNegativeInt),
        default=4,
        help="how many the pool holds; 0 skips the socket (default: 4)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    add("--trace", type=Path, metavar="FILE", help="write a profile of a window's calls, for Perfetto")


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("dreamserve.sessions.events").setLevel(logging.WARNING)  # its own episodes' ends are no news
    logging.getLogger("dreamserve.engine.engine").setLevel(logging.ERROR)  # nor is the pool that it overfills
    for file in filter(None, (arguments.json, arguments.trace)):
        check_writable(file, is_folder=False)
        file.parent.mkdir(parents=True, exist_ok=True)
    config = read_config(arguments)
    config = replace(config, model=config.model or "random-14b")
    log.info("reading %s", config.model)

    from dreamserve.bench.report import format_report
    from dreamserve.bench.suite import run_suite

    figures = run_suite(config, arguments.layers, arguments.windows, arguments.robots, arguments.trace)
    print(format_report(figures))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2, default=str) + "\n")
    return 0
