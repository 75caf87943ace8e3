"""The released shape, on the meta device: what small tests on a CPU cannot show."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch

from dreamserve.loading.families import open_policy
from dreamserve.planning.machine import imagined_gpus
from dreamserve.planning.plan import Plan
from dreamserve.policy import ModelOptions, Placement
from dreamserve_lingbot.nn.network import Network
from dreamserve_lingbot.nn.passes import Passes
from dreamserve_wan.sizes import TEXT_ROWS
from dreamserve_wan.text import CACHED_PROMPTS
from tests.support.checkpoints import write_hollow_shard
from tests.support.dry_run import DryRun, count_window
from tests.support.lingbot import RELEASED, TINY, needs_released

BFLOAT16 = Placement(torch.device("meta"), torch.bfloat16)


def released_shape(embodiment="robotwin"):
    return open_policy("random-lingbot", ModelOptions(dry=True, embodiment=embodiment))


@needs_released
def test_the_loader_accounts_for_every_released_tensor(tmp_path):
    """On shards that have the released headers, and holes for data."""
    source = RELEASED / "lingbot-va-posttrain-robotwin"
    assert open_policy(str(source), ModelOptions(dry=True, embodiment="robotwin")).assumptions
    folder = shutil.copytree(source, tmp_path / "released", copy_function=shutil.copyfile)
    for part, shapes in json.loads((RELEASED / "tensor-shapes.json").read_text()).items():
        (folder / part).chmod(0o755)
        files = dict.fromkeys(shapes, "diffusion_pytorch_model.safetensors")
        for index in (folder / part).glob("*.index.json"):
            files = json.loads(index.read_text())["weight_map"]
        for shard in set(files.values()):
            write_hollow_shard(folder / part / shard, {name: shapes[name] for name in files if files[name] == shard})

    spec = open_policy(str(folder), ModelOptions(embodiment="robotwin", tokenizer=str(TINY / "tokenizer"))).spec
    network = Network.outline(spec.sizes)
    unused = Counter(name.split(".")[0] for name in spec.tensors if name not in network.shapes)
    assert len(spec.tensors) == 841 + 242 + 196 and unused == {
        "transformer/patch_embedding": 2,
        "transformer/condition_embedder_action": 4,
        "vae/post_quant_conv": 2,
        "vae/decoder": sum(name.startswith("vae/decoder.") for name in spec.tensors),
    }
    assert sum(map(math.prod, network.shapes.values())) == sum(parameter.numel() for parameter in network.parameters())
    assert (
        network.shapes == Network.outline(released_shape().spec.sizes).shapes
    )  # so the tests below run the released shape


@pytest.mark.parametrize(
    ("embodiment", "chunk_bytes", "state_megabytes", "blocks"),
    [("robotwin", 100_270_080, 145, 2 + 72), ("libero", 53_084_160, 39, 1 + 30), ("franka", 339_148_800, 253, 1 + 30)],
)
def test_the_cache(embodiment, chunk_bytes, state_megabytes, blocks):
    policy = released_shape(embodiment)
    footprint = policy.footprint(BFLOAT16)
    block_bytes = Plan(imagined_gpus(1, 0), BFLOAT16, footprint, 1, None).block_bytes
    assert (block_bytes, footprint.window_blocks) == (chunk_bytes, blocks)
    assert round(2 * policy.layout.state_elements / 1e6) == state_megabytes


@pytest.mark.slow
@pytest.mark.long
def test_a_full_cache_takes_its_counted_work_within_the_reserve_and_never_waits_inside_the_loop(monkeypatch):
    policy, operators, passes, forward, dispatch = released_shape(), [], [], Passes._forward, DryRun.__torch_dispatch__

    def counted_pass(self, kind, cache):
        before = len(operators)
        forward(self, kind, cache)
        passes.append(len(operators) - before)

    def counted_operator(self, func, *more, **options):
        if self._stage == "upload":  # a step's first stage
            operators.clear()
            passes.clear()
        elif not func.is_view and "empty" not in func.__name__:
            operators.append(self._stage)
        return dispatch(self, func, *more, **options)

    monkeypatch.setattr(Passes, "_forward", counted_pass)
    monkeypatch.setattr(DryRun, "__torch_dispatch__", counted_operator)
    calls = count_window(policy, BFLOAT16)
    full = calls[-1]
    print(
        {stage: round(flops / 1e12, 1) for stage, flops in full.flops.items()}, f"{full.flops.total() / 1e12:.0f} TFLOP"
    )
    print(
        f"{len(passes)} passes of {sum(passes)} operators uncompiled, and {len(operators) - sum(passes)} outside them"
    )
    print(f"of those, {operators.count('vae')} in the VAE and {operators.count('context')} for the text and the times")
    assert len(calls) == 36 + 2 and len(passes) == 78 and 175e12 < full.flops.total() <= 190e12
    for call in calls:
        assert set(call.uploads) <= {"upload", "text"} and set(call.waits) == {"download"}
    resident = (
        2 * TEXT_ROWS * (30 * 2 * 2 * 3072 + CACHED_PROMPTS * 4096)
    )  # the text's keys and values, and the prompts
    peak = resident + max(max(call.peak_bytes.values()) for call in calls)
    planned = policy.footprint(BFLOAT16).working_bytes  # which also allows for the graphs
    assert planned / 2.5 < peak < planned
