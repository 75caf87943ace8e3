"""The devices at hand, and the memory that they can spare."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch

from dreamserve.errors import StartupError, one_line

_LEFT_TO_THE_SYSTEM = 16 << 30  # where the GPU shares the host's memory


@dataclass(frozen=True)
class Machine:
    devices: tuple[torch.device, ...]
    kind: Literal["cpu", "gpu", "shared"]  # shared: one memory for the CPU and the GPU, as on a DGX Spark
    name: str
    memory_bytes: int  # on each device
    before_context: bool = False  # CUDA's context has yet to take its share of that


def imagined_gpus(count: int, memory_bytes: int) -> Machine:
    devices = tuple(torch.device("cuda", index) for index in range(count))
    return Machine(devices, "gpu", "a GPU", memory_bytes, before_context=True)


def inspect_machine(names: tuple[str, ...]) -> Machine:
    if names[0] == "cpu" or (names[0] == "auto" and not torch.cuda.is_available()):
        return Machine((torch.device("cpu"),) * len(names), "cpu", "the CPU", host_memory() // len(names))

    indices = [int(name.partition(":")[2] or 0) for name in names]
    if max(indices) >= (found := torch.cuda.device_count()):
        build = "" if torch.version.cuda else " (this build of torch has no CUDA)"
        raise StartupError(f"--device {','.join(names)} needs a GPU that is missing: torch sees {found}{build}")
    devices = tuple(torch.device("cuda", index) for index in indices)
    try:
        properties = torch.cuda.get_device_properties(devices[0])
        if properties.is_integrated:
            # CUDA's own figure counts the page cache as used, and that is large after reading a checkpoint.
            memory = max(host_memory() - _LEFT_TO_THE_SYSTEM, 0)
            return Machine(devices, "shared", properties.name, memory, before_context=True)
        return Machine(devices, "gpu", properties.name, min(torch.cuda.mem_get_info(device)[0] for device in devices))
    except RuntimeError as error:
        raise StartupError(f"cannot use {','.join(names)}: {one_line(error)}") from error


def host_memory() -> int:
    """MemAvailable, or a container's limit if that is lower."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such file, or "max"
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def use_device(device: torch.device) -> None:
    """Call once in the thread that will run the model."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # float32 is chosen for parity, so it must be float32
