"""Send a recording to a server and compare."""

import argparse
from pathlib import Path

from dreamserve.commands.arguments import add_settings, read_config
from dreamserve.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ["api_key", "api_key_file"])
    parser.add_argument("recording", type=Path, metavar="RECORDING", help="a file, or the folder given to --record")
    parser.add_argument("url", nargs="?", metavar="URL", help="an OpenPI server, such as ws://127.0.0.1:8000")
    parser.add_argument(
        "--tolerance", type=float, default=1e-4, help="the largest difference that passes (default: 1e-4)"
    )
    parser.add_argument("--video", type=Path, metavar="FILE", help="write the episode's cameras as an MP4")


def run(arguments: argparse.Namespace) -> int:
    key = read_config(arguments).api_key
    return replay(arguments.recording, arguments.url, key, arguments.tolerance, arguments.video)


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
