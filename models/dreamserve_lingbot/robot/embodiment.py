"""A robot's cameras, chunks and actions, as training treated them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dreamserve.policy import View
from dreamserve.robot import ActionField, Camera, CommitShape, Robot
from dreamserve_wan.section import Section

PICTURES_PER_FRAME = 4
STRIDE = 16  # pixels per latent
MAX_CHUNKS = 1000  # a rebuild replays them all


@dataclass(frozen=True)
class Embodiment:
    name: str
    tiles: tuple[View, ...]  # each camera's place in the picture that the latents stand for
    frames: int  # latent frames in a chunk
    actions_per_frame: int
    cached_chunks: int
    channels: tuple[int, ...]  # the model's action channel for each column on the wire
    low: tuple[float, ...]  # the quantiles, for each of the model's channels
    high: tuple[float, ...]
    video_shift: float
    action_shift: float

    @cached_property
    def robot(self) -> Robot:
        return Robot(
            name=self.name,
            cameras=tuple(Camera(tile.camera, tile.height, tile.width, any_size=True) for tile in self.tiles),
            state=(),
            # Only by number: a fine-tune may put anything in any channel, as libero does with its gripper.
            actions=tuple(
                ActionField(f"channel_{c}", 1, low=(self.low[c],), high=(self.high[c],)) for c in self.channels
            ),
            horizon=self.action_tokens,
            fps=0,
            dialect="lingbot",
            commits=CommitShape(self.frames, PICTURES_PER_FRAME, MAX_CHUNKS),
        )

    @property
    def size(self) -> tuple[int, int]:
        return max(tile.top + tile.height for tile in self.tiles), max(tile.left + tile.width for tile in self.tiles)

    @property
    def latent_size(self) -> tuple[int, int]:
        return self.size[0] // STRIDE, self.size[1] // STRIDE

    @property
    def video_tokens(self) -> int:
        return self.frames * math.prod(self.latent_size) // 4

    @property
    def action_tokens(self) -> int:
        return self.frames * self.actions_per_frame

    @property
    def chunk_tokens(self) -> int:
        return self.video_tokens + self.action_tokens

    def moves_like(self, other: "Embodiment") -> bool:
        """Whether the same weights fit both. The cameras' names, the cache's length and the sampling may differ."""
        shapes = [
            ([replace(tile, camera="") for tile in one.tiles], one.frames, one.actions_per_frame, one.channels)
            for one in (self, other)
        ]
        return shapes[0] == shapes[1] and np.allclose(self._ranges, other._ranges, atol=1e-3)

    def normalize(self, executed: np.ndarray) -> np.ndarray:
        """(horizon, columns) -> (horizon, the model's channels) float32: not clamped, and 0 in the unused channels."""
        low, span = self._ranges
        normalized = np.zeros((len(executed), len(self.low)), np.float32)
        normalized[:, self.channels] = (executed - low) / span * 2 - 1
        return normalized

    def denormalize(self, normalized: np.ndarray) -> np.ndarray:
        low, span = self._ranges
        return (normalized[:, self.channels] + 1) / 2 * span + low

    @cached_property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array([self.low, self.high], np.float32)[:, self.channels]
        return low, high - low + np.float32(1e-6)


def read_embodiment(name: str, settings: Section, action_dim: int) -> Embodiment:
    """Nothing that changes the actions has a default, since a wrong value would run without any error."""
    settings.require(action_dim=action_dim, action_norm_method="quantiles")
    channels = settings.get("used_action_channel_ids", list)
    if not channels or not all(type(c) is int and 0 <= c < action_dim and channels.count(c) == 1 for c in channels):
        settings.fail(
            "used_action_channel_ids", f"is {channels!r:.80}; expected distinct numbers from 0 to {action_dim - 1}"
        )
    low, high = (_numbers(settings["norm_stat"], key, action_dim) for key in ("q01", "q99"))
    if reversed_channels := [channel for channel in channels if low[channel] > high[channel]]:
        settings.fail("norm_stat", f"has q01 above q99 in channel {reversed_channels[0]}")
    if blank := [channel for channel in channels if low[channel] == high[channel] == 0]:
        settings.fail(
            "norm_stat",
            f"has q01 and q99 of 0 in channel {blank[0]}, which used_action_channel_ids lists; expected each quantile "
            "at the place of its channel, with zeros only in the unused ones",
        )
    if (window := settings.count("attn_window")) < 2:
        settings.fail("attn_window", "is 1; expected 2 or more")
    for key in ("snr_shift", "action_snr_shift"):
        if not 0 < settings.get(key, float) < math.inf:
            settings.fail(key, f"is {settings.get(key, float)}; expected a number above 0")
    return Embodiment(
        name,
        _read_tiles(settings),
        frames=settings.count("frame_chunk_size"),
        actions_per_frame=settings.count("action_per_frame"),
        cached_chunks=window // 2,
        channels=tuple(channels),
        low=low,
        high=high,
        video_shift=settings.get("snr_shift", float),
        action_shift=settings.get("action_snr_shift", float),
    )


def _numbers(section: Section, key: str, count: int) -> tuple[float, ...]:
    values = section.get(key, list)
    if len(values) != count:
        section.fail(key, f"has {len(values)} values; expected {count}, one for each of the model's channels")
    if wrong := [value for value in values if type(value) not in (int, float) or not math.isfinite(value)]:
        section.fail(key, f"holds {wrong[0]!r:.80}; expected finite numbers")
    return tuple(map(float, values))


def _read_tiles(settings: Section) -> tuple[View, ...]:
    keys, height, width = settings.get("obs_cam_keys", list), settings.count("height"), settings.count("width")
    if not keys or not all(isinstance(key, str) and keys.count(key) == 1 for key in keys):
        settings.fail("obs_cam_keys", f"is {keys!r:.80}; expected a list of distinct names")
    match layout := settings.get("env_type", str):
        case "none":
            tiles = [View(key, index * width, 0, width, height) for index, key in enumerate(keys)]
        case "robotwin_tshape" if len(keys) == 3:
            wrists = [View(key, index * width // 2, 0, width // 2, height // 2) for index, key in enumerate(keys[1:])]
            tiles = [View(keys[0], 0, height // 2, width, height), *wrists]
        case _:
            settings.fail("env_type", f"is {layout!r:.80}; expected 'none', or 'robotwin_tshape' with three cameras")
    size = max(tile.top + tile.height for tile in tiles), max(tile.left + tile.width for tile in tiles)
    halved = 2 if layout == "robotwin_tshape" else 1
    for key, side, whole in zip(("height", "width"), (height, width), size, strict=True):
        if side % (halved * STRIDE) or whole % (2 * STRIDE):
            settings.fail(
                key,
                f"is {side}; expected a multiple of {halved * STRIDE} that makes all the cameras together ({whole}) a "
                f"multiple of {2 * STRIDE}",
            )
    return tuple(tiles)
