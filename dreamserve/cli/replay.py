"""Send a recording to a server and compare."""

import argparse
import sys
from collections.abc import Sized
from pathlib import Path

from dreamserve.cli.arguments import add_settings, read_config, typed
from dreamserve.config import Count
from dreamserve.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ["api_key", "api_key_file"])
    add = parser.add_argument
    add("recording", type=Path, metavar="RECORDING", help="a file, or the folder given to --record")
    add("url", nargs="?", metavar="URL", help="a server, such as ws://127.0.0.1:8000")
    add("--tolerance", type=float, default=1e-4, help="the largest difference that passes (default: 1e-4)")
    add("--timeout", type=typed(Count), default=300, help="seconds for a reply (default: 300)")
    add("--video", type=Path, metavar="FILE", help="write the episode's cameras as an MP4")


def run(arguments: argparse.Namespace) -> int:
    from dreamserve.recording.export import export_video
    from dreamserve.recording.format import RecordingFile, open_recording
    from dreamserve.recording.replay import replay
    from dreamserve_client.address import Address

    url, video, tolerance, damaged = arguments.url, arguments.video, arguments.tolerance, []
    if not (url or video):
        raise StartupError("give a server's URL to compare with, or --video")
    try:
        address = Address(Address(url).unrecorded_url(), read_config(arguments).api_key) if url else None
    except ValueError as error:
        raise StartupError(f"cannot replay: {error}") from None

    def report(file: RecordingFile) -> None:
        print(file.trouble, file=sys.stderr)
        if file.damage:
            damaged.append(file)

    episodes = open_recording(arguments.recording, report)
    if video:
        if len(episodes) > 1:
            raise StartupError(f"{arguments.recording} holds {len(episodes)} episodes; give --video one of its files")
        export_video(episodes[0], video)
        print(f"wrote {video}")
    if address is None:
        return 1 if damaged else 0

    differences, failures, incomplete = [], [], []
    for episode in episodes:
        comparison = replay(episode, address, arguments.timeout)
        differences += comparison.differences
        worst = max(comparison.differences, default=None)
        verdict = "skip" if worst is None else "ok  " if worst <= tolerance else "FAIL"
        if comparison.failed:
            verdict = "FAIL"
            failures.append(comparison.left_out)
        elif comparison.left_out:
            verdict = verdict.replace("ok  ", "part")
            incomplete.append(episode)
        steps = " ".join(f"{difference:.2g}" for difference in comparison.differences)
        print(f"{verdict} {episode.files[0].name} {episode.header.session_id!r}: {steps}")
        if comparison.left_out:
            print(f"     {comparison.left_out}")
        for entry in episode.of_kind("refused", "failed"):
            print(f"     not sent: a request for step {entry.step}, recorded as {entry.kind}: {entry.error[:300]!r}")
    if not differences:
        raise StartupError("no step could be compared" + (f"; the replay {failures[0]}" if failures else ""))
    summary = f"steps: {len(differences)}; largest difference: {max(differences):.2g}; tolerance: {tolerance:g}"
    troubles: dict[str, Sized] = {
        "episodes that failed": failures,
        "episodes with missing steps": incomplete,
        "damaged files": damaged,
    }
    print(summary + "".join(f"; {name}: {len(found)}" for name, found in troubles.items() if found))
    return 0 if max(differences) <= tolerance and not any(troubles.values()) else 1
