"""Play a dataset's episodes to servers, and compare their actions with the demonstrated ones."""

import argparse
import json
import logging
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from dreamserve.cli.arguments import add_settings, read_config, typed
from dreamserve.config import UserPath
from dreamserve.errors import StartupError, one_line
from dreamserve.evaluation.ranges import parse_ranges

log = logging.getLogger(__name__)

_EXTRA = ("pyarrow", "matplotlib", "jinja2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path = typed(UserPath)
    parser.add_argument("dataset", metavar="DATASET", help="in LeRobot's format: a folder, or OWNER/NAME[@REVISION]")
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="URL",
        help="a server, such as ws://127.0.0.1:8000, or a folder that --save wrote; each is compared with the first",
    )
    parser.add_argument(
        "--episodes",
        type=typed(parse_ranges),
        help="which, such as 0-9,15 (default: all that are not discarded)",
    )
    parser.add_argument(
        "--map",
        type=typed(_pair),
        action="append",
        default=[],
        metavar="KEY=FEATURE",
        help="where the dataset keeps one of the robot's keys, such as 'action.gripper=action[7]'; repeatable",
    )
    parser.add_argument("--save", type=path, metavar="FOLDER", help="keep the answers, to go on or to compare later")
    parser.add_argument("--json", type=path, metavar="FILE", help="also write the figures to this file")
    parser.add_argument("--html", type=path, metavar="FILE", help="write a report with charts and pictures")
    add_settings(parser, ["state_check", "api_key", "api_key_file"])


def run(arguments: argparse.Namespace) -> int:
    for name in _EXTRA:
        try:
            import_module(name)
        except ImportError as error:
            raise StartupError(
                f"eval needs {name} ({one_line(error)}); in dreamserve's folder, run: pip install '.[eval]'"
            ) from None
    if len(dict(arguments.map)) < len(set(arguments.map)):
        raise StartupError("--map gives one key two features")
    for file in filter(None, (arguments.json, arguments.html)):
        _check_writable(file, is_folder=False)
    if arguments.save:
        _check_writable(arguments.save, is_folder=True)
        return _evaluate(arguments, arguments.save)
    with tempfile.TemporaryDirectory(prefix="dreamserve-eval-", ignore_cleanup_errors=True) as folder:
        return _evaluate(arguments, Path(folder))


def _evaluate(arguments: argparse.Namespace, folder: Path) -> int:
    from dreamserve.evaluation.evaluate import Evaluation
    from dreamserve.evaluation.table import format_table

    config = read_config(arguments)
    evaluation = Evaluation(
        arguments.dataset,
        arguments.targets,
        folder,
        arguments.episodes,
        dict(arguments.map),
        config.api_key,
        config.state_check,
    )
    stopped: BaseException | None = None
    try:
        evaluation.play()
    except (KeyboardInterrupt, StartupError) as error:
        stopped = error
    if episodes := evaluation.finished():
        scores = evaluation.score(episodes)
        try:
            print(format_table(scores.figures), flush=True)
        except OSError:  # Ctrl-C has ended a `tee` too, or the terminal has closed, and the files are still wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if arguments.json:
            _write(arguments.json, json.dumps(scores.figures, indent=2) + "\n")
        if arguments.html:
            from dreamserve.evaluation.report import render_report

            _write(arguments.html, render_report(scores, evaluation.runs, episodes))
            log.info("the report is %s", arguments.html)
    if stopped:
        remedy = "the same command goes on from there" if arguments.save else "with --save, a run can be continued"
        log.warning("stopped after %d of %d episodes; %s", len(episodes), len(evaluation.episodes), remedy)
        raise stopped
    return 0


def _pair(text: str) -> tuple[str, str]:
    key, _, feature = (part.strip() for part in text.partition("="))
    if not (key and feature):
        raise ValueError("KEY=FEATURE")
    return key, feature


def _check_writable(path: Path, is_folder: bool) -> None:
    """Now, and not after an hour of steps."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    wants_folder = is_folder or nearest != path
    if nearest.is_dir() != wants_folder or not os.access(nearest, os.W_OK):
        kind = "folder" if wants_folder else "file"
        raise StartupError(f"cannot write {path}: {nearest} is not a {kind} that you may write to")


def _write(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise StartupError(f"cannot write {file}: {error.strerror}") from error
