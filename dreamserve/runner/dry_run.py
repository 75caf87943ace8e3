"""Runs a model's real code at full size on the meta device, to count its work."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from dreamserve.errors import one_line
from dreamserve.policy import Arrays, Model, Placement, Policy
from dreamserve.runner.kv_cache import KVCache
from dreamserve.runner.sample_episode import SampleStep, walk_window

log = logging.getLogger(__name__)

MOVES = {"to", "_to_copy", "copy_"}
_READS_A_VALUE = {"item", "_local_scalar_dense", "is_nonzero", "equal"}


def flat_arguments(args: Any, kwargs: Any) -> list[Any]:
    return [item for value in (*args, *kwargs.values()) for item in (value if type(value) is list else [value])]


def reads_back(name: str, arguments: list[Any]) -> bool:
    """Whether the host needs a result from the device."""
    to_host = name in MOVES and any(isinstance(item, torch.device) and item.type == "cpu" for item in arguments)
    return (to_host or name in _READS_A_VALUE) and any(isinstance(item, Tensor) and item.is_meta for item in arguments)


class WorkCounter(TorchDispatchMode):
    """Use it in inference mode, where it sees whole operators such as `linear`. Results read back are zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._known: dict[Any, tuple[Any, int]] = {}  # the meta kernels are slow, and every layer repeats the last

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, flat = func.overloadpacket.__name__, flat_arguments(args, kwargs)
        if reads_back(name, flat):
            if name in MOVES:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            return False if name in ("is_nonzero", "equal") else 0
        if func.is_view or not any(isinstance(item, Tensor) and item.is_meta for item in flat):
            return func(*args, **kwargs)
        result, flops = self._compute(func, args, kwargs, flat)
        self.flops += flops
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any, flat: list[Any]) -> tuple[Any, int]:
        key = (
            func,
            *kwargs,
            *((i.shape, i.stride(), i.dtype) if isinstance(i, Tensor) else (type(i), i) for i in flat),
        )
        if key in self._known:
            layout, flops = self._known[key]
            if layout is None:  # written in place
                return kwargs.get("out", args[0]), flops
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"), flops
        with FlopCounterMode(display=False) as counter:
            func(*args, **kwargs)
        result = func(*args, **kwargs)  # again, since the counter's decompositions can change the strides
        flops = counter.get_total_flops()
        if isinstance(result, Tensor):
            self._known[key] = (
                None if func._schema.is_mutable else (result.shape, result.stride(), result.dtype),
                flops,
            )
        return result, flops


def dry_window(policy: Policy, placement: Placement, run: Callable[[Model, KVCache, SampleStep], Arrays]) -> int:
    """Run one window of a policy that was opened with `dry`. Returns the number of its steps."""
    placement = replace(placement, device=torch.device("meta"), compile=False, ranks=1)
    footprint = policy.footprint(placement)
    with torch.inference_mode():
        model, kv_cache = (
            policy.load(placement),
            KVCache(footprint, placement, footprint.window_blocks + footprint.scratch_blocks),
        )
        return len(walk_window(policy, None, 1, lambda step: run(model, kv_cache, step)))


def tflop_per_call(policy: Policy, placement: Placement) -> float | None:
    """The mean over a window, or None for a family that does not run on the meta device."""
    counter = WorkCounter()

    def run(model: Model, kv_cache: KVCache, step: SampleStep) -> Arrays:
        lease = kv_cache.lease(range(step.need.total), True, lambda _: nullcontext())
        with counter:
            return model.step(step.journal, step.request, lease).journal

    try:
        steps = dry_window(policy, placement, run)
    except Exception as error:
        log.warning("the work of a call could not be counted: %s", one_line(error))
        return None
    return counter.flops / steps / 1e12
