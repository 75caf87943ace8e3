"""Datasets in LeRobot's format, and `dreamserve eval` on them."""

import json
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dreamserve import cli
from tests.support.episodes import DATA, ROOT

WRITTEN_BY_LEROBOT = DATA / "lerobot"
ECHO = ROOT / "examples" / "echo_family"
CAMERAS = [f"observation.images.{view}_left" for view in ("exterior_image_1", "exterior_image_2", "wrist_image")]
DROID_COLUMNS = {"joint_position": {"start": 0, "end": 7}, "gripper_position": {"start": 7, "end": 8}}
LOSSLESS = ("libx264rgb", "rgb24", {"qp": "0", "preset": "ultrafast"})
# Frames that are stored in another order than they are shown, and few to seek to.
H264 = ("libx264", "yuv420p", {"preset": "superfast", "x264-params": "bframes=3:b-adapt=0:keyint=25:scenecut=0"})
_PATHS = {
    False: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    True: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def numbered_frame(camera, episode, row):
    """Sixteen bars, which outlast any codec."""
    bits = (camera << 10 | episode << 7 | row) >> np.arange(16) & 1
    bars = np.repeat(bits, 8)[None, :, None] * np.array([160, 200, 120]) + 30
    return np.broadcast_to(bars, (72, 128, 3)).astype(np.uint8)


def read_number(frame):
    number = int((frame[36, 4::8, 1] > 128) @ (1 << np.arange(16)))
    return number >> 10, number >> 7 & 7, number & 127


def pose(episode, row):
    return np.array([0, -0.6, 0, -1.5, 0, 1, 0, 0.5]) + 0.3 * np.sin(row / 11 + episode + np.arange(8))


def droid_episode(index, rows=26):
    poses = np.array([pose(index, row) for row in range(rows + 1)])
    frames = {key: [numbered_frame(view, index, row) for row in range(rows)] for view, key in enumerate(CAMERAS)}
    return frames | {"observation.state": poses[:-1], "action": poses[1:]}


def echo_episode(index, rows=20):
    """For the robot of examples/echo_family, which takes no time."""
    poses = np.array([pose(index, row)[[0, 2]] for row in range(rows + 1)])
    return {"camera": [np.zeros((48, 64, 3), np.uint8)] * rows, "joints": poses[:-1], "action.joints": poses[1:]}


def install_echo(folder):
    """Returns the folders to put on Python's path."""
    (info := folder / "echo_family-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echo_family\nVersion: 0\n")
    [architecture] = json.loads((ECHO / "checkpoint" / "config.json").read_text())["architectures"]
    (info / "entry_points.txt").write_text(f"[dreamserve.families]\n{architecture} = echo_family:EchoPolicy\n")
    return [str(folder), str(ECHO)]


def write_video(path, frames, fps, codec=H264):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec[0], fps, codec[2] | {"threads": "1"})
        stream.pix_fmt, (stream.height, stream.width) = codec[1], frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_dataset(folder, episodes, version="v2.0", fps=15, modality=None, tasks=("a task",), codec=H264, per_file=2):
    """An episode maps each feature to an array, or to a list of frames. In v3.0, `per_file` episodes share a file."""

    def new(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    shared, listed = version == "v3.0", []
    (data_path, video_path), per_file = _PATHS[shared], per_file if shared else 1
    cameras = [key for key, values in episodes[0].items() if isinstance(values, list)]
    for file, first in enumerate(range(0, len(episodes), per_file)):
        tables, frames = [], {key: [] for key in cameras}
        place = {"chunk_index": file // 2, "file_index": file % 2}
        for index, episode in enumerate(episodes[first : first + per_file], first):
            columns = {key: values.tolist() for key, values in episode.items() if key not in cameras}
            rows = len(next(iter(columns.values())))
            usual = {"timestamp": np.arange(rows) / fps, "episode_index": [index] * rows, "task_index": [0] * rows}
            tables.append(pa.table(usual | columns))
            listed.append({"episode_index": index, "length": rows} | {f"data/{k}": v for k, v in place.items()})
            for key in cameras:
                start = len(frames[key]) / fps
                frames[key] += episode[key]
                where = place | {"from_timestamp": start, "to_timestamp": len(frames[key]) / fps}
                listed[-1] |= {f"videos/{key}/{name}": value for name, value in where.items()}
        names = place | {"episode_index": first, "episode_chunk": first // 2}
        pq.write_table(pa.concat_tables(tables), new(data_path.format(**names)), row_group_size=37)
        for key in cameras:
            write_video(folder / video_path.format(video_key=key, **names), frames[key], fps, codec)
        if shared:
            episodes_file = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet".format(**place)
            pq.write_table(pa.Table.from_pylist(listed[first:]), new(episodes_file))

    named = [{"task_index": index, "task": task} for index, task in enumerate(tasks)]
    if shared:
        pq.write_table(pa.Table.from_pylist(named), new("meta/tasks.parquet"))
    else:
        for name, lines in (("episodes", listed), ("tasks", named)):
            new(f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    features = {
        key: {"dtype": "video" if key in cameras else values.dtype.name, "shape": list(np.shape(values[0])) or [1]}
        for key, values in episodes[0].items()
    }
    info = {"codebase_version": version, "fps": fps, "chunks_size": 2, "features": features}
    new("meta/info.json").write_text(json.dumps(info | {"data_path": data_path, "video_path": video_path}))
    if modality:
        new("meta/modality.json").write_text(json.dumps(modality))
    return folder


def write_droid(folder, episodes, **options):
    modality = {"state": DROID_COLUMNS, "action": DROID_COLUMNS}
    return write_dataset(folder, episodes, **{"modality": modality} | options)


def write_echo(folder, count=3, **options):
    return write_dataset(folder, [echo_episode(index, 20 + index) for index in range(count)], fps=10, **options)


def evaluate(*words):
    """The command, in this process. Returns what it writes to --json."""
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        arguments = cli._parser().parse_args(["eval", "--json", str(figures), *map(str, words)])
        assert arguments.run(arguments) == 0
        return json.loads(figures.read_text())


def steps_run(server):
    return sum(server.status()["steps"].values())
