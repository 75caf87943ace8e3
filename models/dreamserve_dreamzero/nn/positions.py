"""Rotary angles and timestep sinusoids: computed once, in float64, and kept on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from dreamserve_dreamzero.checkpoint.sizes import TransformerSizes
from dreamserve_dreamzero.sampling.solver import TIMESTEPS
from dreamserve_dreamzero.window import Window


class Rotary(NamedTuple):
    cos: Tensor  # (T, 1, head width) float32, each angle twice
    sin: Tensor  # the same, negated for the first of each pair


def _angles(positions: Tensor, width: int) -> Tensor:
    """(n,) -> (n, width / 2)."""
    frequencies = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.outer(positions.double(), frequencies)


class Positions:
    def __init__(
        self, sizes: TransformerSizes, window: Window, horizon: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._window, self._horizon = window, horizon
        head = sizes.dim // sizes.heads
        side = 2 * (head // 6)
        extents = (window.max_context + window.chunk_frames, window.latent_size[0] // 2, window.latent_size[1] // 2)
        frame, row, column = torch.cartesian_prod(*map(torch.arange, extents)).T

        def table(*angles: Tensor) -> Tensor:
            """(2, n, 1, head width): cosines, then signed sines."""
            joined = torch.cat(angles, -1)
            cos, sin = joined.cos(), joined.sin()
            pairs = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)])
            return pairs.flatten(2)[:, :, None].float().to(device)

        self._video = table(_angles(frame, head - 2 * side), _angles(row, side), _angles(column, side))
        self._line = table(_angles(torch.arange(window.calls * horizon), head))

        time, action_time = (_angles(torch.tensor(TIMESTEPS), width) for width in (sizes.freq_dim, sizes.dim))
        self.time_sinusoids = torch.cat([time.cos(), time.sin()], -1).to(dtype).to(device)
        self.action_sinusoids = torch.cat([action_time.sin(), action_time.cos()], -1).to(dtype).to(device)

    def commit(self, start: int, frames: int) -> Rotary:
        return Rotary(*self._frames(start, frames).contiguous())

    def denoise(self, start: int) -> Rotary:
        """For a chunk of video from frame `start`, its actions and the state."""
        call = (start - 1) // self._window.chunk_frames
        actions = self._line[:, call * self._horizon : (call + 1) * self._horizon]
        state = self._line[:, call : call + 1]
        return Rotary(*torch.cat([self._frames(start, self._window.chunk_frames), actions, state], 1))

    def _frames(self, start: int, frames: int) -> Tensor:
        tokens = self._window.frame_tokens
        return self._video[:, start * tokens : (start + frames) * tokens]
