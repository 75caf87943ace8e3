"""DreamZero for DROID on random weights, with no download: a small one to try, and the released shape to time."""

from typing import Any

from dreamserve.policy import ModelOptions, Policy
from dreamserve_dreamzero.checkpoint.settings import Settings
from dreamserve_dreamzero.checkpoint.sizes import ImageSizes, Sizes, TransformerSizes
from dreamserve_dreamzero.checkpoint.spec import ModelSpec, Variant
from dreamserve_dreamzero.nn.network import outline
from dreamserve_dreamzero.policy import DreamZeroPolicy
from dreamserve_dreamzero.robot.embodiment import read_embodiment
from dreamserve_dreamzero.window import read_window
from dreamserve_wan.prompts import word_hasher
from dreamserve_wan.section import Section
from dreamserve_wan.sizes import TextSizes, VaeSizes
from dreamserve_wan.tensors import random_tensors

# A Franka's joint limits, in radians.
_LIMITS = {
    "joint_position": ([-2.9, -1.8, -2.9, -3.1, -2.9, 0.0, -2.9], [2.9, 1.8, 2.9, -0.1, 2.9, 3.8, 2.9]),
    "gripper_position": ([0.0], [1.0]),
}
# Untrained outputs are close to unit noise, so with this scale it would take 20 deviations to move 0.01 rad.
_ACTION_SCALE = 0.0005


class UntrainedPolicy(DreamZeroPolicy):
    trained = False
    supports = DreamZeroPolicy.supports - {"tokenizer", "embodiment", "prompt_template", "layout", "base", "adapters"}


def demo(options: ModelOptions) -> Policy:
    sizes = Sizes(
        TransformerSizes(64, 160, 2, 2, in_channels=36, out_channels=16, freq_dim=256, eps=1e-6, robot_hidden=48),
        TextSizes(vocab=1024, dim=32, attention_dim=32, ffn_dim=48, heads=2, layers=2),
        ImageSizes(dim=80, ffn_dim=80, layers=2),
        VaeSizes(dim=4, decoder_dim=4),
    )
    return _untrained(sizes, 48, 80, options)


def random_14b(options: ModelOptions) -> Policy:
    transformer = TransformerSizes(5120, 13824, 40, 40, in_channels=36, out_channels=16, freq_dim=256, eps=1e-6)
    return _untrained(Sizes(transformer, TextSizes(), ImageSizes(), VaeSizes()), 176, 320, options)


def _untrained(sizes: Sizes, view_height: int, view_width: int, options: ModelOptions) -> Policy:
    sizes = sizes.cut(options.layers) if options.layers else sizes
    settings = _droid_settings(view_height, view_width)
    embodiment = read_embodiment(settings, "oxe_droid", None)
    variant = Variant(embodiment, read_window(settings, sizes, embodiment))
    tensors = random_tensors(outline(sizes).shapes)
    return UntrainedPolicy(ModelSpec(sizes, tensors, (), {None: variant}, word_hasher(sizes.text.vocab)), options)


def _droid_settings(view_height: int, view_width: int) -> Settings:
    """What a DROID checkpoint's files would say, but for statistics that keep the arm where it is."""
    views = ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]
    cameras = [f"video.{view}" for view in views]
    state, actions = ([f"{kind}.{key}" for key in _LIMITS] for kind in ("state", "action"))
    head = {
        "num_frames": 33,
        "num_frame_per_block": 2,
        "action_horizon": 24,
        "vae_cfg": {"_target_": "WanVideoVAE"},
        "diffusion_model_cfg": {"max_chunk_size": 4, "frame_seqlen": view_height // 8 * (view_width // 8)},
    }
    config = {"action_head_cfg": {"config": head}}
    modes = dict.fromkeys(state + actions, "min_max")
    orders = {"video_concat_order": cameras, "state_concat_order": state, "action_concat_order": actions}
    transforms = [
        {"_target_": "VideoCrop", "apply_to": cameras, "scale": 0.95},
        {"_target_": "VideoResize", "apply_to": cameras, "height": view_height, "width": view_width},
        {"_target_": "StateActionTransform", "apply_to": list(modes), "normalization_modes": modes},
        {"_target_": "ConcatTransform", **orders},
        {"_target_": "DreamTransform"},
    ]
    training = {
        "transforms": {"oxe_droid": {"transforms": transforms}},
        "relative_action": True,
        "relative_action_keys": list(_LIMITS),
    }
    shapes = {key: {"shape": [len(low)]} for key, (low, _) in _LIMITS.items()}
    video = {view: {"resolution": [320, 180], "fps": 15} for view in views}
    statistics: dict[str, Any] = {"state": {}, "action": {}}
    for key, (low, high) in _LIMITS.items():
        statistics["state"][key] = {"min": low, "max": high}
        statistics["action"][key] = {"min": [-_ACTION_SCALE] * len(low), "max": [_ACTION_SCALE] * len(low)}
    metadata = {"modalities": {"state": shapes, "action": shapes, "video": video}, "statistics": statistics}
    return Settings(*(Section(values, "built-in") for values in (config, training, {"oxe_droid": metadata})))
