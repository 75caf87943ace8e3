"""Attention, and the choice of its kernel. GPUs differ in which is the fastest, and kernels in how they round."""

import warnings
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dreamserve.choices import choose_once
from dreamserve.errors import StartupError
from dreamserve.policy import Placement
from dreamserve_wan.timing import clearly_fastest, gpu_name, median_seconds

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """(B, T, D) over (B, S, D), without a mask."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def preferring(kernel: str) -> AbstractContextManager[object]:
    """The two general kernels remain for shapes that this one does not take, such as the VAE's one wide head."""
    return sdpa_kernel([KERNELS[kernel], KERNELS["efficient"], KERNELS["math"]], set_priority=True)


def choose_kernel(asked: str | None, heads: int, width: int, shape: tuple[int, int], placement: Placement) -> str:
    """`shape` is the number of queries and of keys in the pass that matters most."""
    device, dtype = placement.device, placement.dtype
    if device.type == "meta":
        return asked or "flash"

    def seconds(kernel: str, queries: int, keys: int) -> float:
        q = torch.randn(2, queries, width, device=device, dtype=dtype)
        k = torch.randn(keys, 2, width, device=device, dtype=dtype).transpose(0, 1)  # as a history lies in the pool
        with sdpa_kernel(KERNELS[kernel]), warnings.catch_warnings(action="ignore"):
            return median_seconds(partial(attend, q, k, k, heads))

    def runs(kernel: str) -> bool:
        try:
            seconds(kernel, 16, 32)
        except RuntimeError:  # not built for this device or dtype
            return False
        return True

    usable = [kernel for kernel in KERNELS if runs(kernel)]
    if asked:
        if asked not in usable:
            raise StartupError(f"--attention {asked} cannot run on {device} in {dtype}; use one of {', '.join(usable)}")
        return asked
    candidates = [kernel for kernel in usable if kernel != "math"] or usable  # math needs gigabytes at the real size
    if len(candidates) == 1:
        return candidates[0]

    def fastest() -> str:
        return clearly_fastest({kernel: seconds(kernel, *shape) for kernel in candidates})

    name = gpu_name(device) or device.type
    question = f"attention on {name} in {dtype}, {heads} heads, width {width}, {shape[0]} by {shape[1]} tokens"
    return choose_once(question, candidates, fastest)
