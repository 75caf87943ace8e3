"""Checkpoints that LeRobot and Next Forcing save."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dreamserve.errors import StartupError
from dreamserve_client import RemotePolicy
from tests.lingbot.test_loading import fine_tune
from tests.support.checkpoints import open_model
from tests.support.lingbot import SMALL, TINY, TOLERANCE, drawn_picture, sliding

SAVED = TINY.parent / "lerobot"
KEYS = ["observation.images.image", "observation.images.image2"]
POST, PRE = "policy_postprocessor.json", "policy_preprocessor.json"


@contextmanager
def editing(file):
    yield (content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


@pytest.fixture
def saves(tmp_path):
    """With the weights put back, which are the small checkpoint's, and the paths that they have here."""
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    tensors = load_file(next(fine_tune(tmp_path / "plain").glob("transformer/*.safetensors")))
    for name in ("released", "tuned"):
        save_file(
            {f"transformer.{key}": t.float() for key, t in tensors.items()}, tmp_path / name / "model.safetensors"
        )
    for file in tmp_path.glob("*/config.json"):
        with editing(file) as config:
            config["wan_pretrained_path"] = str(TINY)
    with editing(tmp_path / "peft/adapter_config.json") as config:
        config["base_model_name_or_path"] = str(tmp_path / "released")
    return tmp_path


@pytest.mark.parametrize("name", ["released", "tuned", "peft"])
def test_the_actions_are_lerobots_own(serve, saves, name):
    """LeRobot mirrored the pictures for all three, though the fine-tunes were trained on them as they came."""
    aliases, side = ([], 1) if name == "released" else (["observation.images.front"], -1)
    with RemotePolicy(serve(saves / name, kv_blocks=200).url) as policy:
        for step, expected in enumerate(json.loads((SAVED / "actions.json").read_text())[name]):
            seen = {key: drawn_picture(view, step, 64, 64)[:, ::side] for view, key in enumerate(KEYS)}
            assert np.abs(policy.select_action(seen | {"prompt": "wave"}) - expected).max() <= TOLERANCE, step
        assert step == 59 and policy.robot["inputs"][KEYS[0]]["aliases"] == aliases


def test_raw_actions_are_judged_by_the_datasets_range(saves):
    embodiment = open_model(saves / "tuned").embodiment
    statistics = load_file(next(saves.glob("tuned/policy_post*.safetensors")))
    assert embodiment.low[:7] == (-1,) * 7 and embodiment.high[:7] == (1,) * 7
    np.testing.assert_array_equal(embodiment.robot.action_ranges, [statistics["action.min"], statistics["action.max"]])


def test_a_released_robot_is_known_by_its_settings_and_takes_upstreams_names_too(saves):
    with editing(saves / "released/config.json") as config:
        config |= {"height": 128, "width": 128}
    own, upstreams = (open_model(saves / "released", embodiment=name).embodiment for name in (None, "libero"))
    assert (own.name, own.fps, own.action_names[-1], own.mirrored) == ("libero", 20, "gripper", True)
    assert upstreams.tiles[0].camera == "observation.images.agentview_rgb" and not upstreams.mirrored
    with pytest.raises(StartupError, match="names its own robot, and --embodiment robotwin is another"):
        open_model(saves / "released", embodiment="robotwin")
    with pytest.raises(StartupError, match="is for no robot"):
        open_model((saves / "released").rename(saves / "lingbot_va_base"))


def test_a_file_adds_the_rate_and_the_names(saves):
    (saves / "arm.yaml").write_text("fps: 30\naction_names: [a, b, c, d, e, f, gripper]\n")
    robot = open_model(saves / "tuned", embodiment=saves / "arm.yaml").robots[None]
    assert (robot.name, robot.fps, robot.action_columns[0]) == ("arm", 30, "a")


@pytest.mark.parametrize(
    ("file", "key", "base"),
    [("config.json", "wan_pretrained_path", TINY), ("adapter_config.json", "base_model_name_or_path", "released")],
)
def test_a_path_of_the_trainers_machine_is_replaced_by_base(saves, file, key, base):
    with editing(saves / "peft" / file) as config:
        config[key] = "/home/trainer/gone"
    with pytest.raises(StartupError, match=f"{key} was not found.*--base"):
        open_model(saves / "peft")
    assert open_model(saves / "peft", base=saves / base).spec.deltas


def norm_map(pipeline):
    return next(step["config"]["norm_map"] for step in pipeline["steps"] if "norm_map" in step["config"])


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", lambda c: c.update(max_sequence_length=226), "max_sequence_length is 226"),
        ("config.json", lambda c: c.update(used_action_channel_ids=[0, 1]), "each with the 2 numbers"),
        (POST, lambda p: norm_map(p).update(ACTION="QUANTILES"), "scaled as MEAN_STD.*undoes QUANTILES"),
        (PRE, lambda p: norm_map(p).update(VISUAL="MEAN_STD"), "VISUAL is 'MEAN_STD'"),
        (PRE, lambda p: p["steps"].append({"registry_name": "relative_actions_processor"}), "relative_actions"),
        *(
            ("adapter_config.json", lambda c, change=change: c.update(change), next(iter(change)))
            for change in (
                {"peft_type": "IA3"},
                {"use_dora": True},
                {"arrow_config": {"top_k": 3}},
                {"rank_pattern": {"to_q": 4}},
                {"bias": "all"},
                {"init_lora_weights": "pissa"},
            )
        ),
        ("adapter_config.json", lambda c: c.update(r=4), "the LoRA's rank is 4"),
    ],
)
def test_what_would_change_the_actions_is_refused(saves, file, change, words):
    with editing(saves / "peft" / file) as content:
        change(content)
    with pytest.raises(StartupError, match=words):
        open_model(saves / "peft")


@pytest.mark.parametrize(("mode", "ends"), [("MIN_MAX", ("min", "max")), ("QUANTILE10", ("q10", "q90"))])
def test_the_other_scalings(saves, mode, ends):
    for file in (PRE, POST):
        with editing(saves / "tuned" / file) as pipeline:
            norm_map(pipeline)["ACTION"] = mode
    embodiment = open_model(saves / "tuned").embodiment
    statistics = load_file(next(saves.glob("tuned/policy_post*.safetensors")))
    assert [embodiment.low[:7], embodiment.high[:7]] == [tuple(statistics[f"action.{end}"].tolist()) for end in ends]


def test_next_forcings_layers_for_training_are_passed_over(serve, tmp_path):
    names = ("mcp_hidden_fuser.0.weight", "mcp_input_projections.0.bias", "mcp_blocks.0.0.attn1.norm_k.weight")
    fine_tune(tmp_path, lambda tensors: tensors.update({name: torch.ones(64) for name in names}))
    with editing(tmp_path / "transformer/config.json") as config:
        config |= {"enable_mcp": True, "num_mcp_depths": 3}
    sliding().play(serve(tmp_path, base=TINY, embodiment=SMALL).robot().ask, range(2))
