import json

import pytest
import torch

from dreamserve.errors import StartupError
from dreamserve.planning.machine import Machine, imagined_gpus
from dreamserve.planning.plan import make_plan
from dreamserve.policy import BlockNeed
from dreamserve_wan.lora import LoraLinear
from tests.support.checkpoints import make_runner, needs_cpu_fp8, open_model
from tests.support.episodes import CHECKPOINTS, DROID, REFERENCE, needs_reference
from tests.support.servers import make_config, print_plan, run_forked

GIB = 1 << 30


@pytest.fixture(scope="module")
def plan_14b():
    policy = open_model("random-14b")
    return lambda machine, **settings: make_plan(policy, make_config("random-14b", **settings), machine)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16"},
        pytest.param({"dtype": "fp8", "adapter": [f"a={CHECKPOINTS / 'droid-lora'}"]}, marks=needs_cpu_fp8),
    ],
)
def test_the_bytes_planned_are_the_bytes_allocated_and_every_block_can_be_reached(settings):
    runner = make_runner(DROID, kv_blocks=17, **settings)
    plan, network, kv_cache = runner.plan, runner.model.network, runner.kv_cache
    factors = [
        factor for layer in network.modules() if isinstance(layer, LoraLinear) for factor in (layer.downs, layer.ups)
    ]
    tensors = [*network.parameters(), *factors]
    tensors += [p for robot in runner.model._adapters._robots.values() for p in robot.parameters()]
    allocated = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    assert sum(allocated.values()) == plan.weight_bytes
    assert (
        sum(tensor.untyped_storage().nbytes() for tensor in (*kv_cache.keys, *kv_cache.values)) == 17 * plan.block_bytes
    )
    assert plan.block_bytes == 24 * 3 * 2 * 64 * (2 if settings else 4)
    leased = [block for episode in range(17) for block in runner.pool.lease(str(episode), "", BlockNeed(1, 0, 1))[0]]
    assert sorted(leased) == list(range(len(kv_cache.keys[0])))


def test_plan_prints_what_serve_uses(droid, capsys, monkeypatch):
    monkeypatch.undo()  # the usual pool
    assert print_plan(make_config(DROID), None, as_json=True) == 0
    figures, pool = json.loads(capsys.readouterr().out), droid.status()["pool"]
    assert (figures["block_bytes"], figures["pool_blocks"]) == (pool["block_bytes"], pool["blocks_total"])
    assert figures["pool_blocks"] == 14 + 7 + 255 * 10  # all that its sessions can use, with a step's scratch
    assert figures["tflop_per_call"] > 0 and figures["assumptions"] == []


@pytest.mark.slow
@needs_reference
def test_the_released_model_from_its_config_and_index():
    result = run_forked(
        "plan", REFERENCE / "released/DreamZero-DROID", "--memory", "80 GiB", "--json", "--sampling", "guidance_scale=1"
    )
    figures = json.loads(result.stdout)
    assert (result.returncode, figures["block_bytes"], figures["window_blocks"]) == (0, 720_896_000, 14)
    assert 45.8e9 < figures["weight_bytes"] < 45.85e9 and round(figures["tflop_per_call"]) == 471
    assert "standard Wan, UMT5 and CLIP sizes" in figures["assumptions"][0]
    with pytest.raises(StartupError, match="has no model-00001-of-00010"):
        open_model(REFERENCE / "released/DreamZero-DROID")


@pytest.mark.parametrize(("gib", "dtype", "offload"), [(80, "auto", False), (48, "bfloat16", True), (32, "fp8", True)])
def test_the_14b_model_fits(plan_14b, gib, dtype, offload):
    plan = plan_14b(imagined_gpus(1, gib * GIB), dtype=dtype).check()
    assert (plan.block_bytes, plan.footprint.window_blocks) == (720_896_000, 14)
    assert plan.placement.offload == offload == any("stays on the host" in line for line in plan.describe())
    spare = gib * GIB - plan.weight_bytes - plan.reserve_bytes - plan.pool_blocks * plan.block_bytes
    assert plan.pool_blocks >= 14 and 0 <= spare < plan.block_bytes
    assert plan.robots == 1 + (plan.pool_blocks - 14) // 10 and plan.placement.compile


@pytest.mark.parametrize(
    ("gib", "settings", "said"),
    [
        (40, {}, r"40\.0 GiB.*32\.1 GiB of weights.*one window takes 14; use --dtype fp8"),
        (80, {"kv_blocks": 13}, "13 is less than one window; use at least 14"),
        (80, {"kv_blocks": 100}, r"lower --kv-blocks from 100 to at most 6\d"),
    ],
)
def test_a_pool_that_does_not_fit(plan_14b, gib, settings, said):
    with pytest.raises(StartupError, match=said):
        plan_14b(imagined_gpus(1, gib * GIB), **settings).check()


def test_plan_exits_non_zero_if_no_window_fits(capsys):
    with pytest.raises(StartupError, match="one window takes 14"):
        print_plan(make_config(DROID), 1 * GIB, as_json=False)
    assert "pool: 0 blocks" in capsys.readouterr().out


def test_a_measured_gpu_has_paid_for_its_context_already(plan_14b):
    """A 32 GiB card has about 31 GiB free once it has."""
    card = Machine((torch.device("cuda", 0),), "gpu", "a card", 31 * GIB)
    assert plan_14b(card, dtype="fp8").check().pool_blocks == 14


def test_two_gpus_each_hold_one_branch(plan_14b):
    assert plan_14b(imagined_gpus(2, 80 * GIB)).footprint.window_blocks == 7
