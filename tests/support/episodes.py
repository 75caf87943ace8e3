"""Recorded episodes: requests, and the actions that NVIDIA's implementation gives for them."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
CHECKPOINTS = DATA / "checkpoints"
DROID = CHECKPOINTS / "droid"
REFERENCE = Path(os.environ.get("DREAMSERVE_REFERENCE", ROOT.parent / "shared" / "reference"))
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="DREAMSERVE_REFERENCE names no folder")

LEFT, RIGHT, WRIST = (f"observation/{view}_left" for view in ("exterior_image_0", "exterior_image_1", "wrist_image"))
JOINTS, GRIPPER = "observation/joint_position", "observation/gripper_position"


@cache
def drawn_frame(camera, index):
    """A moving, textured picture in integer arithmetic, so that it is the same on every machine."""
    y, x, channel = np.ogrid[:180, :320, :3]
    stripes = (x * (camera + 1) + y * (channel + 1) + index * 29 * (channel + camera + 1)) % 256
    picture = 20 + stripes * 3 // 8
    for shape in range(3):
        row = (37 * shape + 53 * camera + index * (11 + 6 * shape)) % 180
        column = (101 * shape + 71 * camera + index * (23 + 10 * shape)) % 320
        inside = (y - row) ** 2 + (x - column) ** 2 < (35 + 12 * shape) ** 2
        picture = np.where(inside, np.where(channel == (shape + index) % 3, 220, 10), picture)
    grain = (x * 7919 + y * 104729 + channel * 1299709 + index * 31) ** 2 % 1000003 % 29
    return (picture + grain).astype(np.uint8)


def filmed_frame(camera, index):
    """Real DROID footage, stored as differences along each row."""
    with np.load(REFERENCE / "footage" / "frames.npz") as frames:
        return np.cumsum(frames[f"{camera}-{index}"], axis=1, dtype=np.uint8)


@dataclass(frozen=True)
class Episode:
    checkpoint: Path
    steps: str
    tolerance: float
    requests: list
    actions: list
    context_frames: list

    def error(self, call, actions):
        actions = np.asarray(actions)
        if actions.shape != self.actions[call].shape or not np.isfinite(actions).all():
            return float("inf")
        return float(np.abs(actions - self.actions[call]).max())

    def check(self, call, reply):
        """Assert that a reply, or bare actions, are the recorded ones. Returns the reply."""
        error = self.error(call, reply["actions"] if isinstance(reply, dict) else reply)
        assert error <= self.tolerance, f"call {call} is off by {error}"
        return reply

    def play(self, robot, calls=None, **keys):
        """Send the calls, check each reply, and return what each said of its history."""
        calls = range(len(self.requests)) if calls is None else calls
        return [self.check(call, robot.ask(self.requests[call] | keys))["session"]["history"] for call in calls]


@cache
def episode(name):
    folder, frame = (REFERENCE, filmed_frame) if name == "footage" else (DATA, drawn_frame)
    record = json.loads((folder / "episodes" / f"{name}.json").read_text(encoding="utf-8"))
    requests = []
    for call in record["calls"]:
        request = {key: np.array(value) for key, value in call["state"].items()}
        for camera, key in enumerate(record["cameras"]):
            frames = np.stack([frame(camera, index)[: record["rows"]] for index in call["frames"]])
            request[key] = frames[0] if len(frames) == 1 else frames
        requests.append(request | {"prompt": call["prompt"]})
    return Episode(
        folder / "checkpoints" / record["checkpoint"],
        record["schedule"].removeprefix("fixed-"),
        record["tolerance"],
        requests,
        [np.array(call["actions"]) for call in record["calls"]],
        [call["context_frames"] for call in record["calls"]],
    )
