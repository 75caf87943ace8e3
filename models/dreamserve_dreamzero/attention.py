"""Chooses the attention kernel by timing each on this device, since GPUs differ in which one is their default."""

import logging
import statistics
import time
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dreamserve_dreamzero.sizes import TransformerSizes
from dreamserve_dreamzero.transformer import attend
from dreamserve_dreamzero.window import Window

log = logging.getLogger(__name__)

BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MARGIN = 0.9  # a later kernel must win clearly, or restarts would flip between two that round differently


def rank_backends(
    sizes: TransformerSizes, window: Window, device: torch.device, dtype: torch.dtype
) -> list[SDPBackend]:
    """All backends, the fastest at a denoising pass first. The others remain for shapes that it does not take."""
    queries, keys = (
        torch.randn(2, frames * window.frame_tokens + 25, sizes.dim, device=device, dtype=dtype)
        for frames in (window.chunk_frames, window.chunk_frames + window.max_context)
    )

    def seconds() -> float:
        start = time.perf_counter()
        attend(queries, keys, keys, sizes.heads)[0, 0, 0].item()
        return time.perf_counter() - start

    best, best_seconds = SDPBackend.MATH, float("inf")
    for backend in BACKENDS[:-1]:
        try:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                median = statistics.median(seconds() for _ in range(9))
        except RuntimeError:  # not built for this device or dtype
            continue
        if median < _MARGIN * best_seconds:
            best, best_seconds = backend, median
    log.info("attention kernel: %s", best.name.lower())
    return sorted(BACKENDS, key=lambda backend: backend != best)
