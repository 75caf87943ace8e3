"""Writes the demo's scripted demonstrations as a dataset in LeRobot's format, to try `dreamserve eval` on."""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dreamserve.demo.cameras import film
from dreamserve.demo.tabletop import FPS, PROMPTS, Tabletop, scene
from dreamserve.video import write_mp4

CAMERAS = ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def demonstrate(table: Tabletop) -> list[tuple[np.ndarray, ...]]:
    """For each control step: the pose, the action, and each camera's frame."""
    steps, rows = [], []
    while not table.is_over:
        row, *rows = rows or table.demonstrate(24).astype(np.float32)
        steps.append((table.pose.astype(np.float32), row, *(np.asarray(film(table, view)) for view in range(3))))
        table.act(row)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} is there already")

    def new(pattern: str, **names: object) -> Path:
        (path := arguments.folder / pattern.format(**names)).parent.mkdir(parents=True, exist_ok=True)
        return path

    episodes = []
    for index in range(arguments.episodes):
        states, actions, *views = zip(*demonstrate(table := scene(0, index)), strict=True)
        rows, names = np.arange(len(states)), {"episode_index": index, "episode_chunk": index // 1000}
        columns = {"observation.state": states, "action": actions, "timestamp": rows / FPS}
        columns["task_index"] = np.full(len(rows), PROMPTS.index(table.prompt))
        pq.write_table(pa.table(columns), new(DATA_PATH, **names))
        for camera, frames in zip(CAMERAS, views, strict=True):
            with new(VIDEO_PATH, video_key=f"observation.images.{camera}", **names).open("wb") as video:
                write_mp4(frames, FPS, video)
        episodes.append({"episode_index": index, "length": len(rows)})

    features = {f"observation.images.{camera}": {"dtype": "video", "shape": [180, 320, 3]} for camera in CAMERAS}
    features |= {key: {"dtype": "float32", "shape": [8]} for key in ("observation.state", "action")}
    info = {"codebase_version": "v2.0", "fps": FPS, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
    columns = {"joint_position": {"start": 0, "end": 7}, "gripper_position": {"start": 7, "end": 8}}
    tasks = [{"task_index": index, "task": prompt} for index, prompt in enumerate(PROMPTS)]
    new("meta/info.json").write_text(json.dumps(info | {"features": features}, indent=2))
    new("meta/modality.json").write_text(json.dumps({"state": columns, "action": columns}, indent=2))
    new("meta/tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    new("meta/episodes.jsonl").write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    print(f"wrote {len(episodes)} episodes to {arguments.folder}")


if __name__ == "__main__":
    main()
