"""Which queued step a free replica takes. Plain arithmetic on what the front end knows of each replica."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Seat:
    """A replica that can serve."""

    step_seconds: float
    rebuild_seconds_per_block: float
    idle_since: float
    busy_since: float | None = None
    residents: set[str] = field(default_factory=set)  # the episodes whose blocks it holds


class Waiting(NamedTuple):
    episode: str
    reused_blocks: int


def choose(seat: Seat, seats: Sequence[Seat], queue: Iterable[Waiting], now: float) -> int | None:
    """The place in the queue of the oldest step that `seat` should run, if any."""
    free_in = {s: 0 if s.busy_since is None else max(s.step_seconds - (now - s.busy_since), 0) for s in seats}
    for place, (episode, reused_blocks) in enumerate(queue):
        home = next((s for s in seats if reused_blocks and episode in s.residents), None)
        if home is seat:
            return place
        if home is None:
            # It costs the same anywhere, so it goes to the idle replica that the fewest other robots will return to.
            crowds = {s: len(s.residents - {episode}) for s in seats if s.busy_since is None}
            if crowds[seat] == min(crowds.values()):
                return place
            continue
        # A step that is overdue may be hung: expect it to take as long again.
        overdue = 0 if home.busy_since is None else max(now - home.busy_since - home.step_seconds, 0)
        rebuild = reused_blocks * seat.rebuild_seconds_per_block
        # A replica that has just answered is about to get that robot's next request. Taking another's step then would
        # push the robot away in turn, and each would rebuild the other's blocks for ever. So it first waits a while.
        settled = now - seat.idle_since >= seat.step_seconds / 2
        if free_in[home] + overdue > rebuild and settled:
            return place
        free_in[home] += home.step_seconds
    return None
