"""A robot's cameras, and how training joined their views. That is in its code, and no checkpoint file records it."""

import logging

from pydantic import PositiveInt

from dreamserve.errors import StartupError
from dreamserve.robot import Camera
from dreamserve_dreamzero.checkpoint.settings import Settings
from dreamserve_dreamzero.constants import PROMPT_TEMPLATES, RLINF_TAGS
from dreamserve_dreamzero.robot.canvas import Layout
from dreamserve_dreamzero.robot.transforms import Transforms
from dreamserve_wan.section import Section
from dreamserve_wan.sizes import VaeSizes

log = logging.getLogger(__name__)

_GRID_VIEWS = 3


def read_cameras(settings: Settings, name: str, given: str | None) -> tuple[tuple[Camera, ...], Layout]:
    """`given` is the layout that the user named."""
    transforms = Transforms(settings.training, name)
    keys, layout = transforms.keys("video"), _choose_layout(settings, name, given)
    keys, left_out = keys[: layout.views], keys[layout.views :]
    if left_out:
        log.warning("the grid holds three views, so %s never reached the model and is not asked for", left_out)
    for transform in (*transforms.all("VideoCrop"), *transforms.all("VideoResize")):
        if not set(keys) <= set(transform.get("apply_to", list)):
            transform.fail("apply_to", "leaves out a camera, which is not supported")
    return tuple(_read_camera(key, settings, settings.metadata[name]) for key in keys), layout


def known_layout(settings: Settings, name: str) -> str | None:
    """By the robot's tag, unless the number of cameras shows that another robot has borrowed it."""
    views = len(Transforms(settings.training, name).keys("video"))
    if name in RLINF_TAGS:
        return "row" if views == 2 else None
    return "grid" if name in PROMPT_TEMPLATES and views >= _GRID_VIEWS else None


def layout_is_a_guess(settings: Settings, name: str) -> bool:
    layouts = _layouts(settings, name)
    return layouts["row"].views > 1 and len(_fitting(settings, layouts)) > 1 and not known_layout(settings, name)


def _choose_layout(settings: Settings, name: str, given: str | None) -> Layout:
    layouts = _layouts(settings, name)
    if given and given not in layouts:
        raise StartupError(f"--layout is {given!r}; expected grid or row")
    fitting = _fitting(settings, layouts)  # if none does, the window's check says why
    if given and fitting and given not in fitting:
        raise StartupError(
            f"--layout {given} makes {_tokens(settings, layouts[given])} tokens a frame, but frame_seqlen in "
            f"{settings.head.file} is {settings.frame_tokens}, which a {fitting[0]} makes; leave --layout out"
        )
    if len(fitting) == 1:
        return layouts[fitting[0]]
    if not given and layout_is_a_guess(settings, name):
        raise StartupError(
            f"{name}: no checkpoint file says how training joined the cameras' views, and a wrong layout gives wrong "
            "actions; give --layout grid for the 2x2 grid of NVIDIA's code, or --layout row for views side by side"
        )
    return layouts[given or known_layout(settings, name) or "grid"]


def _layouts(settings: Settings, name: str) -> dict[str, Layout]:
    transforms = Transforms(settings.training, name)
    views, resize, crop = len(transforms.keys("video")), transforms.only("VideoResize"), 1.0
    resize.require(backend="torchvision", interpolation="linear", antialias=True)
    if transforms.all("VideoCrop"):
        transforms.only("VideoCrop").require(backend="torchvision")
        crop = transforms.only("VideoCrop").get("scale", float)
    view = (crop, resize.count("height"), resize.count("width"))
    return {
        "grid": Layout(min(views, _GRID_VIEWS), *view, wide_wrist=name == "oxe_droid" and views >= _GRID_VIEWS),
        "row": Layout(views, *view, wide_wrist=False, row=True),
    }


def _fitting(settings: Settings, layouts: dict[str, Layout]) -> list[str]:
    return [kind for kind, layout in layouts.items() if _tokens(settings, layout) == settings.frame_tokens]


def _tokens(settings: Settings, layout: Layout) -> int:
    """A resize to a target size makes this the same for every layout."""
    (height, width), patch = settings.target_size or layout.size, 2 * VaeSizes(settings.wan22).stride
    return (height // patch) * (width // patch)


def _read_camera(key: str, settings: Settings, metadata: Section) -> Camera:
    """Training took frames at the metadata's size. NVIDIA's server takes them at the target size, where one is set."""
    video, target = metadata["modalities"]["video"][key.removeprefix("video.")], settings.target_size
    if target and "resolution" not in video:
        return Camera(key, *target)
    width, height = video.get("resolution", tuple[PositiveInt, PositiveInt])
    return Camera(key, height, width, other_sizes=(target,) if target and target != (height, width) else ())
