"""Who holds which block of the pool. Plain integers: the tensors are in kv_cache.py."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import index

from dreamserve.errors import StepError, one_line
from dreamserve.policy import Arrays, BlockNeed, Policy, Request
from dreamserve.runner.eviction import Turn, victims

Moves = Sequence[tuple[int, int]]  # copies from one block to another, to be made in order
_REMEMBERED_TURNS = 4096  # besides those of the holders


def block_need(policy: Policy, journal: Arrays, request: Request, ranks: int) -> BlockNeed:
    """`Policy.blocks`, with a family's mistake as the failure of one step."""
    try:
        need = policy.blocks(journal, request, ranks)
        if not (0 <= index(need.reused) <= index(need.total) and 0 <= index(need.kept) <= need.total):
            raise ValueError(f"{need} reuses or keeps more blocks than it holds")
    except Exception as error:
        raise StepError(f"the model could not count the step's blocks: {one_line(error)}") from error
    return need


@dataclass
class _Holding:
    blocks: list[int]
    tag: str | None  # of the journal whose history they hold; None while a step writes to them
    released: bool = False
    layout: object = None


@dataclass(frozen=True)
class PoolState:
    total: int
    free: int
    evictions: int
    held: dict[str, list[int]]  # by episode, least recently used first
    block_bytes: int = 0
    robots: int = 0  # that fit
    remedies: str = ""  # for more than that


class BlockPool:
    """Free plus held blocks is the pool, always. The worker leases and settles; any thread may release."""

    def __init__(self, total: int, block_bytes: int = 0, robots: int = 0, remedies: str = "") -> None:
        self.total, self._about = total, (block_bytes, robots, remedies)
        self._free = list(reversed(range(total)))
        self._holdings: OrderedDict[str, _Holding] = OrderedDict()
        self._turns: dict[str, Turn] = {}  # oldest first; an evicted session's stays, to tell that it is running
        self._last_to_evict = Turn(0, 0, 0, False)
        self._leases = self._evictions = 0
        self._lock = threading.Lock()

    def lease(
        self, episode: str, tag: str, need: BlockNeed, waiting: Sequence[str] = (), urgent: bool = False
    ) -> tuple[list[int], bool]:
        """All of a step's blocks, and whether the reused ones hold its history. `waiting` is the queue, in order."""
        with self._lock:
            holding = self._holdings.setdefault(episode, _Holding([], None))
            same = (holding.tag, holding.layout) == (tag, need.layout) and len(holding.blocks) >= need.reused
            filled, turn = same or need.reused == 0, self._take_turn(episode, need, urgent)
            self._shrink(episode, need.reused if filled else 0)
            if len(self._free) + len(holding.blocks) < need.total:
                settled = [other for other, its in self._holdings.items() if other != episode and its.tag is not None]
                order = victims(settled, self._turns, episode, waiting, self._last_to_evict)
                self._last_to_evict = turn
                while len(self._free) + len(holding.blocks) < need.total:
                    if not order:
                        self._shrink(episode, 0)
                        raise StepError(f"the KV pool is exhausted: the step needs {need.total} of {self.total} blocks")
                    self._shrink(order.pop(0), 0)
                    self._evictions += 1
            holding.blocks += [self._free.pop() for _ in range(need.total - len(holding.blocks))]
            holding.tag, holding.layout = None, need.layout
            self._holdings[episode] = holding
            self._holdings.move_to_end(episode)
            return list(holding.blocks), filled

    def move_to_front(self, episode: str, filled: int, scratch: int) -> tuple[Moves, int]:
        """Make a lease blocks 0, 1, 2..., of which the first `filled` hold history. Nothing is evicted.

        Returns the copies that this takes, and `scratch` if so many blocks after the lease are now free, or else 0.
        """
        with self._lock:
            own = self._holdings[episode]
            total, scratch = len(own.blocks), scratch if scratch <= len(self._free) else 0
            vacant = {*self._free, *own.blocks[filled:]}
            if not vacant:
                raise StepError("a step with contiguous blocks must hold more than it reuses")
            holders = {block: holding.blocks for holding in self._holdings.values() for block in holding.blocks}
            moves = []

            def move(source: int, target: int) -> None:
                blocks = holders[target] = holders[source]
                blocks[blocks.index(source)] = target
                vacant.symmetric_difference_update((source, target))
                moves.append((source, target))

            del own.blocks[filled:]
            for place in range(total + scratch):
                if place < filled and own.blocks[place] == place:
                    continue
                if place not in vacant:
                    move(place, max(vacant))  # if that is in the way too, it moves again when its turn comes
                if place < filled:
                    move(own.blocks[place], place)
            own.blocks += range(filled, total)
            self._free = sorted(vacant.difference(own.blocks), reverse=True)
            return moves, scratch

    def settle(self, episode: str, tag: str, keep: int) -> None:
        """End a lease, once the device has finished: keep the first blocks under the new journal's tag."""
        with self._lock:
            holding = self._holdings[episode]
            holding.tag = tag
            self._shrink(episode, 0 if holding.released else keep)

    def release(self, episode: str) -> None:
        """The blocks are no longer wanted. Leased ones go when their step settles."""
        with self._lock:
            self._turns.pop(episode, None)
            if holding := self._holdings.get(episode):
                holding.released = True
                if holding.tag is not None:
                    self._shrink(episode, 0)

    def state(self) -> PoolState:
        with self._lock:
            held = {episode: list(holding.blocks) for episode, holding in self._holdings.items()}
            return PoolState(self.total, len(self._free), self._evictions, held, *self._about)

    def _take_turn(self, episode: str, need: BlockNeed, urgent: bool) -> Turn:
        self._leases += 1
        last = self._turns.pop(episode, None)
        self._turns[episode] = Turn(self._leases, self._leases - last.at if last else 0, need.rebuild_cost, urgent)
        if len(self._turns) > len(self._holdings) + _REMEMBERED_TURNS:
            del self._turns[next(other for other in self._turns if other not in self._holdings)]
        return self._turns[episode]

    def _shrink(self, episode: str, keep: int) -> None:
        """The one path by which blocks become free."""
        if holding := self._holdings.get(episode):
            self._free += reversed(holding.blocks[keep:])
            del holding.blocks[keep:]
            if not holding.blocks:
                del self._holdings[episode]
