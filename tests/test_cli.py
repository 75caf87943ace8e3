"""The commands, as processes."""

import json
import socket
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.support.episodes import DROID, ROOT
from tests.support.servers import run_command, run_forked


def assert_one_line(result, said):
    lines = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 1 and len(lines) == 1 and said in lines[0], result.stderr


@pytest.mark.slow
def test_a_wrong_path():
    assert_one_line(run_command("serve", "/no/such/model", "--port", 0), "'/no/such/model' does not exist")


@pytest.mark.slow
def test_a_config_in_the_place_of_a_model():
    assert_one_line(run_command("serve", ROOT / "configs/demo.yaml"), "give it with --config")


@pytest.mark.slow
def test_a_misspelt_flag_is_shown_with_the_commands_own():
    result = run_command("serve", "demo", "--prot", 1)
    assert result.returncode == 2 and "[--port PORT]" in result.stderr and "arguments: --prot 1" in result.stderr


@pytest.mark.slow
def test_an_unusable_home_folder(tmp_path):
    (home := tmp_path / "home").write_text("a file, in which no folder can be made")
    unset = dict.fromkeys(["XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"], "")
    result = run_command("serve", "demo", "--port", 0, HOME=str(home), **unset)
    assert_one_line(result, "name another with --state-dir, or give --state-dir none")


@pytest.mark.slow
def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_command("serve", "--port", taken.getsockname()[1]), "already in use")


@pytest.mark.slow
def test_a_missing_gpu():
    missing = f"cuda:{torch.cuda.device_count()}"
    assert_one_line(run_forked("serve", DROID, "--port", 0, "--device", missing), "needs a GPU that is missing")
    assert_one_line(run_forked("plan", DROID, "--device", missing), "give --gpu or --memory")


@pytest.mark.parametrize("command", [["serve", "--port", "{port}"], ["plan"], ["bench"]], ids=lambda words: words[0])
@pytest.mark.slow
def test_a_command_speaks_before_its_heavy_imports_and_its_port_refuses_until_it_can_answer(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    program = f"""
        import sys
        class Pause:
            def find_spec(self, name, *_):
                if name in ("torch", "huggingface_hub", "fastapi"):
                    print("paused", file=sys.stderr, flush=True)
                    sys.stdin.read()
        sys.meta_path.insert(0, Pause())
        from dreamserve.cli import main
        main({[word.format(port=address[1]) for word in command]} + ["demo"])
    """
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], **pipes) as process:
        try:
            assert "reading demo" in process.stderr.readline() and process.stderr.readline() == "paused\n"
            if command[0] == "serve":
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection(address)
                assert_one_line(run_command("serve", "--port", address[1]), "already in use")
        finally:
            process.kill()


@pytest.mark.slow
def test_bench_writes_its_figures_and_a_trace(tmp_path):
    files = {"--json": tmp_path / "bench.json", "--trace": tmp_path / "trace.json"}
    options = (
        "--device",
        "cpu",
        "--steps",
        "0,1",
        "--layers",
        1,
        "--windows",
        1,
        "--robots",
        2,
        *sum(files.items(), ()),
    )
    result = run_forked("bench", "demo", *options)
    assert result.returncode == 0, result.stderr
    assert "timing 1 windows" in result.stderr and "has ended" not in result.stderr
    figures, trace = (json.loads(file.read_text()) for file in files.values())
    assert ["rebuild" in call["stages"] for call in figures["rebuilt"]["calls"]] == [False, True, True, True]
    assert ["image" in call["stages"] for call in figures["baseline"]["calls"]] == [True, False, False, False]
    assert figures["socket"]["request_bytes"] > 2e6 and len(figures["by_robots"]) == 4
    assert sum(event.get("name") == "denoise" for event in trace["traceEvents"]) == 4
    assert figures["sampling"]["steps"] == [0, 1] and "steps 0,1 (2)" in result.stdout
    assert f"{figures['kept']['seconds_per_chunk']['p50']:.3f}" in result.stdout and "(counted)" in result.stdout
