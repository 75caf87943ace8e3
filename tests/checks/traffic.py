"""Counts the bytes that one compiled block moves outside its matmuls and attention, at the real width.

Inductor reports what its own kernels read and write. The gather of the history runs outside them, and is added.
"""

import logging
from contextlib import nullcontext

import torch
from torch._inductor import config, metrics
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode

from dreamserve.policy import Lease
from dreamserve_dreamzero.nn.history import History
from tests.checks.real_width import BRANCHES, DIM, FRAME_TOKENS, TOKENS, OneLayer
from tests.support.dry_run import DryRun

BUDGETS = {"bfloat16": 1.7e9, "fp8": 2.1e9}


def gathered_bytes(frames):
    with DryRun() as dry_run:
        pool, new = (
            torch.empty(shape, device="meta").bfloat16() for shape in ((14, FRAME_TOKENS, DIM), (BRANCHES, TOKENS, DIM))
        )
        before = dry_run.tally.other_bytes.total()
        lease = Lease([pool], [pool], range(14), True, lambda _: nullcontext())
        History(lease, [range(0, 14, 2), range(1, 14, 2)], frames).followed_by(0, new, new)
    return dry_run.tally.other_bytes.total() - before


def compiled_bytes(fp8):
    torch.compiler.reset()
    metrics.reset()
    OneLayer(fp8, frames=1).run_halves()
    kernels = (ExternKernelSchedulerNode, NopKernelSchedulerNode)
    return sum(4 * count for node, count in metrics.nodes_num_elem if not isinstance(node, kernels))


def main():
    torch._logging.set_logs(inductor_metrics=True)
    logging.getLogger("torch._inductor").handlers.clear()  # the counts are read below, not from its log
    over = False
    with torch.inference_mode(), config.patch(force_disable_caches=True):
        gathers = [gathered_bytes(frames) for frames in (1, 3, 5, 7)]
        for name, budget in BUDGETS.items():
            kernels = compiled_bytes(fp8=name == "fp8")
            mean, most = kernels + sum(gathers) / 4, kernels + max(gathers)
            print(
                f"{name}: {kernels / 1e9:.2f} GB in compiled kernels; with the gather {mean / 1e9:.2f} GB as the mean "
                f"over a window (budget {budget / 1e9}), and {most / 1e9:.2f} GB in its last call"
            )
            over |= not 0.5e9 < kernels < mean <= budget
    raise SystemExit(over)


if __name__ == "__main__":
    main()
