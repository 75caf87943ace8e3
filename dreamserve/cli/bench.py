"""Time a model. Without MODEL, the released 14B shape on random weights."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamserve.cli.arguments import MODEL_SETTINGS, add_settings, read_config, typed
from dreamserve.config import Config
from dreamserve.errors import StartupError
from dreamserve.parsers import whole_number

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, [*MODEL_SETTINGS, "replicas"])
    parser.add_argument("--layers", type=typed(whole_number(1)), help="cut the depth, for a small machine")
    parser.add_argument("--windows", type=typed(whole_number(1)), default=5, help="per measurement (default: 5)")
    parser.add_argument(
        "--robots",
        type=typed(whole_number(0)),
        default=4,
        help="at once, in place of --max-sessions; 0 skips the socket (default: 4)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="write a profile of a window, or of a long one's last call, for Perfetto",
    )


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("dreamserve.sessions.events").setLevel(
        logging.WARNING
    )  # the ends of its own episodes are no news
    options = {name: getattr(arguments, name) for name in ("layers", "windows", "robots", "trace")}
    return bench(read_config(arguments), arguments.json, **options)


def bench(config: Config, json_file: Path | None, **options: Any) -> int:
    for file in (json_file, options["trace"]):
        if file and (file.is_dir() or not file.parent.is_dir()):
            raise StartupError(f"cannot write {file}: it is a folder, or its folder does not exist")
    config = replace(config, model=config.model or "random-14b")
    log.info("reading %s", config.model)

    from dreamserve.bench.report import format_report
    from dreamserve.bench.suite import run_suite

    figures = run_suite(config, **options)
    print(format_report(figures))
    if json_file:
        json_file.write_text(json.dumps(figures, indent=2, default=str) + "\n")
    return 0
