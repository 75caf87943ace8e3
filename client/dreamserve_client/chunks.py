"""Which row the arm runs at a control step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

FADE_STEPS = 3


class _Chunk(NamedTuple):
    start: int  # the control step of its observation, and so of its row 0
    rows: np.ndarray  # (horizon, columns)

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def row(self, step: int) -> np.ndarray:
        assert self.start <= step < self.end
        return self.rows[step - self.start]


class Chunks:
    """The newest chunk, faded in from the one before for as long as that has rows left."""

    def __init__(self) -> None:
        self._older = self._newest = _Chunk(0, np.empty(0))
        self._fade = range(0)

    @property
    def end(self) -> int:
        """The first control step that has no row."""
        return self._newest.end

    def add(self, start: int, rows: np.ndarray, step: int) -> None:
        """A chunk for the observation of `start`, which has arrived in time for `step`."""
        self._older, self._newest = self._newest, _Chunk(start, rows)
        # It ends where the next chunk may be asked for, so no more than two are ever mixed.
        self._fade = range(step, min(step + FADE_STEPS, self._older.end))

    def row(self, step: int) -> np.ndarray:
        if step not in self._fade:
            return self._newest.row(step)
        weight = (self._fade.index(step) + 1) / (len(self._fade) + 1)
        return self._older.row(step) + weight * (self._newest.row(step) - self._older.row(step))
