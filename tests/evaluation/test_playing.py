"""Restarts, failures, Ctrl-C and fleets."""

import json
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

from dreamserve.errors import StartupError
from dreamserve.evaluation.servers import Server
from dreamserve.recording.format import open_recording
from dreamserve_client.background import in_background
from tests.support.datasets import ECHO, evaluate, install_echo, steps_run
from tests.support.namespace import in_namespace
from tests.support.robots import PATIENCE
from tests.support.servers import COMMAND, serve_process, wait_for


class Pause:
    """Holds a server's nth step, until `resume` is set."""

    def __init__(self, server, nth):
        self.reached, self.resume = threading.Event(), threading.Event()
        model, steps = server.engine.backend.runner.model, []

        def step(*arguments, run=model.step):
            steps.append(None)
            if len(steps) == nth:
                self.reached.set()
                assert self.resume.wait(PATIENCE)
            return run(*arguments)

        model.step = step

    def __enter__(self):
        assert self.reached.wait(PATIENCE)

    def __exit__(self, *_):
        self.resume.set()


def start_evaluating(*words):
    return in_background(lambda: evaluate(*words))


def restart_at(step, server, start, *words):
    """Evaluates, while the server gives way to another on its port. Returns the future, and that server."""
    pause, figures = Pause(server, step), start_evaluating(*words)
    with pause:
        server.server.should_exit = True
        wait_for(lambda: server.engine.backend.draining)
    server.stop()
    return figures, start(server.url.rpartition(":")[2])


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.slow
def test_a_restart_changes_no_figure(serve_echo, demos, tmp_path, durable):
    settings = {"state_dir": tmp_path / "state"} if durable else {}
    expected, server = evaluate(demos, serve_echo().url)["servers"][0], serve_echo(**settings)
    figures, again = restart_at(5, server, lambda port: serve_echo(port=port, **settings), demos, server.url)
    assert figures.result(PATIENCE)["servers"][0]["mae_by_episode"] == expected["mae_by_episode"]
    # The five steps were an episode and two thirds. Without their history, those two thirds are played again.
    assert again.status()["steps"]["new"] == (1 if durable else 2) and again.status()["sessions"]["count"] == 0


@pytest.mark.parametrize("step", [5, 6])
def test_a_server_that_comes_back_as_another_ends_the_run_and_keeps_what_is_done(serve_echo, demos, tmp_path, step):
    server, saved = serve_echo(), tmp_path / "saved"
    words = (demos, server.url, "--save", saved)
    figures, _ = restart_at(step, server, lambda port: serve_echo(2, port=port), *words)
    with pytest.raises(StartupError, match="come back as another server: identity is"):
        figures.result(PATIENCE)
    assert evaluate(demos, saved)["episodes"] == [0]


def test_a_step_that_keeps_failing_is_named_and_the_rest_is_reported(serve_echo, demos, tmp_path):
    server = serve_echo()
    model = server.engine.backend.runner.model
    model.step = lambda *arguments, run=model.step: run(*arguments) if server.status()["steps"]["new"] < 2 else 1 / 0
    with pytest.raises(StartupError, match=r"episode 1 on ws.*failed 3 times.*ZeroDivisionError"):
        evaluate(demos, server.url, "--json", tmp_path / "figures.json")
    assert json.loads((tmp_path / "figures.json").read_text())["episodes"] == [0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_keeps_what_is_done_and_the_same_command_goes_on(serve_echo, demos, tmp_path, number):
    server, file = serve_echo(), tmp_path / "figures.json"
    pause, words = Pause(server, 8), [demos, server.url, "--save", tmp_path / "saved"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "eval", *words, "--json", file], **options) as process, pause:
        process.stdout.close()  # as when the output goes through `tee`, which Ctrl-C ends as well
        process.send_signal(number)
        log = process.stderr.read()
        process.wait(PATIENCE)
    assert process.returncode == 128 + number and "Traceback" not in log and "played episode 1 (2 of 3)" in log
    kept = json.loads(file.read_text())
    assert kept["episodes"] == [0, 1] and not kept["complete"] and "these are 2 of its 3 episodes" in kept["notes"][0]
    wait_for(lambda: server.status()["sessions"]["count"] == server.status()["queue"]["running"] == 0)

    before, figures = server.status()["steps"]["new"], evaluate(*words)
    assert figures["complete"] and server.status()["steps"]["new"] == before + 1
    assert figures["servers"][0]["mae"] == evaluate(demos, server.url)["servers"][0]["mae"]


def test_the_url_keeps_its_options_and_nothing_is_recorded(serve_echo, demos, tmp_path):
    server = serve_echo(record=tmp_path / "recordings")
    assert (
        Server(f"{server.http_url}/?record=on&reply=array", None)
        .address.unrecorded_url()
        .endswith("/?reply=array&record=off")
    )
    assert evaluate(demos, f"{server.http_url}/?reply=map")["complete"]
    server.robot().ask({"camera": np.zeros((48, 64, 3), np.uint8), "joints": [0, 0], "prompt": "a robot's own"})
    server.stop()
    assert len(open_recording(tmp_path / "recordings")) == 1


def test_two_servers_play_at_once(serve_echo, demos):
    first, second = serve_echo(), serve_echo()
    pause, figures = Pause(first, 1), start_evaluating(demos, first.url, second.url)
    with pause:
        wait_for(lambda: steps_run(second) == 9)
    assert figures.result(PATIENCE)["complete"]


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_a_fleet_plays_episodes_side_by_side(demos, tmp_path):
    path = os.pathsep.join([*install_echo(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    words, environment = (ECHO / "checkpoint", "--replicas", 2, "--device", "cpu"), os.environ | {"PYTHONPATH": path}
    with serve_process(*words, env=environment) as fleet:
        wait_for(lambda: [replica["state"] for replica in fleet.status()["replicas"]] == ["ready"] * 2, 300)
        pids = [replica["pid"] for replica in fleet.status()["replicas"]]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        figures = start_evaluating(demos, fleet.url)
        wait_for(lambda: sum(fleet.status()["queue"].values()) == 2)  # a request for each, before any is answered
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        together = figures.result(PATIENCE)["servers"][0]["mae_by_episode"]["joints[0]"]
        alone = [evaluate(demos, fleet.url, "--episodes", index)["servers"][0]["mae"] for index in range(3)]
    assert together == pytest.approx([mae["joints[0]"] for mae in alone])
