"""Checkpoints that NVIDIA's trainer did not write, served with the manual's conf.yaml."""

import json
import re
import shutil

import numpy as np
import pytest

from dreamserve.errors import StartupError
from tests.support.checkpoints import (
    CONF,
    CONFIG,
    METADATA,
    copy_checkpoint,
    editing,
    editing_tensors,
    make_runner,
    open_model,
    prepare,
    run_alone,
)
from tests.support.episodes import DROID, ROOT, episode

HEADING = "Without conf.yaml"


def conf_in_the_manual(tag):
    section = (ROOT / "docs/fine-tunes.md").read_text().split(f"## {HEADING}\n")[1].split("\n## ")[0]
    (block,) = [block for block in re.findall(r"```yaml\n(.*?)```", section, re.DOTALL) if f"{tag}:" in block]
    return block


def add_to_config(folder, **values):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | values))


@pytest.fixture
def wan22(tmp_path):
    return copy_checkpoint("wan22", tmp_path / "wan22")


def save_as_rlinf(folder, tag, horizon):
    """What RLinf's converter and its metadata script write for a 5B recipe, at a3816b5."""

    def statistics(width):
        ends = {"min": -1.0, "max": 1.0, "mean": 0.0, "std": 0.5, "q01": -0.9, "q99": 0.9}
        return {name: [value] * width for name, value in ends.items()}

    def modality(width):
        return {"absolute": True, "rotation_type": None, "shape": [width], "continuous": True}

    video = {view: {"resolution": [256, 256], "channels": 3, "fps": 10.0} for view in ("image", "wrist_image")}
    metadata = {
        "statistics": {"state": {"state": statistics(8)}, "action": {"actions": statistics(7)}},
        "modalities": {"video": video, "state": {"state": modality(8)}, "action": {"actions": modality(7)}},
        "embodiment_tag": tag,
    }
    (folder / METADATA).write_text(json.dumps({tag: metadata}))
    (folder / CONF).unlink()
    with editing(folder, CONFIG) as head:
        head["action_horizon"] = head["diffusion_model_cfg"]["num_action_per_block"] = horizon
    relative = {"relative_action": False, "relative_action_per_horizon": False, "relative_action_keys": []}
    add_to_config(folder, model_type="dreamzero", embodiment_tag=tag, **relative)
    with editing_tensors(folder) as tensors:  # float32, and no tensor without an axis
        tensors.update({name: tensor.float().reshape(tensor.shape or 1) for name, tensor in tensors.items()})


def test_the_error_leads_to_a_conf_that_gives_the_recorded_actions(wan22):
    (wan22 / CONF).unlink()
    with pytest.raises(StartupError, match=f'has no {CONF}.*docs/fine-tunes.md.*"{HEADING}"'):
        open_model(wan22)
    (wan22 / CONF).write_text(conf_in_the_manual("oxe_droid"))
    recorded = episode("wan22-native")
    for call, actions in enumerate(run_alone(make_runner(wan22), recorded.requests[:2])):
        recorded.check(call, actions)


def test_missing_statistics_are_named_first(wan22):
    (wan22 / METADATA).unlink()
    with pytest.raises(StartupError, match=f"has no {METADATA}.*trained with.*wrong actions$"):
        open_model(wan22)
    (wan22 / CONF).unlink()
    with pytest.raises(StartupError, match=f"has no {METADATA}.*no {CONF} either.*{HEADING}"):
        open_model(wan22)


@pytest.mark.parametrize(("tag", "horizon"), [("libero_sim", 16), ("franka_pnp", 12)])
def test_an_rlinf_save_needs_only_the_manuals_conf(wan22, caplog, tag, horizon):
    save_as_rlinf(wan22, tag, horizon)
    (wan22 / CONF).write_text(conf_in_the_manual("libero_sim").replace("libero_sim", tag))
    runner = make_runner(wan22)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert runner.policy.spec.variants[None].embodiment.template == (
        "A multi-view video shows that a robot {task} The video is split into two horizontal views: the left view "
        "shows the exterior camera and the right view shows the wrist camera. The robot {task}"
    )
    exterior, wrist = (np.full((256, 256, 3), level, np.uint8) for level in (60, 200))
    request = {"video.image": exterior, "video.wrist_image": wrist, "state.state": np.zeros(8), "annotation.task": "go"}
    (canvas,) = prepare(runner.policy, request).inputs["canvases"]
    np.testing.assert_allclose(canvas.transpose(1, 2, 0).astype(int), np.hstack([exterior, wrist]), atol=1)
    assert run_alone(runner, [request])[0].shape == (horizon, 7)


def test_a_conf_that_rlinf_copied_from_its_base_is_not_trusted(wan22):
    save_as_rlinf(wan22, "libero_sim", 16)
    shutil.copy(DROID / CONF, wan22 / CONF)
    with pytest.raises(StartupError, match=f"transforms.libero_sim is missing.*{HEADING}"):
        open_model(wan22)
    (wan22 / CONF).write_text("model: {_target_: VLA}\n" + conf_in_the_manual("libero_sim"))
    with pytest.raises(StartupError, match=f"was copied from the model that RLinf started with.*{HEADING}"):
        open_model(wan22)


@pytest.mark.parametrize(("in_conf", "trained"), [(True, True), (False, False), (True, False), (False, True)])
def test_offsets_must_be_those_that_rlinf_trained(wan22, in_conf, trained):
    add_to_config(wan22, embodiment_tag="oxe_droid", relative_action=trained, relative_action_keys=["joint_position"])
    with editing(wan22, CONF) as conf:
        conf["relative_action"] = in_conf
    if in_conf == trained:
        assert open_model(wan22).spec.variants[None].embodiment.relative == (trained, False)
    else:
        with pytest.raises(StartupError, match=r"relative_action .* but config\.json says that RLinf trained"):
            open_model(wan22)


@pytest.mark.parametrize("key", ["relative_action_per_horizon", "always_use_default_instruction"])
def test_an_unsupported_setting_of_rlinfs(wan22, key):
    add_to_config(wan22, embodiment_tag="oxe_droid", **{key: True})
    with pytest.raises(StartupError, match=f"config.json: {key} is True"):
        open_model(wan22)
