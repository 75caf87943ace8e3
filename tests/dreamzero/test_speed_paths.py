"""Compilation, FP8, the baseline and the host's text encoder: each must leave the actions as they are, or say so."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from dreamserve.bench.report import format_report
from dreamserve.bench.suite import run_suite
from dreamserve.errors import StartupError
from dreamserve.runner.warmup import warm_up
from dreamserve_wan import model, text
from dreamserve_wan.compilation import Compiler
from dreamserve_wan.quantization.fp8 import Fp8Linear, quantize
from tests.support.checkpoints import make_runner, needs_cpu_fp8, read_tensors, run_alone
from tests.support.episodes import CHECKPOINTS, DROID, episode, needs_reference
from tests.support.servers import make_config, serve_process

ADAPTER = [f"tuned={CHECKPOINTS / 'droid-lora'}"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compiled_runner(monkeypatch, backend, **settings):
    monkeypatch.setattr(model, "Compiler", partial(Compiler, backend=backend))
    runner = make_runner(DROID, compile=True, **settings)
    warm_up(runner)
    return runner


def check_episode(runner, name, **keys):
    recorded = episode(name)
    for call, actions in enumerate(run_alone(runner, [request | keys for request in recorded.requests])):
        recorded.check(call, actions)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"adapter": ADAPTER}, pytest.param({"dtype": "fp8", "steps": "0"}, marks=needs_cpu_fp8)],
    ids=["adapters", "fp8"],
)
def test_warm_up_compiles_whole_graphs_and_nothing_compiles_after_it(monkeypatch, chunks, settings):
    graphs = []
    runner = compiled_runner(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph.forward, **settings)
    # Two halves, for three kinds of pass in one branch and in two; one of two branches that are held; the VAE's widths.
    assert len(graphs) == 12 + 1 + 3
    prompts = episode("prompts").requests
    for keys in (
        {"return_video": True},
        {"sampling_params": {"steps": "adaptive"}},
        {"sampling_params": {"steps": [0]}},
        {"sampling_params": {"steps": [0], "guidance_scale": 1}, "return_video": True},
    ):
        run_alone(runner, [request | keys for request in (*chunks.requests[:2], prompts[4], prompts[7])])
    if "adapter" in settings:
        check_episode(runner, "lora", adapter="tuned")
        check_episode(runner, "chunks")
    assert len(graphs) == 12 + 1 + 3


@pytest.mark.slow
def test_a_failed_compilation_is_said_and_served_eagerly(monkeypatch, caplog):
    graphs = []

    def fails_midway(graph, inputs):
        graphs.append(graph)
        if len(graphs) == 3:
            raise RuntimeError("no C compiler")
        return graph.forward

    with caplog.at_level(logging.WARNING):
        runner = compiled_runner(monkeypatch, fails_midway)
    assert "compilation failed" in caplog.text and "no C compiler" in caplog.text
    check_episode(runner, "uneven-frames")
    assert len(graphs) == 3 and runner.runtime["compile"] is False


@pytest.mark.slow
def test_bench_says_that_compilation_is_off_after_it_failed(monkeypatch):
    monkeypatch.setattr(model, "Compiler", partial(Compiler, backend=lambda *_: 1 / 0))
    figures = run_suite(make_config("demo", compile=True, steps="0"), layers=1, windows=1, robots=0, trace=None)
    assert figures["compile"] is False and "compile off, attention flash" in format_report(figures)


def test_inductor_is_told_to_time_nothing_and_which_attention_kernel_it_caches(monkeypatch):
    given = []
    monkeypatch.setattr(torch, "compile", lambda function, **settings: given.append(settings["options"]) or function)
    for attention in ("flash", "math"):
        make_runner(DROID, compile=True, attention=attention)
    assert all(options["deterministic"] for options in given) and given[0] != given[-1]


@pytest.mark.slow
@needs_reference
@pytest.mark.long
def test_two_compiling_processes_give_the_same_bits_on_real_footage(tmp_path):
    footage = episode("footage")

    def play(cache):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
        with serve_process(footage.checkpoint, "--device", "cpu", "--compile", "true", env=environment) as server:
            robot = server.robot()
            replies = [footage.check(call, robot.ask(request)) for call, request in enumerate(footage.requests)]
            assert server.status()["runtime"]["compile"] and any(cache.rglob("*.so"))
        return [reply["actions"].tobytes() for reply in replies]

    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(play, [tmp_path / "first", tmp_path / "second"]))
    assert runs[0] == runs[1]


@pytest.mark.slow
def test_inductor_gives_the_recorded_actions(serve, caplog):
    server = serve(compile=True, patience=1200)
    assert "compilation failed" not in caplog.text
    with torch.compiler.set_stance("fail_on_recompile"):
        for name in ("chunks", "single-frames", "uneven-frames", "prompts"):
            episode(name).play(server.robot("/?history=on"))
        for name in ("steps-5", "steps-6", "steps-7", "steps-16", "steps-adaptive"):
            episode(name).play(server.robot(), sampling_params={"steps": episode(name).steps})


def test_the_baseline_computes_the_same_in_twice_the_passes(chunks):
    runner, batches = make_runner(DROID), []
    runner.model.network.transformer.head.register_forward_hook(lambda _, inputs, output: batches.append(len(output)))
    run_alone(runner, chunks.requests[:1])
    assert batches == [2] * 7 + [1]
    with runner.model.baseline():
        chunks.check(0, run_alone(runner, chunks.requests[:1])[0])
    assert batches[8:] == [1] * 15


@needs_cpu_fp8
def test_fp8_weights_are_quantised_by_row_as_they_load():
    layer = make_runner(DROID, dtype="fp8").model.network.transformer.blocks[0].self_attn.qkv
    stored = read_tensors(DROID)
    weight = torch.cat([stored[f"action_head.model.blocks.0.self_attn.{part}.weight"] for part in "qkv"]).float()
    assert isinstance(layer, Fp8Linear) and layer.weight.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(layer.scale, weight.abs().amax(1, keepdim=True) / 448)
    torch.testing.assert_close(layer.weight.float() * layer.scale, weight, rtol=1 / 16, atol=1e-5)
    assert quantize(torch.zeros(1, 16))[0].float().eq(0).all()


@pytest.mark.parametrize("fault", ["cannot run", "gives wrong products"])
def test_fp8_is_refused_where_it_does_not_work(monkeypatch, fault):
    def broken(x, weight, *arguments, **options):
        if fault == "cannot run":
            raise RuntimeError("no kernel image")
        return torch.zeros(len(x), weight.shape[1])

    monkeypatch.setattr(torch, "_scaled_mm", broken)
    with pytest.raises(StartupError, match=f"fp8 {fault}.*bfloat16"):
        make_runner(DROID, dtype="fp8")


def test_the_prompt_cache_is_bounded_and_a_miss_changes_nothing(monkeypatch, chunks):
    monkeypatch.setattr(text, "CACHED_PROMPTS", 2)
    runner, encoded = make_runner(DROID, steps="0"), []
    runner.model.network.text.register_forward_hook(lambda *_: encoded.append(1))
    actions = [run_alone(runner, [chunks.requests[0] | {"prompt": prompt}])[0] for prompt in "aabca"]
    assert len(encoded) == 4
    np.testing.assert_array_equal(actions[0], actions[-1])


def test_an_offloaded_text_encoder_is_allocated_on_the_host():
    network = make_runner(DROID).model.network
    network.allocate(torch.device("meta"), text_device=torch.device("cpu"))
    on_host = {name.partition(".")[0] for name, parameter in network.named_parameters() if parameter.is_cpu}
    assert on_host == {"text"} and all(parameter.is_cpu for parameter in network.text.parameters())
