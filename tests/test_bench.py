"""`bench` beside its estimate, and with a robot that commits."""

import json
from dataclasses import replace
from functools import partial

import pytest

from dreamserve.bench.report import format_report
from dreamserve.bench.robots import run_robot, sample_requests
from dreamserve.bench.suite import run_suite
from dreamserve.loading.families import open_model
from dreamserve.planning.known_gpus import KNOWN_GPUS
from dreamserve.runner.runner import Runner
from dreamserve_lingbot.robot import embodiment
from dreamserve_wan import model
from dreamserve_wan.compilation import Compiler
from tests.support.lingbot import SMALL, TINY
from tests.support.servers import make_config, serving

ONE_STEP = ["num_inference_steps=1", "action_num_inference_steps=1"]


@pytest.mark.slow
def test_the_measurement_stands_beside_the_estimate(monkeypatch):
    slow_gpu = replace(KNOWN_GPUS["h100"], device_name="the CPU", linear_tflops={"float32": 0.01})
    monkeypatch.setitem(KNOWN_GPUS, "cpu", slow_gpu)
    monkeypatch.setattr(model, "Compiler", partial(Compiler, backend="eager"))
    figures = run_suite(make_config("demo", compile=True, steps="0"), layers=1, windows=1, robots=0, trace=None)
    fast, measured = figures["estimate"]["seconds_per_chunk"], figures["kept"]["seconds_per_chunk"]["p50"]
    slow = sum(seconds for part, seconds in figures["estimate"]["sustained"]["parts"].items() if part != "front end")
    lines = format_report(figures).splitlines()
    served = next(index for index, line in enumerate(lines) if line.endswith("  served"))
    assert lines[served + 1].startswith(f"  {fast:.3f} to {slow:.3f}  estimated")
    assert f"{measured / slow:.2f} times" in lines[served + 1] and figures["why_no_estimate"] is None


@pytest.mark.slow
def test_a_robot_that_commits_with_a_long_window(monkeypatch, tmp_path):
    (robot := tmp_path / "long.json").write_text(json.dumps(json.loads(SMALL.read_text()) | {"attn_window": 20}))
    rebuilds, execute = [], Runner.execute

    def counting(self, journal, request, lease):
        rebuilds.append(not lease.filled)
        return execute(self, journal, request, lease)

    monkeypatch.setattr(Runner, "execute", counting)
    config, trace = make_config(TINY, embodiment=robot, sampling=ONE_STEP), tmp_path / "trace.json"
    figures = run_suite(config, layers=1, windows=1, robots=2, trace=trace)
    report, calls = format_report(figures), figures["kept"]["calls"]
    assert len(calls) == 12 and figures["kept"]["seconds_per_chunk"] == calls[-1]["seconds"]
    assert sum(rebuilds[:-80]) == 2  # before the robots' turns: warm-up's, and the one that is timed
    assert "rebuild" in figures["rebuilt"]["calls"][0]["stages"] and len(figures["baseline"]["calls"]) == 1
    assert figures["socket"]["plain"]["infer_ms"]["min"] > 0 and "robots in turns, on a pool for 2" in report
    assert [(many["robots"], many["round_trip_ms"]["n"]) for many in figures["by_robots"]] == [
        (n, 8 * n) for n in (1, 2, 3, 4)
    ]
    assert [many["found_their_blocks"] == 1 for many in figures["by_robots"]] == [True, True, False, False]
    assert sum(event.get("name") == "download" for event in json.loads(trace.read_text())["traceEvents"]) == 1
    header = next(line for line in report.splitlines() if line.startswith("ms, by call"))
    assert header.split()[3:] == ["1", "2", "3", "5", "7", "8", "10", "12"]
    assert "with a full cache" in report and "rebuilding 11 chunks first" in report and "branch" not in report
    assert figures["estimate"] is None and "no estimate: no rates are known for the CPU" in report


def test_a_robot_that_commits_starts_again_at_the_limit_and_ends_its_session(monkeypatch):
    monkeypatch.setattr(embodiment, "MAX_CHUNKS", 3)
    config = make_config(TINY, embodiment=SMALL)
    with serving(TINY, embodiment=SMALL, sampling=ONE_STEP) as server:
        robot = open_model(config, dry=True).policy.robots[None]
        samples = run_robot(server.url, robot, sample_requests(robot), 5)
        assert (server.status()["sessions"]["count"], server.blocks_held()) == (0, 0)
    assert len(samples) == 5 and all(0 < sample.infer_ms < sample.round_trip_ms for sample in samples)
