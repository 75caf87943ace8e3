"""A model family from another package."""

import importlib
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from dreamserve.errors import StartupError
from dreamserve.policy import BlockNeed, Outcome
from dreamserve.runner.warmup import warm_up
from tests.support.checkpoints import make_runner, open_model
from tests.support.episodes import ROOT
from tests.support.servers import serve_process

FAMILY = ROOT / "examples" / "echo_family"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*pip, target, FAMILY], check=True)
    return target


def test_it_is_served_with_eviction_and_durable_sessions(installed, tmp_path):
    def ask(robot, name, step, **keys):
        """Robot a's poses are 0.1, 0.2, ..., and robot b's the same below zero."""
        sign = 1 if name == "a" else -1
        request = {"camera": np.zeros((48, 64, 3), np.uint8), "joints": [sign * step / 10] * 2, "prompt": ""}
        reply = robot.ask(request | {"session_id": name, "sampling_params": {"speed": 2}} | keys)
        np.testing.assert_allclose(reply["actions"][-1], sign * (1 + step) / 20, atol=1e-6)  # the mean of them all
        return reply["session"]["history"]

    arguments = (FAMILY / "checkpoint", "--kv-blocks", 4, "--state-dir", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(installed)}
    with serve_process(*arguments, env=environment) as server:
        robot = server.robot()
        assert [ask(robot, name, step) for step in (1, 2, 3) for name in "ab"][-3:] == ["kept", "kept", "rebuilt"]
        assert "from 0 to 2" in server.robot().refused({"sampling_params": {"speed": 3}})
        assert "['speed']" in server.robot().refused({"seed": 1})
        assert "no video" in server.robot().refused({"return_video": True})
    with serve_process(*arguments, env=environment) as server:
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


def test_the_server_names_none_of_dreamzeros_internals():
    internals = re.compile(r"dreamserve_dreamzero|umt5|unipc|\bvae\b|\bwan2?\b|guidance|latent|denois|oxe_droid", re.I)
    sources = {path: path.read_text() for path in (ROOT / "dreamserve").rglob("*.py")}
    assert len(sources) > 40
    assert {path.name: found for path, text in sources.items() if (found := internals.findall(text))} == {}
