"""What `plan` says of speed: the counts, the arithmetic, and when it must say nothing."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from dreamserve.errors import StartupError
from dreamserve.loading.families import open_model
from dreamserve.planning import dry_run, machine
from dreamserve.planning.dry_run import Product, Work, WorkCounter, count_model, count_work
from dreamserve.planning.estimate import Estimate, NoEstimate, Times, estimate, judge_motion, traffic_bytes
from dreamserve.planning.known_gpus import KNOWN_GPUS
from dreamserve.planning.machine import Machine, imagined_gpus
from dreamserve.planning.plan import make_plan
from dreamserve.runner import start
from tests.support.episodes import DROID
from tests.support.lingbot import SMALL, TINY
from tests.support.servers import make_config, print_plan

GIB = 1 << 30
FEW_STEPS = ["num_inference_steps=2", "action_num_inference_steps=4"]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def counted(run):
    with torch.inference_mode(), WorkCounter() as counter:
        run(), run()  # the second is remembered
    ((product, count),) = counter.products.items()
    assert (count, counter.flops) == (2, 2 * product.flops)
    return product


@cache
def droid():
    return open_model(make_config(DROID), dry=True).policy


def plan_on(gpu, **settings):
    return make_plan(droid(), make_config(DROID, **settings), imagined_gpus(1, None, KNOWN_GPUS[gpu]))


def printed(capsys, gpu, model=DROID, memory=None, as_json=False, **settings):
    settings = {"steps": "0"} | settings if model == DROID else settings
    assert print_plan(make_config(model, **settings), memory, as_json, gpu) == 0
    text = capsys.readouterr().out
    return json.loads(text) if as_json else text


def test_a_product_is_the_same_work_in_every_precision():
    rows, inputs, outputs, fp8, fp4 = 128, 256, 384, torch.float8_e4m3fn, torch.float4_e2m1fn_x2
    one = meta(dtype=torch.float32)

    def scaled(dtype, width, *scales):
        x, weight = meta(rows, width, dtype=dtype), meta(outputs, width, dtype=dtype)
        return counted(lambda: torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16))

    products = [
        counted(lambda: F.linear(meta(rows, inputs), meta(outputs, inputs))),
        scaled(fp8, inputs, one, one),
        scaled(fp4, inputs // 2, *(meta(n * inputs // 16, dtype=fp8) for n in (rows, outputs))),
    ]
    assert [product.precision for product in products] == ["bfloat16", "fp8", "nvfp4"]
    assert {(product.kind, product.flops) for product in products} == {("linear", 2 * rows * inputs * outputs)}
    operand_bytes = [(product.own_bytes - 2 * rows * outputs) / ((rows + outputs) * inputs) for product in products]
    assert operand_bytes == pytest.approx([2, 1, 1 / 2 + 1 / 16], abs=0.001)


def test_attention_and_convolutions_are_told_apart():
    queries, keys = meta(1, 2, 8, 16), meta(1, 2, 100, 16)
    attention = counted(lambda: F.scaled_dot_product_attention(queries, keys, keys))
    assert attention[:4] == ("attention", "bfloat16", 4 * 2 * 8 * 100 * 16, 2 * (queries.nbytes + keys.nbytes))
    convolution = counted(lambda: F.conv3d(meta(1, 4, 3, 5, 5), meta(6, 4, 3, 3, 3)))
    assert (convolution.kind, convolution.flops) == ("convolution", 2 * 6 * 9 * 4 * 27)


def on_an_h100(*products):
    return estimate(Work([Counter(products)], False), plan_on("h100"), "auto", droid().robots[None])


def test_the_slow_end_has_sustained_rates_the_launches_and_the_front_end():
    estimated = on_an_h100(*[Product("linear", "bfloat16", 680e8, 0, 0, 0)] * 10_000)
    assert estimated.peak.seconds_per_chunk == pytest.approx(0.85)
    parts = {part: seconds for part, seconds in estimated.sustained.parts.items() if seconds}
    assert parts == pytest.approx({"linear": 1, "launches": 22_500 * 3e-6, "front end": 12 * 0.002})


def test_a_product_takes_as_long_as_its_arithmetic_or_its_reading():
    def seconds(*products):
        return on_an_h100(*products).peak.seconds_per_chunk

    large, thin = Product("linear", "bfloat16", 800e12, 1e12, 0, 0), Product("linear", "bfloat16", 1e12, 6e12, 0, 0)
    assert [seconds(large), seconds(thin), seconds(large, thin, thin)] == pytest.approx([1, 2, 5])
    assert seconds(large, Product("linear", "float32", 1e9, 0, 0, 0)) == pytest.approx(1)
    with pytest.raises(NoEstimate, match="a precision for which no rate"):
        seconds(large, large._replace(precision="float32"))


@pytest.mark.parametrize(
    ("seconds", "changes", "fit", "verdict", "said"),
    [
        (0.5, {}, 2, True, "would keep moving, with overlap"),
        (0.75, {}, 2, None, "would probably keep moving"),
        (0.85, {}, 2, False, "would stop"),
        (1.4, {}, 2, False, "would stop between chunks: at the slow end the longest call, 1.40 s, is over the 0.80 s"),
        (0.5, {}, 1, None, "overlap takes two sessions"),
        (0.5, {"fps": 0}, 2, None, "has no control rate"),
        (0.1, {"may_overlap": False}, 2, False, "cannot be asked ahead"),
    ],
)
def test_whether_an_arm_keeps_moving_goes_by_the_longest_call_at_the_slow_end(seconds, changes, fit, verdict, said):
    estimated = Estimate(peak=Times(0.01, 0.01, {}), sustained=Times(0.02, seconds, {}))
    moving, words = judge_motion(estimated, replace(droid().robots[None], **changes), fit)
    assert moving is verdict and said in words


@pytest.mark.slow
def test_a_named_gpu_brings_its_memory_and_its_rates(capsys):
    h100, spark = (printed(capsys, gpu, as_json=True) for gpu in ("h100", "dgx-spark"))
    assert (h100["memory_bytes"], spark["memory_bytes"], spark["pool_blocks"]) == (79 * GIB, 99 * GIB, 4 * 14)
    assert 0 < 5 * h100["estimate"]["seconds_per_chunk"] < spark["estimate"]["seconds_per_chunk"]
    assert (h100["arm_keeps_moving"], h100["why_no_estimate"], h100["dtype"]) == (True, None, "bfloat16")
    text = printed(capsys, "h100", memory=40 * GIB)
    assert "with 40.0 GiB" in text and "\nestimate: " in text and "not measured" in text and "an arm: " in text


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"steps": "adaptive"}, "decides its work as it runs"),
        ({"device": "cuda:0,cuda:1"}, "two at least half of that"),
        ({"compile": False}, "only for a compiled model"),
        ({"dtype": "float32"}, "no rate is known for float32"),
        ({"attention": "math"}, "no rate is known for --attention math"),
    ],
)
@pytest.mark.slow
def test_no_figure_where_it_would_mislead(capsys, settings, said):
    text = printed(capsys, "h100", **settings)
    assert said in text.splitlines()[-1] and "\nestimate" not in text and "an arm" not in text


def test_a_present_gpu_is_known_by_its_whole_name_and_an_unknown_one_costs_no_count(capsys, monkeypatch):
    def on(name):
        card = Machine((torch.device("cuda", 0),), "gpu", name, 78 * GIB)
        monkeypatch.setattr(machine, "inspect_machine", lambda _: card)
        return printed(capsys, None)

    assert "\nestimate: " in on("NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(dry_run, "count_model", lambda *_: pytest.fail("counted"))
    for name in ("NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 3g.40gb"):
        assert f"no rates are known for {name}; plan --gpu takes h100" in on(name)
    assert "no rates are known for a GPU" in printed(capsys, None, memory=80 * GIB)


def test_what_a_gpu_cannot_do_is_refused_before_any_download(capsys, monkeypatch):
    with pytest.raises(StartupError, match=r"nvfp4 needs .* has 9\.0; use --dtype fp8 or bfloat16"):
        printed(capsys, "h100", dtype="nvfp4")
    assert "\nestimate" not in capsys.readouterr().out
    with pytest.raises(StartupError, match="has one GPU"):
        printed(capsys, "dgx-spark", device="cuda:0,cuda:1")

    card = Machine((torch.device("cuda", 0),), "gpu", "NVIDIA A100", 78 * GIB, capability=(8, 0))
    monkeypatch.setattr(start, "inspect_machine", lambda *_, rank: card)
    start.check_fit(droid(), make_config(DROID))
    for dtype in ("fp8", "nvfp4"):
        with pytest.raises(StartupError, match=rf"{dtype} needs .*A100 has 8\.0; use --dtype bfloat16$"):
            start.check_fit(droid(), make_config(DROID, dtype=dtype))


def test_a_family_that_cannot_be_counted_gets_no_estimate(capsys, monkeypatch):
    monkeypatch.setattr(dry_run, "load_dry", lambda *_: 1 / 0)
    figures = printed(capsys, "h100", as_json=True)
    assert figures["estimate"] is figures["tflop_per_call"] is None and "not be counted" in figures["why_no_estimate"]


@pytest.mark.slow
def test_a_robot_that_commits_is_counted_with_a_full_cache_at_its_own_steps_and_depth(capsys):
    settings = {"embodiment": SMALL, "sampling": FEW_STEPS}
    config = make_config(TINY, **settings)
    model = open_model(config, dry=True)
    placement = make_plan(model.policy, config, imagined_gpus(1, None, KNOWN_GPUS["h100"])).placement
    work = count_model(config, model, placement)
    assert work == count_work(model.policy, placement) and len(work.calls) == 1  # the shallow walk changes nothing
    text = printed(capsys, "h100", TINY, **settings)
    assert "with a full cache" in text and "cannot be asked ahead, and it has no control rate" in text


def at_full_size(model, gpus, **settings):
    config = make_config(model, **settings)
    opened = open_model(config, dry=True)
    plans = [make_plan(opened.policy, config, imagined_gpus(1, None, KNOWN_GPUS[gpu])) for gpu in gpus]
    work = count_model(config, opened, plans[0].placement)
    estimates = [estimate(work, plan, "auto", opened.policy.robots[None]) for plan in plans]
    print(model, settings, f"{work.tflop_per_call:.0f} TFLOP", dict(zip(gpus, estimates, strict=True)))
    return SimpleNamespace(work=work, estimates=estimates, seconds=[each.peak.seconds_per_chunk for each in estimates])


# The expected seconds were calculated apart from this code, from such rates and the layers' sizes.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected", "layer_bytes"),
    [
        ({"steps": "8"}, {"h100": 1.46, "dgx-spark": 12.3}, 1.3e9),
        ({"dtype": "fp8", "steps": "0,1,6,11"}, {"h100": 0.57, "dgx-spark": 4.6}, 1.45e9),
        ({"dtype": "nvfp4", "steps": "0,1,6,11", "sampling": ["guidance_scale=1"]}, {"dgx-spark": 2.2}, 1.45e9),
    ],
    ids=["bfloat16", "fp8", "nvfp4"],
)
def test_the_14b_model_takes_what_was_calculated(settings, expected, layer_bytes):
    result = at_full_size("random-14b", list(expected), **settings)
    assert result.seconds == pytest.approx(list(expected.values()), rel=0.25)

    # A layer's matmuls in a pass of both branches, against the budgets of `make check-traffic`.
    linears = [product for product in result.work.calls[-1].elements() if product.kind == "linear"]
    layer_flops = 2 * 3570 * 5120 * (6 * 5120 + 2 * 13824)
    layers = sum(product.flops for product in linears) / layer_flops
    assert sum(map(traffic_bytes, linears)) / layers == pytest.approx(layer_bytes, rel=0.05)


@pytest.mark.slow
def test_lingbot_takes_what_was_calculated():
    result = at_full_size("random-lingbot", ["h100"])
    assert 175 < result.work.tflop_per_call <= 190 and result.seconds == pytest.approx([0.48], rel=0.25)
    assert result.estimates[0].sustained.seconds_per_chunk == pytest.approx(0.75, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "slow_end", "verdict"), [("bfloat16", 0.86, False), ("fp8", 0.63, None)])
def test_at_four_steps_only_fp8_may_keep_an_arm_moving_on_an_h100(capsys, dtype, slow_end, verdict):
    figures = printed(capsys, "h100", "random-14b", as_json=True, dtype=dtype, steps="0,1,6,11")
    assert figures["estimate"]["sustained"]["seconds_per_chunk"] == pytest.approx(slow_end, rel=0.1)
    assert figures["arm_keeps_moving"] is verdict
