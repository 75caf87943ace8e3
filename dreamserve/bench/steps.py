"""Times the model's steps on the device alone, outside the sessions."""

import hashlib
import resource
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from dreamserve.bench.spread import spread
from dreamserve.policy import Arrays
from dreamserve.runner.runner import Runner
from dreamserve.runner.sample_episode import SampleStep, walk_window
from dreamserve.step import Journal, StepResult


def run_window(runner: Runner, filled: bool = True) -> list[StepResult]:
    results = []

    def run(step: SampleStep) -> Arrays:
        results.append(runner.execute(Journal("", step.journal), step.request, range(step.need.total), filled))
        return results[-1].journal.arrays

    walk_window(runner.policy, None, runner.plan.placement.ranks, run)
    return results


def time_windows(runner: Runner, windows: int, filled: bool = True) -> dict[str, Any]:
    runs = [run_window(runner, filled) for _ in range(windows)]
    calls = [
        {
            "seconds": spread(result.infer_ms / 1000 for result in results),
            "stages": {stage: median(result.stages[stage] for result in results) for stage in results[0].stages},
        }
        for results in zip(*runs, strict=True)
    ]
    return {
        "seconds_per_chunk": spread(mean(result.infer_ms / 1000 for result in run) for run in runs),
        "calls": calls,
        "actions_sha256": hashlib.sha256(b"".join(result.actions.tobytes() for result in runs[0])).hexdigest(),
    }


def matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """This device's rate on a large product, after as long under load as it takes a GPU to settle its clock."""
    size, repeats = (8192, 50) if device.type == "cuda" else (2048, 1)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    rates = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(repeats):
            product = a @ b.T
        product[0, 0].item()
        rates.append(2 * size**3 * repeats / (time.perf_counter() - start) / 1e12)
    return median(rates)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def write_trace(runner: Runner, path: Path) -> None:
    with torch.profiler.profile(record_shapes=True) as profile:
        run_window(runner)
    profile.export_chrome_trace(str(path))
