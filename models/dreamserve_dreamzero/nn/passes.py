"""The transformer's passes within one call, which share a context and a lease."""

from collections.abc import Callable

import torch
from torch import Tensor

from dreamserve.policy import Lease
from dreamserve_dreamzero.nn.positions import Positions
from dreamserve_dreamzero.nn.transformer import Context, Transformer
from dreamserve_dreamzero.sampling.guidance import Guidance
from dreamserve_wan.history import History


class Passes:
    def __init__(
        self,
        transformer: Transformer,
        positions: Positions,
        guidance: Guidance,
        lease: Lease,
        context: list[Context],
        condition: Tensor | None,
    ) -> None:
        self._transformer, self._positions, self._guidance, self._lease = transformer, positions, guidance, lease
        self._context = context
        self._times = transformer.embed_times(positions.time_sinusoids)
        self._condition = None
        if condition is not None:
            mask = condition.new_zeros(4, *condition.shape[1:])
            mask[:, 0].fill_(1)
            self._condition = torch.cat([mask, condition])

    def commit(self, latents: Tensor, start: int) -> None:
        """Keep the keys and values of clean frames, (C, frames, h, w), from position `start`."""
        tokens = self._embed(latents, start)
        rotary = self._positions.commit(start, latents.shape[1])
        _, clean = self._times[-1]
        for rows in self._guidance.batches:
            self._lease.yield_point()
            self._transformer.forward(tokens, clean, rotary, *self._branches(rows, start), commit=True)

    def predictor(self, start: int, state: Tensor) -> Callable[[int, Tensor, Tensor, slice], tuple[Tensor, Tensor]]:
        """The flows of a chunk that follows `start` committed frames, as the sampler asks for them."""
        transformer, robot = self._transformer, self._transformer.robot
        rotary = self._positions.denoise(start)

        def predict(step: int, latents: Tensor, actions: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            self._lease.yield_point()
            embedding, time = self._times[step]
            video = self._embed(latents.to(state.dtype), start)
            motion = robot.embed(actions.to(state.dtype), self._positions.action_sinusoids[step], state)
            x = transformer(torch.cat([video, motion]), time, rotary, *self._branches(rows, start))
            video_flow = transformer.video_flow(x[:, : len(video)], embedding, latents.shape[2:])
            return video_flow, robot.action_decoder(x[:, len(video) : -1])

        return predict

    def _embed(self, latents: Tensor, start: int) -> Tensor:
        if self._condition is not None:
            frames = latents.shape[1]
            start = min(start, self._condition.shape[1] - frames)
            latents = torch.cat([latents, self._condition[:, start : start + frames]])
        return self._transformer.embed_video(latents)

    def _branches(self, rows: slice, committed: int) -> tuple[list[Context], History]:
        history = History(self._lease, len(self._guidance.held), rows, committed * self._lease.keys[0].shape[1])
        return [context.of(rows) for context in self._context], history
