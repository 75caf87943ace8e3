"""Compiles the real-width block for an H100 and a GB10, in every dtype, with a CUDA build of torch and no GPU.

It fails on a kernel that spills, and on any choice left to timing, since two processes could then round differently.
Only Inductor's own kernels are seen: matmuls and attention come from NVIDIA's libraries and torch's.
"""

import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from unittest.mock import patch

import torch
from torch import nn

from dreamserve_dreamzero.nn.transformer import Context
from dreamserve_wan import compilation
from dreamserve_wan.layers import Rotary
from tests.checks import fake_gpu
from tests.checks.real_width import DIM, FRAME_TOKENS, HEADS, TOKENS, on_meta

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "fp8": torch.bfloat16}
# (branches, tokens) in commits of one frame and of two, and in denoising. A rank of two commits one branch.
PASSES = [(branches, tokens) for branches in (2, 1) for tokens in (FRAME_TOKENS, 2 * FRAME_TOKENS, TOKENS)]

# Each must bring out these kinds of fault, or the stand-ins no longer see them.
CONTROLS = {
    "deterministic off": (lambda: patch.dict(compilation.INDUCTOR_OPTIONS, deterministic=False), {"timed reduction"}),
    "Inductor's defaults": (
        lambda: patch.dict(compilation.INDUCTOR_OPTIONS, clear=True),
        {"timed reduction", "timed padding", "timed block size"},
    ),
    "few registers": (fake_gpu.few_registers, {"spill"}),
}


def attention(queries, keys, values):
    if queries.dtype == torch.float32:  # which no other fused kernel takes
        return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, None, False)[0]
    return torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values)[0]


def compile_block(dtype_name, passes=PASSES):
    dtype = DTYPES[dtype_name]
    _, transformer = on_meta(dtype, fp8=dtype_name == "fp8")
    block = transformer.layers[0]

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    with fake_gpu.compiling(attention) as compiled:
        weights = {name: nn.Parameter(fake_gpu.on_gpu(weight), False) for name, weight in block.named_parameters()}
        block.load_state_dict(weights, assign=True)
        with compilation.Compiler(transformer.layers).guarded(), torch.inference_mode():
            for branches, tokens in passes:
                x, attended, time = empty(branches, tokens, DIM), empty(branches, tokens, DIM), empty(6, DIM)
                rotary = Rotary(*empty(2, tokens, 1, DIM // HEADS, dtype=torch.float32))
                context = Context(*empty(2, branches, 512, DIM), *empty(2, 1, 257, DIM))
                block.before_attention(x, time, rotary)
                block.after_attention(x, attended, time, context)
    assert compiled.graphs == 2 * len(passes), f"{compiled.graphs} graphs were seen for {len(passes)} passes"
    assert compiled.kernels >= compiled.graphs, "kernels were not seen"
    return compiled


def compile_control(name):
    sabotage, _ = CONTROLS[name]
    with sabotage():
        return compile_block("bfloat16", [(2, TOKENS)])


def faults_of(compiled):
    """(kind, what it is about) for each."""
    spills = [
        ("spill", f"{binary.spilled_bytes} bytes in {binary.kernel} with {binary.config}")
        for binary in compiled.binaries
        if binary.spilled_bytes
    ]
    return spills + [(f"timed {kind}", what) for kind, what in compiled.timed]


def report(target, dtype_name, compiled):
    """Prints a row of the table, and returns what fails the check."""
    registers = max(binary.registers for binary in compiled.binaries)
    spills = sum(binary.spilled_bytes > 0 for binary in compiled.binaries)
    print_row(target, dtype_name, compiled.kernels, registers, spills, len(compiled.timed))
    return [f"{target}, {dtype_name}: {kind}: {what}" for kind, what in faults_of(compiled)]


def report_control(target, name, compiled):
    _, expected = CONTROLS[name]
    kinds = Counter(kind for kind, _ in faults_of(compiled))
    print(f"control, {target}, {name}:", ", ".join(f"{kind} {n}" for kind, n in sorted(kinds.items())) or "nothing")
    return [f"{target}: the control '{name}' shows no {kind}" for kind in sorted(expected - set(kinds))]


def print_row(*cells):
    print("{:8}{:10}{:>7}{:>16}{:>8}{:>15}".format(*cells), flush=True)


def main():
    if not torch.version.cuda:
        raise SystemExit(f"torch {torch.__version__} is not a CUDA build: install one from PyPI (no GPU is needed)")
    print(f"torch {torch.__version__}, Triton {version('triton')}")
    print_row("target", "dtype", "kernels", "most registers", "spills", "timed choices")
    failures, controls = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        for target, gpu in fake_gpu.GPUS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_gpu.install, (gpu,)) as process:
                for name in DTYPES:
                    failures += report(target, name, process.submit(compile_block, name).result())
                controls += [(target, name, process.submit(compile_control, name).result()) for name in CONTROLS]
    for control in controls:
        failures += report_control(*control)
    raise SystemExit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
