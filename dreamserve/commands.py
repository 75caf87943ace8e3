"""What each command does. Each returns its exit status, or raises StartupError."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamserve.config import Config
from dreamserve.errors import StartupError

log = logging.getLogger(__name__)


def serve(config: Config) -> int:
    from dreamserve.server.listener import reserve_port

    listener = reserve_port(config)
    log.info("reading %s; connections are refused until that is done", config.model_name)

    from dreamserve.launch import make_engine
    from dreamserve.server.lifecycle import Server

    engine = make_engine(config)
    server = Server(engine, listener)
    engine.start()
    try:
        failure = server.serve_until_stopped()
    finally:
        engine.close(wait=False)
    if failure:
        raise StartupError(failure)
    log.info("stopped")
    return 0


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


def replay(recording: Path, url: str | None, api_key: str | None, tolerance: float, video: Path | None) -> int:
    from dreamserve.recording.export import export_video
    from dreamserve.recording.format import open_recording
    from dreamserve.recording.replay import replay as replay_episode

    if not (url or video):
        raise StartupError("give a server's URL to compare with, or --video")
    episodes = open_recording(recording)
    if video:
        if len(episodes) > 1:
            raise StartupError(f"{recording} holds {len(episodes)} episodes; give --video one of its files")
        export_video(episodes[0], video)
        print(f"wrote {video}")
    if url is None:
        return 0

    differences = []
    for episode in episodes:
        comparison = replay_episode(episode, url, api_key)
        differences += comparison.differences
        worst = max(comparison.differences, default=None)
        verdict = "skip" if worst is None else "ok  " if worst <= tolerance else "FAIL"
        steps = " ".join(f"{difference:.2g}" for difference in comparison.differences)
        print(f"{verdict} {episode.files[0].name} {episode.header['session_id']!r}: {steps}")
        if comparison.left_out:
            print(f"     {comparison.left_out}")
    if not differences:
        raise StartupError("no step could be compared")
    print(f"steps: {len(differences)}; largest difference: {max(differences):.2g}; tolerance: {tolerance:g}")
    return 0 if max(differences) <= tolerance else 1
