"""The pool's tensors."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from dreamserve.policy import Footprint, Lease, Placement
from dreamserve.runner.blocks import Moves


class KVCache:
    """One K and one V tensor per layer: a single tensor would be past 32-bit indexing at the released size."""

    def __init__(self, footprint: Footprint, placement: Placement, blocks: int) -> None:
        shape = (blocks, footprint.block_tokens, footprint.width)
        # Zeros, so that the memory is really taken now and not when the pool first fills.
        self.keys, self.values = (
            [torch.zeros(shape, dtype=placement.dtype, device=placement.device) for _ in range(footprint.layers)]
            for _ in range(2)
        )
        self._scratch_blocks = footprint.scratch_blocks
        # Per block, its part of each tensor.
        self._parts = list(zip(*self.keys, *self.values, strict=True)) if footprint.contiguous else []

    def lease(self, blocks: Sequence[int], filled: bool, scratch_blocks: int | None = None) -> Lease:
        """Without `scratch_blocks`, the rest of the pool is taken to be free."""
        if scratch_blocks is None:
            scratch_blocks = self._scratch_blocks if len(blocks) + self._scratch_blocks <= len(self.keys[0]) else 0
        return Lease(self.keys, self.values, blocks, filled, lambda _: nullcontext(), scratch_blocks=scratch_blocks)

    @torch.inference_mode()
    def move(self, moves: Moves) -> None:
        for source, target in moves:
            torch._foreach_copy_(self._parts[target], self._parts[source])

    @torch.inference_mode()
    def fill(self, blocks: range, value: float) -> None:
        for tensor in (*self.keys, *self.values):
            tensor[blocks.start : blocks.stop].fill_(value)
