"""Lower precisions and GPUs against the recorded actions. `--device cpu` rehearses the GPU's tests."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dreamserve.errors import StartupError
from dreamserve.loading import families
from dreamserve.planning.known_gpus import KNOWN_GPUS
from dreamserve.planning.machine import imagined_gpus, inspect_machine
from dreamserve.planning.plan import make_plan
from dreamserve.runner import start
from dreamserve.runner.runner import Runner
from dreamserve_wan.compilation import INDUCTOR_OPTIONS
from dreamserve_wan.quantization import fp8, nvfp4
from tests.support.checkpoints import make_runner, needs_cpu_fp8, run_alone
from tests.support.episodes import DROID, episode
from tests.support.servers import make_config
from tests.support.turns import take_turns

# bfloat16 is off by 0.01 on a CPU. A GPU's kernels round differently, and its bound too is below both faults.
CPU_BOUND, GPU_BOUND = 0.02, 0.03
# A CPU is off by 0.05 and 0.22. Rounding elsewhere in a pass moves values across these formats' steps.
QUANTIZED_BOUNDS = {"fp8": 0.08, "nvfp4": 0.35}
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
@pytest.mark.parametrize("dtype", ["fp8", "nvfp4"])
@pytest.mark.slow
def test_a_quantised_model_stays_close(serve, chunks, dtype):
    print(f"largest error on chunks in {dtype}: {(error := largest_error(serve(dtype=dtype), chunks)):.4f}")
    assert chunks.tolerance < error <= QUANTIZED_BOUNDS[dtype]


def has_nvfp4(device):
    return device == "cpu" or torch.cuda.get_device_capability(device) >= (10, 0)


@pytest.fixture
def blackwell(gpu):
    if not has_nvfp4(gpu):
        pytest.skip("nvfp4 needs a Blackwell")
    return gpu


eager_and_compiled = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


def check_on_gpu(serve, gpu, chunks, dtype, compile):
    # With warm-up, a rehearsal too loads weights of its own, and so chooses its kernels.
    server = serve(device=gpu, dtype=dtype, noise="cpu", compile=compile, warm_up=True, patience=1200)
    print(runtime := server.status()["runtime"])
    assert runtime["compile"] == compile
    if dtype == "bfloat16":
        check_bfloat16(server, chunks, GPU_BOUND)
    else:
        print(f"largest error on chunks in {dtype}: {(error := largest_error(server, chunks)):.2g}")
        assert error <= QUANTIZED_BOUNDS.get(dtype, chunks.tolerance)
    return runtime


@eager_and_compiled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_gives_the_recorded_actions(serve, gpu, chunks, dtype, compile):
    check_on_gpu(serve, gpu, chunks, dtype, compile)


@eager_and_compiled
@pytest.mark.parametrize("kernel", fp8.KERNELS)
def test_a_gpu_gives_the_recorded_actions_in_fp8(serve, gpu, chunks, monkeypatch, kernel, compile):
    """A kernel that does not work is a failure here, though a server would take the other."""
    monkeypatch.setattr(fp8, "KERNELS", (kernel,))
    assert check_on_gpu(serve, gpu, chunks, "fp8", compile)["fp8"] == kernel


@eager_and_compiled
def test_a_gpu_gives_the_recorded_actions_in_nvfp4(serve, blackwell, chunks, compile):
    check_on_gpu(serve, blackwell, chunks, "nvfp4", compile)


def test_a_gpu_without_nvfp4_is_refused(serve, gpu, monkeypatch):
    if has_nvfp4(gpu):
        monkeypatch.setattr(start, "inspect_machine", lambda *_, rank: imagined_gpus(1, None, KNOWN_GPUS["h100"]))
    with pytest.raises(StartupError, match=r"nvfp4 needs a GPU of compute capability 10\.0 or more.*use --dtype"):
        serve(device=gpu, dtype="nvfp4")


@eager_and_compiled
def test_a_gpu_multiplies_in_nvfp4_as_a_cpu_emulates_it(blackwell, compile):
    def product(x, *weight):
        values, group_scales, token_scales = nvfp4.quantize_tokens(x)
        return nvfp4.multiply(values, nvfp4.swizzle(group_scales), *weight) * token_scales

    draw = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 5120, generator=draw) for rows in (1785, 1024))
    x[:, :16] *= torch.logspace(0, 5, len(x))[:, None]  # up to where the other groups' scales are subnormal
    weight[:, :16] = 0
    values, group_scales, _ = nvfp4.quantize_weight(weight)
    operands = x, values, nvfp4.swizzle(group_scales)
    on_device = torch.compile(product, fullgraph=True, options=INDUCTOR_OPTIONS) if compile else product
    expected, result = product(*operands), on_device(*(operand.to(blackwell) for operand in operands)).cpu()
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
    print(f"largest difference of a row from the emulation: {errors.max():.1e}")
    assert errors.max() < 0.02  # another rounding of the same operands would give 0.1


@eager_and_compiled
def test_a_gpu_attends_to_history_in_the_pool_with_the_bits_of_a_copy(gpu, compile):
    """At the real width, since attention's kernels depend on the shapes."""
    model = "demo" if gpu == "cpu" else "random-14b"
    settings = {"device": gpu, "steps": "0,1", "compile": compile}
    config = make_config(model, kv_blocks=34, **settings)
    opened = families.open_policy(model, replace(config.model_options, layers=2))
    roomy = Runner(opened, make_plan(opened, config, inspect_machine(config.device, rank=0)).check())
    full = Runner(opened, replace(roomy.plan, requested_blocks=14))
    episodes = [episode(name).requests[:4] for name in ("chunks", "single-frames")]
    np.testing.assert_array_equal(take_turns(roomy, episodes), [take_turns(full, [alone])[0] for alone in episodes])
    assert roomy.runtime["compile"] == full.runtime["compile"] == compile


def test_a_gpu_gives_the_recorded_actions_in_float32_with_the_text_encoder_on_the_host(gpu):
    runner, recorded = make_runner(DROID, device=gpu, dtype="float32", noise="cpu", compile=False), episode("prompts")
    plan = replace(runner.plan, placement=replace(runner.plan.placement, offload=True))
    for call, actions in enumerate(run_alone(Runner(runner.policy, plan), recorded.requests)):
        recorded.check(call, actions)
