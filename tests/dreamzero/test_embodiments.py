"""Robots come from the checkpoint. The expected values follow NVIDIA's Normalizer and DreamTransform."""

import subprocess
import sys

import numpy as np
import pytest

from dreamserve.errors import StartupError
from dreamserve_dreamzero.constants import PROMPT_TEMPLATES
from dreamserve_dreamzero.robot.canvas import frame_offsets
from dreamserve_dreamzero.robot.normalization import Normalizer
from tests.support.checkpoints import (
    CONF,
    CONFIG,
    METADATA,
    copy_checkpoint,
    editing,
    make_runner,
    open_model,
    prepare,
    run_alone,
    transform,
)
from tests.support.episodes import CHECKPOINTS, ROOT, episode

FIRST, SECOND = (0.0, 0.0, 3.0), (4.0, 4.0, 3.0)  # the last column has no range


@pytest.mark.parametrize(
    ("mode", "second", "forward", "inverse"),
    [
        ("q99", SECOND, [-0.5, 1, 0.75], [4, 22, 3]),
        ("min_max", SECOND, [-0.5, 1, 0], [4, 22, 3]),
        ("mean_std", (4.0, 4.0, 0.0), [0.25, 2.5, 0.75], [4, 40, 3]),
        ("none", SECOND, [1, 10, 0.75], [1, 10, 0.75]),
    ],
)
def test_normalization(mode, second, forward, inverse):
    normalizer, x = Normalizer(mode, (FIRST, second)), np.array([1, 10, 0.75], np.float32)
    assert normalizer.forward(x).tolist() == forward
    assert normalizer.inverse(x).tolist() == inverse


def test_scale_and_binary():
    assert Normalizer("scale", ((-8.0, 0.0), (4.0, 0.0))).forward(np.array([2.0, 5.0])).tolist() == [0.25, 0]
    binary, x = Normalizer("binary", (FIRST, SECOND)), np.array([0.5, 0.51, np.nan])
    assert binary.forward(x[:2]).tolist() == [0, 1]
    np.testing.assert_array_equal(binary.inverse(x), [0, 1, np.nan])


def test_the_modes_are_read_from_the_checkpoint(tmp_path, chunks):
    folder = copy_checkpoint("droid", tmp_path / "droid")
    with editing(folder, CONF) as conf:
        transform(conf, "StateActionTransform", 0)["normalization_modes"]["state.joint_position"] = "min_max"
        modes = {"action.joint_position": "mean_std", "action.gripper_position": "binary"}
        transform(conf, "StateActionTransform", 1)["normalization_modes"] = modes
    with editing(folder, METADATA) as metadata:  # statistics under which the new modes equal the recorded q99
        state, action = (metadata["oxe_droid"]["statistics"][kind]["joint_position"] for kind in ("state", "action"))
        low, high = np.array(action["q01"]), np.array(action["q99"])
        state.update(min=state["q01"], max=state["q99"], q01=[0] * 7, q99=[0] * 7)
        action.update(mean=((low + high) / 2).tolist(), std=((high - low) / 2).tolist(), q01=[0] * 7, q99=[0] * 7)
    (actions,) = run_alone(make_runner(folder), chunks.requests[:1])
    recorded = chunks.actions[0]
    np.testing.assert_allclose(actions[:, :7], recorded[:, :7], atol=chunks.tolerance)
    np.testing.assert_array_equal(actions[:, 7], recorded[:, 7] / 0.99 * 2 - 1 > 0.5)
    assert set(actions[:, 7]) == {0, 1}


def test_a_single_view_is_the_canvas(tmp_path):
    folder = copy_checkpoint("yam", tmp_path / "yam")
    with editing(folder, CONF) as conf:
        del transform(conf, "ConcatTransform")["video_concat_order"][1:]
    with editing(folder, CONFIG) as head:
        head["diffusion_model_cfg"]["frame_seqlen"] = 6
    requests, runner = episode("yam").requests[:2], make_runner(folder)
    in_the_grid = prepare(open_model(CHECKPOINTS / "yam"), requests[1]).inputs["canvases"]
    np.testing.assert_array_equal(prepare(runner.policy, requests[1]).inputs["canvases"], in_the_grid[..., :32, :48])
    assert [actions.shape for actions in run_alone(runner, requests)] == [(24, 14)] * 2


def rename(text):
    return text.replace("yam", "kestrel").replace("left_", "port_").replace("top_camera", "mast")


@pytest.fixture
def kestrel(tmp_path):
    """YAM under names that the code has never heard of."""
    folder = copy_checkpoint("yam", tmp_path / "kestrel")
    for file in (CONF, METADATA):
        (folder / file).write_text(rename((folder / file).read_text()))
    return folder


def test_a_new_robot_needs_a_template(kestrel):
    with pytest.raises(StartupError, match="no prompt template is known for the embodiment 'kestrel'"):
        open_model(kestrel)
    with pytest.raises(StartupError, match=r"no \{task\}"):
        open_model(kestrel, prompt_template="A robot moves")


@pytest.mark.slow
def test_a_new_robot_is_served_described_and_validated(serve, kestrel):
    server, recorded = serve(kestrel, prompt_template=PROMPT_TEMPLATES["yam"]), episode("yam")
    requests = [{rename(key): value for key, value in request.items()} for request in recorded.requests]
    robot = server.robot()
    for call in range(3):
        recorded.check(call, robot.ask(requests[call]))

    described = server.status()["robot"]
    assert described["inputs"].keys() == requests[0].keys()
    assert described["inputs"]["state.port_joint_pos"]["shape"] == [6]
    assert described["inputs"]["video.mast-images-rgb"]["shape"] == [180, 320, 3]
    assert described["actions"]["columns"][5:8] == ["port_joint_pos[5]", "port_gripper_pos", "right_joint_pos[0]"]
    for key in requests[0]:
        assert f"{key!r} is missing" in server.robot().refused(requests[0] | {key: None})
    assert "6 numbers" in server.robot().refused(requests[0] | {"state.port_joint_pos": np.zeros(7)})
    assert "range" in server.robot().refused(requests[0] | {"state.port_joint_pos": np.full(6, 90.0)})

    command = [sys.executable, ROOT / "examples/any_robot_client.py", server.url]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in printed.splitlines()[1:]] == described["actions"]["columns"]


def test_several_embodiments_are_listed_until_one_is_chosen(tmp_path):
    folder, other = copy_checkpoint("yam", tmp_path / "both"), copy_checkpoint("droid", tmp_path / "droid")
    with editing(folder, CONF) as conf, editing(other, CONF) as droid_conf:
        conf["transforms"] |= droid_conf["transforms"] | {"unused": {"transforms": "???"}}
    with editing(folder, METADATA) as metadata, editing(other, METADATA) as droid_metadata:
        metadata |= droid_metadata
    for settings in ({}, {"embodiment": "agibot"}):
        with pytest.raises(StartupError, match="--embodiment from: yam, oxe_droid"):
            open_model(folder, **settings)
    recorded = episode("yam")
    recorded.check(0, run_alone(make_runner(folder, embodiment="yam"), recorded.requests[:1])[0])
    assert len(open_model(folder, embodiment="oxe_droid").robots[None].action_columns) == 8


def test_a_relative_action_without_its_state_is_refused(tmp_path):
    folder = copy_checkpoint("agibot", tmp_path / "agibot")
    with editing(folder, CONF) as conf:
        conf["relative_action_keys"].append("robot_velocity")
    with pytest.raises(StartupError, match=r"no state\.robot_velocity"):
        open_model(folder)


@pytest.mark.parametrize(("name", "offsets"), [("droid", [-23, -16, -8, 0]), ("agibot", [-47, -32, -16, 0])])
def test_a_robot_says_which_frames_to_send(name, offsets):
    described = open_model(CHECKPOINTS / name).robots[None].describe()
    assert (described["frame_offsets"], described["may_overlap"]) == (offsets, True)


def test_the_frames_span_the_last_chunk_at_any_horizon():
    for horizon in range(1, 65):
        offsets = frame_offsets(horizon)
        assert (offsets[0], offsets[-1], len(offsets)) == (1 - horizon, 0, min(horizon, 4))
