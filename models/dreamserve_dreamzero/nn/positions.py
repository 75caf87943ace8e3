"""Rotary angles and timestep sinusoids: computed once, in float64, and kept on the device."""

from functools import partial

import torch
from torch import Tensor

from dreamserve_dreamzero.checkpoint.sizes import TransformerSizes
from dreamserve_dreamzero.sampling.solver import TIMESTEPS
from dreamserve_dreamzero.window import Window
from dreamserve_wan.layers import Rotary, angles, rotary_table, wants_pairs_apart


class Positions:
    def __init__(
        self, sizes: TransformerSizes, window: Window, horizon: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._window, self._horizon = window, horizon
        head = sizes.dim // sizes.heads
        side = 2 * (head // 6)
        extents = (window.max_context + window.chunk_frames, window.latent_size[0] // 2, window.latent_size[1] // 2)
        frame, row, column = torch.cartesian_prod(*map(torch.arange, extents)).T

        table = partial(rotary_table, apart=wants_pairs_apart(device))
        self._video = table(angles(frame, head - 2 * side), angles(row, side), angles(column, side)).to(device)
        self._line = table(angles(torch.arange(window.calls * horizon), head)).to(device)

        time, action_time = (angles(torch.tensor(TIMESTEPS), width) for width in (sizes.freq_dim, sizes.dim))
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
