"""The GPUs that others have published rates for. docs/figures.md has the sources; we have measured none of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class KnownGpu:
    device_name: str  # as CUDA gives it. An H100 PCIe or NVL, or a slice of one, has another, and other rates
    capability: tuple[int, int]
    memory_bytes: int  # that a server finds on an idle machine
    shared_memory: bool
    bytes_per_second: float
    linear_tflops: Mapping[str, float]  # on large products, by --dtype
    attention_tflops: Mapping[str, float]  # in 16 bits, by --attention


_H100 = KnownGpu(
    device_name="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    memory_bytes=79 << 30,
    shared_memory=False,
    bytes_per_second=3e12,
    linear_tflops={"bfloat16": 800, "fp8": 1400},
    attention_tflops={"auto": 600, "cudnn": 600, "flash": 360},
)

KNOWN_GPUS = {
    "h100": _H100,
    "h200": replace(_H100, device_name="NVIDIA H200", memory_bytes=139 << 30, bytes_per_second=4.3e12),
    "dgx-spark": KnownGpu(
        device_name="NVIDIA GB10",
        capability=(12, 1),
        memory_bytes=115 << 30,
        shared_memory=True,
        bytes_per_second=218e9,
        linear_tflops={"bfloat16": 85, "fp8": 185, "nvfp4": 360},
        attention_tflops={"auto": 94, "flash": 94},
    ),
}
