"""A robot as the training configuration describes it."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from dreamserve.errors import StartupError
from dreamserve.robot import ActionField, Camera, Observation, Robot, StateField
from dreamserve_dreamzero.checkpoint.settings import Section, Settings
from dreamserve_dreamzero.checkpoint.sizes import TEXT_ROWS
from dreamserve_dreamzero.constants import PROMPT_TEMPLATES
from dreamserve_dreamzero.robot.canvas import FRAMES_PER_CALL, Layout, frame_offsets
from dreamserve_dreamzero.robot.normalization import MODES, Normalizer

log = logging.getLogger(__name__)

_READ = {"VideoCrop", "VideoResize", "StateActionTransform", "ConcatTransform", "DreamTransform"}
_NO_EFFECT_AT_INFERENCE = {
    *("VideoToTensor", "VideoToNumpy", "StateActionToTensor", "StateActionPerturbation", "StateActionDropout"),
    *("VideoColorJitter", "VideoGrayscale", "VideoRandomGrayscale", "VideoRandomPosterize", "VideoRandomErasing"),
    *("VideoRandomRotation", "VideoHorizontalFlip", "VideoFocusRect"),
}
# What DROID's clients send for the checkpoint's keys. They count exterior cameras from 0; openpi counts from 1.
_DROID_KEYS = {
    "video.exterior_image_1_left": "observation/exterior_image_0_left",
    "video.exterior_image_2_left": "observation/exterior_image_1_left",
    "video.wrist_image_left": "observation/wrist_image_left",
    "state.joint_position": "observation/joint_position",
    "state.gripper_position": "observation/gripper_position",
}
_OPENPI_NUMBERING = {
    "observation/exterior_image_1_left": "observation/exterior_image_0_left",
    "observation/exterior_image_2_left": "observation/exterior_image_1_left",
}


@dataclass(frozen=True)
class Embodiment:
    robot: Robot
    layout: Layout
    template: str
    state: tuple[Normalizer, ...]  # in the order of robot.state
    actions: tuple[Normalizer, ...]  # in the order of robot.actions
    relative: tuple[bool, ...]  # per action field: whether it is an offset from its state

    def raw_state(self, observation: Observation) -> np.ndarray:
        return np.concatenate([observation.state[field.key] for field in self.robot.state])

    def normalize_state(self, raw: np.ndarray, width: int) -> np.ndarray:
        """(columns,) in the robot's units -> (width,), padded with zeros."""
        parts = [n.forward(x) for n, x in zip(self.state, _split(raw, self.state), strict=True)]
        return np.pad(np.concatenate(parts), (0, width - len(raw))).astype(np.float32)

    def absolute_actions(self, normalized: np.ndarray, raw_state: np.ndarray) -> np.ndarray:
        """(horizon, the model's width) -> (horizon, columns) in the robot's units."""
        state = dict(zip((field.key for field in self.robot.state), _split(raw_state, self.state), strict=True))
        fields = zip(self.robot.actions, self.actions, self.relative, _split(normalized, self.actions), strict=True)
        columns = [
            normalizer.inverse(x) + (state[field.state_key] if relative and field.state_key else 0)
            for field, normalizer, relative, x in fields
        ]
        return np.concatenate(columns, axis=1).astype(np.float32)


def _split(columns: np.ndarray, normalizers: tuple[Normalizer, ...]) -> list[np.ndarray]:
    return np.split(columns, np.cumsum([n.width for n in normalizers]), axis=-1)[:-1]


def choose_embodiment(settings: Settings, wanted: str | None) -> str:
    offered = list(settings.metadata.values)
    if wanted in offered or (wanted is None and len(offered) == 1):
        return wanted or offered[0]
    problem = f"has no embodiment {wanted!r}" if wanted else "has several embodiments"
    raise StartupError(f"{settings.metadata.file} {problem}; choose with --embodiment from: {', '.join(offered)}")


def read_embodiment(settings: Settings, name: str, template: str | None) -> Embodiment:
    training, metadata = settings.training, settings.metadata[name]
    training.require(relative_action_per_horizon=False)
    transforms = _read_transforms(training["transforms"][name])
    order = _only(transforms, "ConcatTransform", training)
    _only(transforms, "DreamTransform", training).require(
        formalize_language=False, always_use_default_instruction=False, state_horizon=1, max_length=TEXT_ROWS
    )
    modes: dict[str, str] = {}
    for transform in transforms.get("StateActionTransform", []):
        transform.require(target_rotations={})
        applies_to = transform.get("apply_to", list)
        modes |= {k: mode for k, mode in transform.get("normalization_modes", dict, {}).items() if k in applies_to}

    views, state_keys, action_keys = (order.get(f"{kind}_concat_order", list) for kind in ("video", "state", "action"))
    if not (views and state_keys and action_keys):
        order.fail("video_concat_order", "and the state and action orders must each name a key")
    if len(views) > 3:
        log.warning("the canvas holds three views, so %s never reached the model and is not asked for", views[3:])
        views = views[:3]
    cameras = tuple(_read_camera(key, settings, metadata) for key in views)
    state = tuple(StateField(key, *_statistics(metadata, key, ("min", "max"))) for key in state_keys)
    action_normalizers = tuple(_read_normalizer(metadata, key, modes, training) for key in action_keys)

    state_widths = {field.key: field.width for field in state}
    offsets = []
    if training.get("relative_action", bool, False):
        # Without a list, training makes up its own, and NVIDIA's server then sends offsets as if they were positions.
        if "relative_action_keys" not in training:
            training.fail(
                "relative_action_keys", "is not set, though relative_action is; list the keys trained as offsets"
            )
        offsets = training.get("relative_action_keys", list)
    actions = []
    for key, normalizer in zip(action_keys, action_normalizers, strict=True):
        short = key.removeprefix("action.")
        state_key = f"state.{short}" if state_widths.get(f"state.{short}") == normalizer.width else None
        if short in offsets and state_key is None:
            training.fail("relative_action_keys", f"has {short}, but there is no state.{short} of the same width")
        actions.append(ActionField(short, normalizer.width, state_key))

    language = Section(training.get("modality_configs", dict, {}).get(name, {}).get("language", {}), training.file)
    horizon = settings.head.count("action_horizon")
    robot = Robot(
        name=name,
        cameras=cameras,
        state=state,
        actions=tuple(actions),
        horizon=horizon,
        fps=metadata["modalities"]["video"][views[0].removeprefix("video.")].get("fps", float),
        frames=FRAMES_PER_CALL,
        action_space=_action_space(actions[0].name),
        prompt_aliases=(*language.get("modality_keys", list, []), "annotation.*"),
        frame_offsets=frame_offsets(horizon),
        may_overlap=True,  # the history holds frames and no actions, so it assumes nothing about what was played
    )
    return Embodiment(
        robot=_with_droid_keys(robot) if name == "oxe_droid" else robot,
        layout=_read_layout(transforms, cameras, name, training),
        template=_choose_template(name, template),
        state=tuple(_read_normalizer(metadata, key, modes, training) for key in state_keys),
        actions=action_normalizers,
        relative=tuple(field.name in offsets for field in actions),
    )


def _read_transforms(composed: Section) -> dict[str, list[Section]]:
    transforms: dict[str, list[Section]] = {}
    listed = Section(dict(enumerate(composed.get("transforms", list))), composed.file, composed.prefix)  # type: ignore[arg-type]
    for index in listed.values:
        transform = listed[index]
        if transform.target not in _READ | _NO_EFFECT_AT_INFERENCE:
            transform.fail("_target_", f"names {transform.target}, which is not supported")
        if transform.target == "VideoCrop" and "VideoResize" in transforms:
            transform.fail("_target_", "crops after a resize, which is not supported")
        transforms.setdefault(transform.target, []).append(transform)
    return transforms


def _only(transforms: dict[str, list[Section]], kind: str, training: Section) -> Section:
    found = transforms.get(kind, [])
    if len(found) != 1:
        training.fail("transforms", f"has {len(found)} of {kind}; expected one")
    return found[0]


def _read_camera(key: str, settings: Settings, metadata: Section) -> Camera:
    """Training took frames at the metadata's size. NVIDIA's server takes them at the target size, where one is set."""
    video, target = metadata["modalities"]["video"][key.removeprefix("video.")], settings.target_size
    if target and "resolution" not in video:
        return Camera(key, *target)
    match video.get("resolution", list):
        case [int(width), int(height)] if width > 0 and height > 0:
            return Camera(key, height, width, other_sizes=(target,) if target and target != (height, width) else ())
    video.fail("resolution", "is not [width, height]")


def _read_layout(
    transforms: dict[str, list[Section]], cameras: tuple[Camera, ...], name: str, training: Section
) -> Layout:
    def applied_to_all(kind: str) -> Section:
        transform = _only(transforms, kind, training)
        transform.require(backend="torchvision")
        if not {camera.key for camera in cameras} <= set(transform.get("apply_to", list)):
            transform.fail("apply_to", "leaves out a camera, which is not supported")
        return transform

    resize = applied_to_all("VideoResize")
    resize.require(interpolation="linear", antialias=True)
    return Layout(
        views=len(cameras),
        crop=applied_to_all("VideoCrop").get("scale", float) if "VideoCrop" in transforms else 1.0,
        view_height=resize.count("height"),
        view_width=resize.count("width"),
        wide_wrist=name == "oxe_droid" and len(cameras) == 3,
    )


def _statistics(metadata: Section, key: str, names: tuple[str, str]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    kind, _, short = key.partition(".")
    shape = metadata["modalities"][kind][short].get("shape", list)
    section = metadata["statistics"][kind][short]

    def read(name: str) -> tuple[float, ...]:
        values = section.get(name, list)
        if [len(values)] != shape or not all(type(v) in (int, float) and np.isfinite(v) for v in values):
            section.fail(name, f"is not a list of finite numbers of shape {shape}")
        return tuple(map(float, values))

    return read(names[0]), read(names[1])


def _read_normalizer(metadata: Section, key: str, modes: dict[str, str], training: Section) -> Normalizer:
    mode = modes.get(key, "none")
    if mode not in MODES or (mode == "scale" and key.startswith("action.")):
        training.fail("normalization_modes", f"gives {key} the mode {mode!r}, which is not supported")
    return Normalizer(mode, _statistics(metadata, key, MODES[mode]))


def _action_space(first_action: str) -> str:
    """In the handshake's vocabulary where the name allows it, else the name itself."""
    return "joint_position" if "joint_pos" in first_action else first_action


def _choose_template(name: str, given: str | None) -> str:
    template = given or PROMPT_TEMPLATES.get(name)
    if template is None:
        raise StartupError(
            f"no prompt template is known for the embodiment {name!r}; set prompt_template to the sentence that "
            "training wrapped each instruction in, with {task} in the instruction's place"
        )
    if "{task}" not in template:
        raise StartupError("prompt_template has no {task}, so the robot's prompt would be ignored")
    return template


def _with_droid_keys(robot: Robot) -> Robot:
    if [camera.key for camera in robot.cameras] != list(_DROID_KEYS)[:3]:
        return robot  # another robot, trained under DROID's tag
    cameras = tuple(
        # Training drops one exterior view at times, so the model accepts a black one.
        replace(camera, key=_DROID_KEYS[camera.key], aliases=(camera.key,), optional=view == 1)
        for view, camera in enumerate(robot.cameras)
    )
    state = tuple(
        replace(s, key=_DROID_KEYS[s.key], aliases=(s.key,)) if s.key in _DROID_KEYS else s for s in robot.state
    )
    actions = tuple(replace(a, state_key=_DROID_KEYS.get(a.state_key or "", a.state_key)) for a in robot.actions)
    return replace(robot, cameras=cameras, state=state, actions=actions, renumbering=_OPENPI_NUMBERING)
