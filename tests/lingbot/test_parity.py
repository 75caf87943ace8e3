"""Lower precisions and GPUs against the recorded actions. `--device cpu` rehearses the GPU's tests."""

from dataclasses import replace

import numpy as np
import pytest

from dreamserve.runner.warmup import warm_up
from dreamserve_lingbot.nn import passes
from dreamserve_wan import model
from tests.support.checkpoints import make_runner, needs_cpu_fp8
from tests.support.lingbot import SMALL, TINY, TOLERANCE, errors, run_steps, sliding

# On the mean, since the largest error is too noisy: 0.05 to 0.13 in bfloat16, as any one part's rounding changes.
MEAN_BOUNDS = {"bfloat16": 0.01, "fp8": 0.05}


def check(runner, dtype):
    def differences(run):
        results = run_steps(runner, run, 6)
        return np.abs([result.actions.T.reshape(16, 2, 16) for result in results] - np.array(run.actions[:6]))

    ours = differences(sliding())
    print(f"error on six chunks of sliding in {dtype}: {ours.max():.2g} at most, {ours.mean():.2g} as the mean")
    if dtype == "float32":
        assert ours.max() <= TOLERANCE
    else:
        control = differences(replace(sliding(), reset={"reset": True, "prompt": "open the drawer"}))
        assert TOLERANCE < ours.mean() <= MEAN_BOUNDS[dtype] < control.mean()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("fp8", marks=needs_cpu_fp8)])
def test_lower_precisions_stay_close_and_another_prompt_does_not(dtype):
    check(make_runner(TINY, embodiment=SMALL, dtype=dtype, kv_blocks=100), dtype)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("dtype", ["float32", *MEAN_BOUNDS])
def test_a_gpu_gives_the_recorded_actions(gpu, dtype, compile):
    runner = make_runner(TINY, embodiment=SMALL, device=gpu, dtype=dtype, noise="cpu", compile=compile, kv_blocks=100)
    warm_up(runner)
    print(runner.runtime)
    assert runner.runtime["compile"] == compile
    assert runner.runtime.get("cuda_graphs") == (17 if compile else None)
    check(runner, dtype)
    if compile:
        replayed = run_steps(runner, sliding(), 6)
        with runner.model.passes.graphs.paused():
            launched = run_steps(runner, sliding(), 6)
        np.testing.assert_array_equal(*([result.actions for result in results] for results in (replayed, launched)))


def test_the_order_of_channels_that_a_gpu_takes_gives_the_same_actions(monkeypatch):
    for module in (model, passes):
        monkeypatch.setattr(module, "wants_pairs_apart", lambda device: True)
    results = run_steps(make_runner(TINY, embodiment=SMALL, kv_blocks=100), sliding(), 2)
    assert max(errors(results, sliding())) <= TOLERANCE
