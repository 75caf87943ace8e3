"""Datasets whose demonstrations are what NVIDIA's implementation answers, in lossless video."""

import numpy as np
import pytest

from tests.support.datasets import CAMERAS, LOSSLESS, evaluate, write_dataset
from tests.support.episodes import GRIPPER, JOINTS, LEFT, RIGHT, WRIST, episode

TOLERANCE = 1e-4
LANGUAGE = "annotation.language.language_instruction"


def as_rows(recorded, calls, cameras, state, offsets):
    """Each request's frames and state in the rows where a robot has them. Every other row has something else."""
    horizon = len(recorded.actions[0])
    steps = range(calls * horizon)
    frames = {key: [np.full((180, 320, 3), step, np.uint8) for step in steps] for key in cameras}
    poses = np.repeat([np.hstack([r[key] for key in state]) for r in recorded.requests[:calls]], horizon, axis=0)
    poses[np.array(steps) % horizon > 0] += 0.05
    for call, request in enumerate(recorded.requests[:calls]):
        for key in cameras:
            for offset, frame in zip(offsets, request[key], strict=True) if call else [(0, request[key])]:
                frames[key][call * horizon + offset] = frame
    return list(frames.values()), poses, np.concatenate(recorded.actions[:calls])


def droid_dataset(folder, name="chunks", calls=2, late_frames=0, late_state=0, late_actions=0, shift=0):
    """Laid out as DreamZero's DROID converter does it, with the gripper before the joints and columns between."""
    recorded = episode(name)
    frames, poses, actions = as_rows(recorded, calls, (LEFT, RIGHT, WRIST), (JOINTS, GRIPPER), (-23, -16, -8, 0))
    poses, actions = np.roll(poses, late_state, axis=0), np.roll(actions, late_actions, axis=0) + shift
    other = np.full((len(poses), 7), 9.0)
    rows = {key: clip[-late_frames:] + clip[:-late_frames] for key, clip in zip(CAMERAS, frames, strict=True)}
    rows["observation.state"] = np.hstack([other[:, :6], poses[:, 7:], poses[:, :7]])
    rows["action"] = np.hstack([other, other[:, :5], actions[:, 7:], other[:, :1], actions[:, :7], other])
    rows[LANGUAGE] = np.arange(len(poses)) // 24 + 1
    modality = {
        "state": {"gripper_position": {"start": 6, "end": 7}, "joint_position": {"start": 7, "end": 14}},
        "action": {"gripper_position": {"start": 12, "end": 13}, "joint_position": {"start": 14, "end": 21}},
        "video": {key.rpartition(".")[2]: {"original_key": key} for key in CAMERAS},
        "annotation": {LANGUAGE.removeprefix("annotation."): {}},
    }
    tasks = ["not provided", *(request["prompt"] for request in recorded.requests)]
    return write_dataset(folder, [rows], modality=modality, tasks=tasks, codec=LOSSLESS)


def test_the_recorded_actions_have_no_error_and_the_baselines_do(droid, tmp_path, chunks):
    figures = evaluate(droid_dataset(tmp_path, calls=3), droid.url)
    [server], baselines = figures["servers"], figures["baselines"]
    assert server["url"] == droid.url and list(server["mae"]) == droid.status()["robot"]["actions"]["columns"]
    assert np.max(list(server["mae_by_row"].values())) < TOLERANCE and max(server["mae"].values()) < TOLERANCE
    assert min(baselines["another_seed"]["mae"].values()) > 10 * TOLERANCE
    moved = [abs(chunks.actions[n] - np.append(r[JOINTS], r[GRIPPER])) for n, r in enumerate(chunks.requests[:3])]
    np.testing.assert_allclose(list(baselines["holding_still"]["mae"].values()), np.mean(moved, axis=(0, 1)))
    np.testing.assert_allclose(list(baselines["holding_still"]["mae_by_row"].values()), np.mean(moved, axis=0).T)


def test_a_shifted_joint_alone_shows_the_shift(droid, tmp_path):
    shift = 0.25 * np.eye(8)[3]
    [server] = evaluate(droid_dataset(tmp_path, shift=shift), droid.url)["servers"]
    np.testing.assert_allclose(list(server["mae"].values()), shift, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "late",
    [
        {"late_frames": 1},
        {"late_actions": 1},
        pytest.param({"late_frames": -1}, marks=pytest.mark.slow),
        pytest.param({"late_actions": -1}, marks=pytest.mark.slow),
        pytest.param({"late_state": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_frames_or_rows_that_are_one_step_off_show(droid, tmp_path, late):
    [server] = evaluate(droid_dataset(tmp_path, **late), droid.url)["servers"]
    assert max(server["mae"].values()) > 10 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chunks", "prompts"])
def test_across_windows_and_changes_of_task(droid, tmp_path, name):
    [server] = evaluate(droid_dataset(tmp_path, name, calls=5), droid.url)["servers"]
    assert np.max(list(server["mae_by_row"].values())) < TOLERANCE


@pytest.mark.slow
@pytest.mark.real_model
def test_a_fine_tune_beside_its_base_on_one_server(serve, tmp_path):
    server = serve(adapter=[f"mine={episode('lora').checkpoint}"])
    tuned, base = evaluate(droid_dataset(tmp_path, "lora"), server.url + "/adapters/mine", server.url)["servers"]
    assert max(tuned["mae"].values()) < TOLERANCE < min(base["mae"].values()) and tuned["settings"]["adapter"] == "mine"


@pytest.mark.slow
def test_a_robot_with_two_arms_and_its_task_as_text(serve, tmp_path):
    recorded = episode("yam")
    server = serve(recorded.checkpoint)
    robot = server.status()["robot"]
    cameras, state = ([key for key in recorded.requests[0] if key.startswith(kind)] for kind in ("video", "state"))
    frames, poses, actions = as_rows(recorded, 2, cameras, state, (-23, -16, -8, 0))
    edges = np.cumsum([0, *(len(recorded.requests[0][key]) for key in state)]).tolist()
    columns = {key[6:]: {"start": edges[n], "end": edges[n + 1]} for n, key in enumerate(state)}
    rows = {f"observation.images.{key[6:]}": clip for key, clip in zip(cameras, frames, strict=True)}
    rows |= {"observation.state": poses, "action": actions}
    rows["annotation.task"] = np.array([recorded.requests[0]["prompt"]] * len(poses))
    modality = {"state": columns, "action": columns, "annotation": {"task": {"original_key": "annotation.task"}}}
    write_dataset(tmp_path, [rows], "v2.1", int(robot["actions"]["fps"]), modality, codec=LOSSLESS)
    [figures] = evaluate(tmp_path, server.url)["servers"]
    assert len(figures["mae"]) == 14 and max(figures["mae"].values()) < TOLERANCE
