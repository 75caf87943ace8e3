"""A session's keys and values, where they lie in the pool.

A contiguous lease is read as rows of (token, branch), so each branch's history is one strided tensor that grows at its
end. A pass writes its own keys and values after it, and attends to the whole with one call of an unmasked kernel.
"""

from dataclasses import dataclass

from torch import Tensor

from dreamserve.policy import Lease


@dataclass(frozen=True)
class History:
    lease: Lease
    held: int  # guidance branches in the lease
    rows: slice  # those of this pass
    tokens: int  # committed, in each branch

    @property
    def branches(self) -> int:
        return len(range(self.held)[self.rows])

    def with_room(self, layer: int, room: int) -> tuple[Tensor, Tensor]:
        """The keys and the values, (branches, tokens + room, width). What is written in the room stays if it fits."""
        return self._with_room(self.lease.keys[layer], room), self._with_room(self.lease.values[layer], room)

    def _with_room(self, pool: Tensor, room: int) -> Tensor:
        length, width = self.tokens + room, pool.shape[-1]
        if self.held * length <= (len(self.lease.blocks) + self.lease.scratch_blocks) * pool.shape[1]:
            return by_branch(pool, self.held, length)[self.rows]
        # The pool is full. A copy has the same strides, so it gets the same kernels and gives the same bits.
        copy = by_branch(pool.new_empty(self.held * length, width), self.held, length)[self.rows]
        copy[:, : self.tokens] = by_branch(pool, self.held, self.tokens)[self.rows]
        return copy


def by_branch(blocks: Tensor, branches: int, tokens: int) -> Tensor:
    """The first rows of contiguous blocks, as a view of (branches, tokens, width)."""
    width = blocks.shape[-1]
    return blocks.as_strided((branches, tokens, width), (width, branches * width, 1))
