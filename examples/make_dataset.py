"""Writes a small made-up dataset in LeRobot's format, to try `dreamserve eval` on: a drawn DROID arm that reaches."""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

from dreamserve.video import write_mp4

FPS = 15
HOME = np.array([0.0, -0.63, 0.0, -1.5, 0.0, 1.0, 0.0])
CAMERAS = ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]
BLOCKS = {"red": "#d64541", "green": "#2e9e5b", "blue": "#3b6fd4"}
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def reach(random: np.random.Generator) -> np.ndarray:
    """(rows, 8): seven joints go out to the block and on to the bowl, and the gripper closes between the two."""
    time = np.linspace(0, 1, random.integers(60, 96))[:, None]
    out, on = (np.sin(np.clip((time - start) / 0.45, 0, 1) * np.pi / 2) ** 2 for start in (0, 0.55))
    joints = HOME + out * random.uniform(-0.6, 0.6, 7) + on * random.uniform(-0.5, 0.5, 7)
    return np.hstack([joints, np.clip((time - 0.45) / 0.1, 0, 1)]).astype(np.float32)


def draw(view: int, pose: np.ndarray, grasp: np.ndarray, colour: str) -> np.ndarray:
    def links(joints: np.ndarray) -> np.ndarray:
        angles = np.cumsum(joints[1:6:2] * 0.6 + [1.5, -0.5, -1.3])
        points = np.cumsum([[0, 0], *(np.stack([np.cos(angles), -np.sin(angles)], 1) * [[80], [70], [25]])], axis=0)
        return points * [-1 if view == 1 else 1, 1]

    arm = links(pose)
    block = arm[-1] if pose[7] == 1 else links(grasp)[-1]
    zoom, origin = (3, [160, 100] - 3 * arm[-1]) if view == 2 else (1, [230 if view == 1 else 90, 150])
    arm, block = arm * zoom + origin, block * zoom + origin
    pen = ImageDraw.Draw(picture := Image.new("RGB", (320, 180), "#dfe3e8"))
    pen.rectangle([0, origin[1], 320, max(origin[1], 180)], "#b89b72")
    pen.line([*arm.flat], "#56606e", 9 * zoom, joint="curve")
    pen.rectangle([*(block - 7 * zoom), *(block + 7 * zoom)], colour)
    return np.asarray(picture)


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
        poses, task = reach(np.random.default_rng(index)), index % len(BLOCKS)
        state, rows = poses[:-1], np.arange(len(poses) - 1)
        names = {"episode_index": index, "episode_chunk": index // 1000}
        table = {"observation.state": list(state), "action": list(poses[1:]), "timestamp": rows / FPS}
        pq.write_table(pa.table(table | {"task_index": np.full(len(rows), task)}), new(DATA_PATH, **names))
        for view, camera in enumerate(CAMERAS):
            frames = (draw(view, pose, poses[len(poses) // 2], list(BLOCKS.values())[task]) for pose in state)
            with new(VIDEO_PATH, video_key=f"observation.images.{camera}", **names).open("wb") as video:
                write_mp4(frames, FPS, video)
        episodes.append({"episode_index": index, "length": len(rows)})

    features = {f"observation.images.{camera}": {"dtype": "video", "shape": [180, 320, 3]} for camera in CAMERAS}
    features |= {key: {"dtype": "float32", "shape": [8]} for key in ("observation.state", "action")}
    info = {"codebase_version": "v2.0", "fps": FPS, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
    columns = {"joint_position": {"start": 0, "end": 7}, "gripper_position": {"start": 7, "end": 8}}
    tasks = [{"task_index": index, "task": f"put the {name} block in the bowl"} for index, name in enumerate(BLOCKS)]
    new("meta/info.json").write_text(json.dumps(info | {"features": features}, indent=2))
    new("meta/modality.json").write_text(json.dumps({"state": columns, "action": columns}, indent=2))
    new("meta/tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    new("meta/episodes.jsonl").write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    print(f"wrote {len(episodes)} episodes to {arguments.folder}")


if __name__ == "__main__":
    main()
