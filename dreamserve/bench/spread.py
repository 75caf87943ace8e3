"""A set of measurements as a median with its spread."""

from collections.abc import Iterable

import numpy as np


def spread(samples: Iterable[float]) -> dict[str, float]:
    values = list(samples)
    low, median, p99, high = np.percentile(values, [0, 50, 99, 100]).tolist()
    return {"p50": median, "p99": p99, "min": low, "max": high, "n": len(values)}
