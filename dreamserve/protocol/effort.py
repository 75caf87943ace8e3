"""The work of reading one request, counted before it is done."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dreamserve.errors import Dropped


class OverAllowance(Exception):
    """The request is valid so far, and must be read where more is allowed."""


@dataclass
class Effort:
    """In bytes passed over: a pixel that is decoded or scaled counts four."""

    allowance: float = math.inf
    is_wanted: Callable[[], bool] = lambda: True
    decoded_bytes: int = 0  # of the frames that have been kept so far
    cpu_seconds: float = 0.0  # that it took in the end

    def spend(self, amount: int = 0) -> None:
        """Also the place where the reading of a request stops once its sender has gone."""
        self.allowance -= amount
        if not self.is_wanted():
            raise Dropped
        if self.allowance < 0:
            raise OverAllowance
