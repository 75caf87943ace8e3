"""A dry run at full size that also catches what only a GPU would, and counts bytes, uploads and waits by stage."""

import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from dreamserve.planning.dry_run import MOVES, WorkCounter, flat_arguments, load_dry, reads_back
from dreamserve.runner.warmup import walk_window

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
    scaled_products: Counter[tuple[str, str]] = field(default_factory=Counter)  # by stage and the operands' format


class DryRun(WorkCounter):
    def __init__(self):
        super().__init__()
        self.tally = Tally()
        self._stage = ""
        self._live = {}  # bytes, by storage
        self._live_bytes = 0

    @contextmanager
    def stage(self, name):
        outer, self._stage = self._stage, name
        try:
            yield
        finally:
            self._stage = outer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, flat, before = func.overloadpacket.__name__, flat_arguments(args, kwargs), self.flops
        if reads_back(name, flat):
            self.tally.waits[self._stage] += 1
            return super().__torch_dispatch__(func, types, args, kwargs)
        tensors = [item for item in flat if isinstance(item, Tensor)]
        on_device = [tensor for tensor in tensors if tensor.is_meta]
        mixed = on_device and any(not tensor.is_meta and tensor.ndim for tensor in tensors)
        if mixed and name not in MOVES:
            raise DryRunError(f"{func} mixes devices in the stage {self._stage!r}")
        if name in _ONE_DTYPE and len(dtypes := {t.dtype for t in tensors if t.is_floating_point()}) > 1:
            raise DryRunError(f"{func} mixes {sorted(map(str, dtypes))} in the stage {self._stage!r}")

        if name == "_scaled_mm":
            _check_scaled_product(*args[:2])
            self.tally.scaled_products[self._stage, str(args[0].dtype).removeprefix("torch.")] += 1

        result = super().__torch_dispatch__(func, types, args, kwargs)
        flops = self.flops - before
        if isinstance(result, Tensor) and result.is_meta:
            if name == "lift_fresh" or (name in MOVES and len(on_device) < len(tensors)):
                self.tally.uploads[self._stage] += 1
            fresh = self._track(result, on_device)
            self.tally.flops[self._stage] += flops
            if not flops and (fresh or func._schema.is_mutable) and "empty" not in name:
                overwritten = args[0] if name == "copy_" else kwargs.get("out")
                read = [tensor for tensor in on_device if tensor is not overwritten]
                self.tally.other_bytes[self._stage] += sum(tensor.nbytes for tensor in (*read, result))
        return result

    def _track(self, result, inputs):
        """Count the result's memory until it is freed. Returns whether it is a new allocation."""
        storage = result.untyped_storage()
        if id(storage) in self._live or any(tensor.untyped_storage() is storage for tensor in inputs):
            return False
        self._live[id(storage)] = storage.nbytes()
        self._live_bytes += storage.nbytes()
        weakref.finalize(storage, self._freed, id(storage))
        self.tally.peak_bytes[self._stage] = max(self.tally.peak_bytes[self._stage], self._live_bytes)
        return True

    def _freed(self, storage):
        self._live_bytes -= self._live.pop(storage)


def _check_scaled_product(x, weight):
    if not (x.is_contiguous() and weight.T.is_contiguous() and x.dtype == weight.dtype):
        raise DryRunError("CUDA's scaled product takes rows by columns, of one format")
    if weight.shape[0] % 16 or weight.shape[1] % 16:
        raise DryRunError(f"CUDA's scaled product takes multiples of 16, not {tuple(weight.shape)}")


def count_window(policy, placement, rebuild=False, video=False):
    """A tally for each call of one window. With `rebuild`, every call misses its blocks."""
    dry_run, tallies = DryRun(), []

    def run(model, kv_cache, step):
        dry_run.tally = Tally()
        tallies.append(dry_run.tally)
        lease = replace(kv_cache.lease(range(step.need.total), not rebuild), stage=dry_run.stage)
        with dry_run:
            return model.step(step.journal, replace(step.request, return_video=video), lease).journal

    with torch.inference_mode():
        walk_window(policy, None, 1, partial(run, *load_dry(policy, placement)), quick=True)
    return tallies
