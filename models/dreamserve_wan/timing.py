"""Timing kernels against each other, for the choices that are made once on a machine."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

_MARGIN = 0.9  # so that machines of one kind agree


def median_seconds(run: Callable[[], Tensor]) -> float:
    runs = []
    for _ in range(9):
        start, result = perf_counter(), run()
        result[(0,) * result.ndim].item()  # waits for the device
        runs.append(perf_counter() - start)
    return median(runs)


def clearly_fastest(seconds: Mapping[str, float]) -> str:
    """The first, unless a later one wins by a margin."""
    return next(name for name in seconds if _MARGIN * seconds[name] <= min(seconds.values()))


def gpu_name(device: torch.device) -> str | None:
    """With torch's version, since its builds bring other kernels."""
    return f"{torch.cuda.get_device_name(device)} with torch {torch.__version__}" if device.type == "cuda" else None
