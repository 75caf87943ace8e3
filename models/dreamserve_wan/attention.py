"""Attention, and torch's kernels for it."""

from contextlib import AbstractContextManager

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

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
