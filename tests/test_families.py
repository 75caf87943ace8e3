"""A model family from another package."""

import importlib
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import dreamserve
from dreamserve.errors import StartupError
from dreamserve.policy import BlockNeed, Outcome
from dreamserve.robot import Camera
from dreamserve.runner.warmup import warm_up
from tests.support.checkpoints import make_runner, open_model
from tests.support.episodes import ROOT
from tests.support.servers import raising, serve_process

FAMILY = ROOT / "examples" / "echo_family"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*pip, target, FAMILY], check=True)
    return target


@pytest.mark.slow
def test_it_is_served_with_eviction_and_durable_sessions(installed, tmp_path):
    def ask(robot, name, step, **keys):
        """Robot a's poses are 0.1, 0.2, ..., and robot b's the same below zero."""
        sign = 1 if name == "a" else -1
        request = {"camera": np.zeros((48, 64, 3), np.uint8), "joints": [sign * step / 10] * 2, "prompt": ""}
        reply = robot.ask(request | {"session_id": name, "sampling_params": {"speed": 2}} | keys)
        np.testing.assert_allclose(reply["actions"][-1], sign * (1 + step) / 20, atol=1e-6)  # the mean of them all
        return reply["session"]["history"]

    arguments = (FAMILY / "checkpoint", "--kv-blocks", 4, "--state-dir", tmp_path)
    prelude = f"import sys; sys.path.append({str(installed)!r})"
    with serve_process(*arguments, prelude=prelude) as server:
        robot = server.robot()
        assert [ask(robot, name, step) for step in (1, 2, 3) for name in "ab"][-3:] == ["kept", "kept", "rebuilt"]
        assert "from 0 to 2" in server.robot().refused({"sampling_params": {"speed": 3}})
        assert "['speed']" in server.robot().refused({"seed": 1})
        assert "no video" in server.robot().refused({"return_video": True})
    with serve_process(*arguments, prelude=prelude) as server:
        assert [ask(server.robot(), name, 4) for name in "ab"] == ["rebuilt", "rebuilt"]


def test_an_unknown_architecture_lists_the_known_and_an_unused_option_is_refused(installed, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(installed)
    (tmp_path / "config.json").write_text('{"architectures": ["Pi0"]}')
    with pytest.raises(StartupError, match="'Pi0'") as error:
        open_model(tmp_path)
    assert "Echo (echo_family)" in str(error.value) and "VLA (dreamserve_dreamzero)" in str(error.value)
    with pytest.raises(StartupError, match="no use for the option 'steps'"):
        open_model(FAMILY / "checkpoint", steps=5)


@pytest.fixture
def echo(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    return importlib.import_module("echo_family")


def test_warm_up_finds_a_broken_rebuild_in_a_window_that_never_grows(echo, monkeypatch):
    def step_without_a_rebuild(model, journal, request, lease):
        block = lease.keys[0][lease.blocks[0]]
        if not journal:
            block.fill_(1)
        return Outcome({"started": np.ones(1)}, np.full((8, 2), block.nan_to_num().sum().item()), 1)

    monkeypatch.setattr(echo.EchoPolicy, "blocks", lambda _, journal, *__: BlockNeed(1, len(journal), 1))
    monkeypatch.setattr(echo.EchoModel, "step", step_without_a_rebuild)
    with pytest.raises(StartupError, match="a rebuilt session's actions differ"):
        warm_up(make_runner(FAMILY / "checkpoint"))


@pytest.mark.parametrize("mistake", ["camera", "footprint", "identities"])
def test_a_familys_mistake_is_named(echo, monkeypatch, mistake):
    if mistake == "camera":
        monkeypatch.setattr(echo, "ROBOT", replace(echo.ROBOT, cameras=()))
    elif mistake == "footprint":
        monkeypatch.setattr(echo, "WINDOW", 0)
    else:
        monkeypatch.setattr(echo.EchoModel, "__init__", lambda *_: None)
    with pytest.raises(StartupError, match=mistake):
        make_runner(FAMILY / "checkpoint")


REQUEST = {"camera": np.zeros((48, 64, 3), np.uint8), "joints": [0.5, 0.5], "prompt": "", "session_id": "arm"}


@pytest.mark.parametrize(
    ("method", "mistake", "said"),
    [
        ("blocks", raising(KeyError("poses")), "could not count the step's blocks: KeyError"),
        ("blocks", lambda *_: None, "could not count"),
        ("blocks", lambda *_: BlockNeed(1.5, 0, 0), "could not count"),
        ("blocks", lambda *_: BlockNeed(1, 2, 1), "more blocks than it holds"),
        ("blocks", lambda *_: BlockNeed(10**9, 0, 0), "pool is exhausted"),
        ("prepare", raising(StopIteration()), "could not prepare the request: StopIteration"),
        ("picture", raising(ValueError("no")), "could not prepare"),
    ],
)
def test_a_mistake_of_the_policy_costs_one_request(echo, serve, monkeypatch, method, mistake, said):
    server = serve(FAMILY / "checkpoint")
    robot = server.robot()
    robot.ask(REQUEST)
    with monkeypatch.context() as patch:
        patch.setattr(echo.EchoPolicy, method, mistake)
        robot.send(REQUEST)
        assert said in robot.error(1011)
    assert server.robot().ask(REQUEST | {"prompt": "again"})["session"]["step"] == 2


def with_a_note(step):
    """Its journal gains an array that no file can hold."""

    def noting(*given):
        outcome = step(*given)
        return replace(outcome, journal={**outcome.journal, "note": np.array(["text"])})

    return noting


def test_a_journal_that_cannot_be_saved_stops_start_up_or_else_costs_one_request(echo, serve, monkeypatch, tmp_path):
    server = serve(FAMILY / "checkpoint", state_dir=tmp_path / "running", warm_up=True)
    robot = server.robot()
    robot.ask(REQUEST)
    with monkeypatch.context() as patch:
        patch.setattr(echo.EchoModel, "step", with_a_note(echo.EchoModel.step))
        robot.send(REQUEST)
        assert "'note' cannot be saved" in robot.error(1011)
        with pytest.raises(StartupError, match=r"warm-up failed.*'note' cannot be saved"):
            dreamserve.load(FAMILY / "checkpoint", device="cpu", state_dir=tmp_path / "starting")
        dreamserve.load(FAMILY / "checkpoint", device="cpu").close()  # where nothing is saved, it does no harm
    assert server.robot().ask(REQUEST | {"prompt": "again"})["session"]["step"] == 2


@pytest.mark.parametrize("wrong_from", [None, 5, 6, 7, 8])
def test_warm_up_checks_the_rebuild_of_a_window_that_has_slid(echo, monkeypatch, wrong_from):
    def blocks(policy, journal, request, ranks):
        past = int(journal.get("steps", 0))
        return BlockNeed(min(past + 1, 4), min(past, 4), min(past + 1, 4))

    def step(model, journal, request, lease):
        """A ring of four blocks, each holding its step's number. At one step, the rebuild forgets that it turns."""
        past, pool = int(journal.get("steps", 0)), lease.keys[0]
        for earlier in () if lease.filled else range(4 if past == wrong_from else past):
            pool[lease.blocks[earlier % 4]] = earlier
        pool[lease.blocks[past % 4]] = past
        return Outcome({"steps": np.array(past + 1)}, np.full((8, 2), pool[list(lease.blocks)].sum().item()), 1)

    monkeypatch.setattr(echo.EchoPolicy, "blocks", blocks)
    monkeypatch.setattr(echo.EchoModel, "step", step)
    with pytest.raises(StartupError, match="rebuild is wrong") if wrong_from else nullcontext():
        warm_up(make_runner(FAMILY / "checkpoint"))


def test_warm_up_ends_if_the_blocks_never_stop_growing(echo, monkeypatch):
    monkeypatch.setattr(echo.EchoPolicy, "blocks", lambda _, j, *__: BlockNeed(1 + 4 * len(j), 0, 1))
    with pytest.raises(StartupError, match="needs 5 blocks, and the footprint's window has 4"):
        warm_up(make_runner(FAMILY / "checkpoint"))


def test_a_request_without_a_camera_is_refused_even_if_all_are_optional(echo, serve, monkeypatch):
    monkeypatch.setattr(echo, "ROBOT", replace(echo.ROBOT, cameras=(Camera("camera", 48, 64, optional=True),)))
    assert "at least one camera" in serve(FAMILY / "checkpoint").robot().refused(REQUEST | {"camera": None})
