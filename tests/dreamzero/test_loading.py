"""A checkpoint that is not what its config says stops start-up, by name, before any weight is read."""

import json

import pytest
import torch

from dreamserve.errors import StartupError
from tests.support.checkpoints import (
    CONF,
    CONFIG,
    METADATA,
    copy_checkpoint,
    editing,
    editing_tensors,
    make_runner,
    needs_cpu_fp8,
    open_model,
    run_alone,
    transform,
)
from tests.support.episodes import CHECKPOINTS, DROID

KEY = "action_head.model.blocks.1.self_attn.k.weight"


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint("droid", tmp_path / "droid")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as error:
        open_model(folder, **settings)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    "name",
    [
        KEY,
        "action_head.model.action_decoder.layer1.W",
        "action_head.text_encoder.blocks.0.ffn.fc1.weight",
        "action_head.image_encoder.model.visual.transformer.0.mlp.0.weight",
        "action_head.vae.model.encoder.conv1.weight",
    ],
)
def test_a_missing_or_misshapen_tensor(folder, name):
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.zeros([size + 1 for size in tensors[name].shape])
    assert f"config: {name} has shape" in refusal(folder)
    with editing_tensors(folder) as tensors:
        del tensors[name]
    assert f"config: {name} is missing" in refusal(folder)


@pytest.mark.parametrize("layer", ["model.blocks.2.", "text_encoder.blocks.1.", "visual.transformer.2."])
def test_a_missing_last_layer_is_not_taken_for_a_shallower_network(folder, layer):
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if layer in name]:
            del tensors[name]
    if "visual" in layer:  # no config gives CLIP's depth, so only the index can tell
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": dict.fromkeys([*tensors, f"{layer}norm1.weight"], "model.safetensors")})
        )
    assert layer in refusal(folder)


def test_an_unexpected_tensor(folder):
    with editing_tensors(folder) as tensors:
        tensors["action_head.model.extra.weight"] = torch.zeros(3)
    assert "action_head.model.extra.weight is unexpected" in refusal(folder)


def test_a_truncated_or_absent_shard(folder):
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} of {folder} is truncated" in refusal(folder)
    shard.unlink()
    assert f"has no {shard.name}" in refusal(folder)


def test_an_index_cannot_point_outside_the_checkpoint(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {KEY: "../other.safetensors"}}))
    assert "outside" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "place", "key", "value"),
    [
        (CONFIG, lambda head: head, "tiled", True),
        (CONFIG, lambda head: head, "decouple_inference_noise", True),
        (CONFIG, lambda head: head, "num_frames", 32),
        (CONFIG, lambda head: head["diffusion_model_cfg"], "frame_seqlen", 880),
        (CONFIG, lambda head: head["diffusion_model_cfg"], "max_chunk_size", -1),
        (CONFIG, lambda head: head["diffusion_model_cfg"], "num_heads", 3),
        (CONFIG, lambda head: head["diffusion_model_cfg"], "sink_size", 1),
        (CONFIG, lambda head: head["vae_cfg"], "_target_", "os.system"),
        (CONF, lambda conf: conf, "relative_action_keys", None),
        (CONF, lambda conf: conf, "relative_action_per_horizon", True),
        (CONF, lambda conf: transform(conf, "DreamTransform"), "formalize_language", True),
        (CONF, lambda conf: transform(conf, "VideoResize"), "interpolation", "cubic"),
        (CONF, lambda conf: transform(conf, "VideoCrop"), "scale", "???"),
        (CONF, lambda conf: transform(conf, "VideoColorJitter"), "_target_", "groot.VideoNormalize"),
        (CONF, lambda conf: transform(conf, "StateActionTransform"), "target_rotations", {"state.x": "rotation_6d"}),
        (METADATA, lambda metadata: metadata["oxe_droid"]["statistics"]["action"]["joint_position"], "q99", [1.0]),
    ],
)
def test_an_unsupported_setting(folder, file, place, key, value):
    with editing(folder, file) as content:
        place(content)[key] = value
    message = refusal(folder)
    assert key in message and file in message


@pytest.mark.parametrize(
    ("size", "tokens", "cause"),
    [
        ((176, 320), 50, "with its target_video_height and target_video_width, training resizes to 176x320"),
        ((176, 320), 55, "no even latent size, so NVIDIA's inference crashes too"),
        ((160, 336), 50, "160x336, which gives no even"),
        ((180, 320), 50, "180x320, which gives no even"),
        ((None, None), 50, "without target_video_height and target_video_width, training resizes to 176x320"),
    ],
)
def test_a_size_that_does_not_divide_into_patches(tmp_path, size, tokens, cause):
    folder = copy_checkpoint("wan22", tmp_path / "wan22")
    with editing(folder, CONFIG) as head:
        head["target_video_height"], head["target_video_width"] = size
        head["diffusion_model_cfg"]["frame_seqlen"] = tokens
    message = refusal(folder)
    assert cause in message and "frame_seqlen" not in message


@pytest.mark.parametrize("file", [CONFIG, CONF, METADATA, "tokenizer/tokenizer.json"])
def test_a_broken_file(folder, file):
    (folder / file).write_text("{ [")
    assert file in refusal(folder)


@pytest.mark.parametrize("steps", ["4", "1,2,3", "0,16", "0,1,1", "fast"])
def test_a_bad_schedule(steps):
    assert "contains 0" in refusal(DROID, steps=steps)


def test_targets_are_labels_and_the_tokenizer_can_be_named(folder, chunks):
    for file in (CONFIG, CONF):
        (folder / file).write_text((folder / file).read_text().replace("dreamzero", "dreamvla"))
    (folder / "tokenizer/tokenizer.json").unlink()
    assert "--tokenizer" in refusal(folder)
    chunks.check(0, run_alone(make_runner(folder, tokenizer=DROID / "tokenizer"), chunks.requests[:1])[0])


@needs_cpu_fp8
@pytest.mark.slow
def test_the_identity_follows_the_bytes_and_the_precision_but_not_the_path(folder):
    def identity(model, **settings):
        return make_runner(model, **settings).model.identities[None]

    original = identity(DROID)
    with editing_tensors(folder):
        pass
    assert identity(folder, steps=5) == original
    with editing_tensors(folder) as tensors:
        tensors[KEY][0, 0] += 0.125
    others = [identity(DROID, dtype=dtype) for dtype in ("bfloat16", "fp8", "nvfp4")]
    assert len({original, identity(folder), *others}) == 5


@pytest.mark.parametrize(
    ("model", "settings", "identity"),
    [
        (DROID, {}, "22f5a669c8f2f3894659c3b3"),
        (DROID, {"dtype": "bfloat16"}, "9a2599c4879d1c7af2b92871"),
        (DROID, {"adapter": [f"a={CHECKPOINTS / 'droid-lora'}"]}, "3d0ad5469641d138a38d7330"),
        (CHECKPOINTS / "droid-lora", {"base": DROID}, "9e458b6478f9038cc99fe1b1"),
        (CHECKPOINTS / "wan22", {}, "4b6ef6d330768aea1dbdec4c"),
        (CHECKPOINTS / "agibot", {}, "152864b5ddea440a05bf23ee"),
        (CHECKPOINTS / "yam", {}, "ecf011f66a2787c1c519f562"),
        pytest.param(DROID, {"dtype": "fp8"}, "edd520540506f90da69a88e0", marks=needs_cpu_fp8),
    ],
)
def test_the_identities_in_released_journals_stay(model, settings, identity):
    *_, last = make_runner(model, **settings).model.identities.values()
    assert last.startswith(identity)
