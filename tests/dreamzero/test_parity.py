"""Lower precisions and GPUs against the recorded actions. `--device cpu` rehearses the GPU's tests."""

from dataclasses import replace

import pytest
import torch

from dreamserve.runner.runner import Runner
from tests.support.checkpoints import make_runner, needs_cpu_fp8, run_alone
from tests.support.episodes import DROID, episode

# bfloat16 is off by 0.01 on a CPU. A GPU's kernels round differently, and its bound too is below both faults.
CPU_BOUND, GPU_BOUND, FP8_BOUND = 0.02, 0.03, 0.08
FAULTS = {"no guidance": {"sampling_params": {"guidance_scale": 1}}, "another prompt": {"prompt": "open the drawer"}}


def largest_error(server, chunks, changes=None, stop_past=float("inf")):
    error = 0
    with server.robot() as robot:
        for call, request in enumerate(chunks.requests):
            error = max(error, chunks.error(call, robot.ask(request | (changes or {}))["actions"]))
            if error > stop_past:
                break
    return error


def check_bfloat16(server, chunks, bound):
    print(f"largest error on chunks in bfloat16: {(error := largest_error(server, chunks)):.4f}")
    assert chunks.tolerance < error <= bound
    for name, changes in FAULTS.items():
        assert largest_error(server, chunks, changes, stop_past=bound) > bound, f"{name} would pass"


def test_bfloat16_stays_close_and_real_faults_do_not(serve, chunks):
    check_bfloat16(serve(dtype="bfloat16"), chunks, CPU_BOUND)


@needs_cpu_fp8
def test_fp8_stays_close(serve, chunks):
    print(f"largest error on chunks in fp8: {(error := largest_error(serve(dtype='fp8'), chunks)):.4f}")
    assert chunks.tolerance < error <= FP8_BOUND


@pytest.fixture
def gpu(request):
    device = request.config.getoption("device")
    if device is None and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return device or "cuda"


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "fp8"])
def test_a_gpu_gives_the_recorded_actions(serve, gpu, chunks, dtype, compile):
    server = serve(device=gpu, dtype=dtype, noise="cpu", compile=compile, patience=1200)
    print(runtime := server.status()["runtime"])
    assert runtime["compile"] == compile
    if dtype == "bfloat16":
        check_bfloat16(server, chunks, GPU_BOUND)
    else:
        print(f"largest error on chunks in {dtype}: {(error := largest_error(server, chunks)):.2g}")
        assert error <= (FP8_BOUND if dtype == "fp8" else chunks.tolerance)


def test_a_gpu_gives_the_recorded_actions_in_float32_with_the_text_encoder_on_the_host(gpu):
    runner, recorded = make_runner(DROID, device=gpu, dtype="float32", noise="cpu", compile=False), episode("prompts")
    plan = replace(runner.plan, placement=replace(runner.plan.placement, offload=True))
    for call, actions in enumerate(run_alone(Runner(runner.policy, plan), recorded.requests)):
        recorded.check(call, actions)
