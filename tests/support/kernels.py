"""A device with every attention kernel, on a false clock. Each computes as the CPU's does, unless it has a fault."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dreamserve_wan import attention, timing


class Call(NamedTuple):
    kernel: str
    queries: int
    keys: int


def enabled_kernels():
    """By name, the first to be tried first."""
    names = {backend: name for name, backend in attention.KERNELS.items()}
    return [names[backend] for backend in torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)]


def stand_in_kernels(monkeypatch):
    """`seconds` has each kernel's time, as a number or by its number of queries, or None if it is missing.

    `planning` has its further time on a new shape, and `faults` a function for any (kernel, queries, keys).
    """
    seconds = {"flash": 2.0, "cudnn": 1.0, "efficient": 3.0, "math": 0.1}
    device = SimpleNamespace(seconds=seconds, planning={}, faults={}, calls=[], clock=0.0)
    real, planned = F.scaled_dot_product_attention, set()

    def on_the_cpu(*given, **options):
        with attention.preferring("flash"):
            return real(*given, **options)

    def sdpa(q, k, v, *more, **options):
        call = Call(enabled_kernels()[0], q.shape[2], k.shape[2])
        if (taken := seconds[call.kernel]) is None:
            raise RuntimeError("No available kernel")
        device.clock += taken(call.queries) if callable(taken) else taken
        device.clock += 0 if call in planned else device.planning.get(call.kernel, 0)
        planned.add(call)
        device.calls.append(call)
        fault = device.faults.get(call)
        return fault(on_the_cpu, q, k, v) if fault else on_the_cpu(q, k, v, *more, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    monkeypatch.setattr(timing, "perf_counter", lambda: device.clock)
    return device
