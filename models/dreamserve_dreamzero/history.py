"""A session's committed keys and values, where they lie in the pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dreamserve.policy import Lease


@dataclass(frozen=True)
class History:
    """Blocks are addressed as views by Python integers: no index tensor to upload, and no 32-bit offset to overflow."""

    lease: Lease
    blocks: Sequence[Sequence[int]]  # per branch of this pass, per frame
    frames: int  # how many are committed

    @property
    def branches(self) -> int:
        return len(self.blocks)

    def followed_by(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The committed keys and values with this pass's, (B, T, D), after them."""

        def join(pool: Tensor, new: Tensor) -> Tensor:
            parts = []
            for blocks, tail in zip(self.blocks, new, strict=True):
                parts += [*(pool[block] for block in blocks[: self.frames]), tail]
            return torch.cat(parts).unflatten(0, (self.branches, -1))

        return join(self.lease.keys[layer], keys), join(self.lease.values[layer], values)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store (B, whole frames of tokens, D) after the committed frames."""
        for pool, new in ((self.lease.keys[layer], keys), (self.lease.values[layer], values)):
            for blocks, tokens in zip(self.blocks, new, strict=True):
                for offset, frame in enumerate(tokens.split(pool.shape[1])):
                    pool[blocks[self.frames + offset]].copy_(frame)
