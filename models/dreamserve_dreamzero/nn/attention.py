"""Chooses the attention kernel. GPUs differ in which is the fastest, and the kernels differ in how they round."""

import statistics
import warnings
from contextlib import AbstractContextManager
from time import perf_counter

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dreamserve.choices import choose_once
from dreamserve.errors import StartupError
from dreamserve.policy import Placement
from dreamserve_dreamzero.checkpoint.sizes import TransformerSizes
from dreamserve_dreamzero.nn.transformer import attend
from dreamserve_dreamzero.window import Window

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_MARGIN = 0.9  # a later kernel must win clearly, so that machines of one kind agree


def preferring(kernel: str) -> AbstractContextManager[object]:
    """The two general kernels remain for shapes that this one does not take, such as the VAE's one wide head."""
    return sdpa_kernel([KERNELS[kernel], KERNELS["efficient"], KERNELS["math"]], set_priority=True)


def choose_kernel(asked: str | None, sizes: TransformerSizes, window: Window, placement: Placement) -> str:
    device, dtype = placement.device, placement.dtype
    if device.type == "meta":
        return asked or "flash"

    def seconds(kernel: str, queries: int, keys: int) -> float:
        q, k = (torch.randn(2, tokens, sizes.dim, device=device, dtype=dtype) for tokens in (queries, keys))
        runs = []
        with sdpa_kernel(KERNELS[kernel]), warnings.catch_warnings(action="ignore"):
            for _ in range(9):
                start = perf_counter()
                attend(q, k, k, sizes.heads)[0, 0, 0].item()
                runs.append(perf_counter() - start)
        return statistics.median(runs)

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

    # The last denoising pass of a window. Actions and state add a few tokens, which change no ranking.
    shape = [
        frames * window.frame_tokens + 25 for frames in (window.chunk_frames, window.chunk_frames + window.max_context)
    ]

    def fastest() -> str:
        times = {kernel: seconds(kernel, *shape) for kernel in candidates}
        return next(kernel for kernel in candidates if _MARGIN * times[kernel] <= min(times.values()))

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    question = (
        f"attention on {name} in {dtype}, {sizes.heads} heads, width {sizes.dim}, {shape[0]} by {shape[1]} tokens"
    )
    return choose_once(question, candidates, fastest)
