"""Runs a model's real code at full size on the meta device, to count its work and to catch what only a GPU would."""

import logging
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import mean
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from dreamserve.errors import one_line
from dreamserve.policy import Arrays, Placement, Policy
from dreamserve.runner.kv_cache import KVCache
from dreamserve.runner.sample_episode import SampleStep, walk_window

log = logging.getLogger(__name__)

_READS_A_VALUE = {"item", "_local_scalar_dense", "is_nonzero", "equal"}
_MOVES = {"to", "_to_copy", "copy_"}
# CUDA refuses mixed dtypes in these, or falls back to a slow kernel. The meta device accepts them.
_ONE_DTYPE = {"linear", "matmul", "mm", "addmm", "bmm", "conv2d", "conv3d", "convolution", "layer_norm", "rms_norm"}
_ONE_DTYPE |= {"scaled_dot_product_attention"}


class DryRunError(Exception):
    pass


@dataclass
class Tally:
    """One step's counts, by stage."""

    flops: Counter[str] = field(default_factory=Counter)
    other_bytes: Counter[str] = field(default_factory=Counter)  # read and written outside matmuls and attention
    uploads: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # times that the host needed a result from the device
    peak_bytes: Counter[str] = field(default_factory=Counter)  # allocated since the dry run began

    @property
    def tflop(self) -> float:
        return self.flops.total() / 1e12


class DryRun(TorchDispatchMode):
    """Use it in inference mode, where it sees whole operators such as `linear`. Results read back are zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()
        self._stage = ""
        self._live: dict[int, int] = {}  # bytes, by storage
        self._live_bytes = 0
        self._known: dict[Any, tuple[Any, int]] = {}  # the meta kernels are slow, and every layer repeats the last

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        outer, self._stage = self._stage, name
        try:
            yield
        finally:
            self._stage = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        flat = [item for value in (*args, *kwargs.values()) for item in (value if type(value) is list else [value])]
        tensors = [item for item in flat if isinstance(item, Tensor)]
        name = func.overloadpacket.__name__
        on_device = [tensor for tensor in tensors if tensor.is_meta]
        if on_device and name in _READS_A_VALUE:
            self.tally.waits[self._stage] += 1
            return False if name in ("is_nonzero", "equal") else 0
        if name in _MOVES and on_device and torch.device("cpu") in [i for i in flat if isinstance(i, torch.device)]:
            self.tally.waits[self._stage] += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)

        mixed = on_device and any(not tensor.is_meta and tensor.ndim for tensor in tensors)
        if mixed and name not in _MOVES:
            raise DryRunError(f"{func} mixes devices in the stage {self._stage!r}")
        if name in _ONE_DTYPE and len(dtypes := {t.dtype for t in tensors if t.is_floating_point()}) > 1:
            raise DryRunError(f"{func} mixes {sorted(map(str, dtypes))} in the stage {self._stage!r}")

        if func.is_view or not on_device:
            result, flops = func(*args, **kwargs), 0
        else:
            result, flops = self._compute(func, args, kwargs, flat)
        if isinstance(result, Tensor) and result.is_meta:
            if name == "lift_fresh" or (name in _MOVES and len(on_device) < len(tensors)):
                self.tally.uploads[self._stage] += 1
            fresh = self._track(result, on_device)
            self.tally.flops[self._stage] += flops
            if not flops and (fresh or func._schema.is_mutable) and "empty" not in name:
                overwritten = args[0] if name == "copy_" else kwargs.get("out")
                read = [tensor for tensor in on_device if tensor is not overwritten]
                self.tally.other_bytes[self._stage] += sum(tensor.nbytes for tensor in (*read, result))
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

    def _track(self, result: Tensor, inputs: list[Tensor]) -> bool:
        """Count the result's memory until it is freed. Returns whether it is a new allocation."""
        storage = result.untyped_storage()
        if id(storage) in self._live or any(tensor.untyped_storage() is storage for tensor in inputs):
            return False
        self._live[id(storage)] = storage.nbytes()
        self._live_bytes += storage.nbytes()
        weakref.finalize(storage, self._freed, id(storage))
        self.tally.peak_bytes[self._stage] = max(self.tally.peak_bytes[self._stage], self._live_bytes)
        return True

    def _freed(self, storage: int) -> None:
        self._live_bytes -= self._live.pop(storage)


def count_window(policy: Policy, placement: Placement, rebuild: bool = False, video: bool = False) -> list[Tally]:
    """Each call of one window, for a policy opened with `dry`. With `rebuild`, every call misses its blocks."""
    placement = replace(placement, device=torch.device("meta"), compile=False, ranks=1)
    footprint = policy.footprint(placement)
    dry_run, tallies = DryRun(), []
    with torch.inference_mode():
        model = policy.load(placement)
        kv_cache = KVCache(footprint, placement, footprint.window_blocks)

        def step(call: SampleStep) -> Arrays:
            dry_run.tally = Tally()
            tallies.append(dry_run.tally)
            lease = kv_cache.lease(range(call.need.total), not rebuild, dry_run.stage)
            with dry_run:
                return model.step(call.journal, replace(call.request, return_video=video), lease).journal

        walk_window(policy, None, 1, step)
    return tallies


def tflop_per_call(policy: Policy, placement: Placement) -> float | None:
    """The mean over a window, or None for a family that does not run on the meta device."""
    try:
        return mean(call.tflop for call in count_window(policy, placement))
    except Exception as error:
        log.warning("the work of a call could not be counted: %s", one_line(error))
        return None
