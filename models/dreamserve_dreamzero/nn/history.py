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
            past = self.frames * pool.shape[1]
            joined = new.new_empty(self.branches, past + new.shape[1], new.shape[2])
            # Apart from `new`, whose rows are strided: `cat` is at its fastest when all its inputs are contiguous.
            for row, blocks in zip(joined, self.blocks, strict=True):
                torch.cat([pool[block] for block in blocks[: self.frames]], out=row[:past])
            joined[:, past:].copy_(new)
            return joined

        if not self.frames:
            return keys, values
        return join(self.lease.keys[layer], keys), join(self.lease.values[layer], values)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store (B, whole frames of tokens, D) after the committed frames."""
        for pool, new in ((self.lease.keys[layer], keys), (self.lease.values[layer], values)):
            for blocks, tokens in zip(self.blocks, new, strict=True):
                for offset, frame in enumerate(tokens.split(pool.shape[1])):
                    pool[blocks[self.frames + offset]].copy_(frame)
