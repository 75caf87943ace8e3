"""The commands, as processes."""

import hashlib
import json
import os
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch

from tests.support.checkpoints import copy_checkpoint, open_model
from tests.support.episodes import DROID
from tests.support.servers import run_command, serve_process

COMMIT = "1" * 40


def assert_one_line(result, said):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and said in result.stderr, result.stderr


def test_a_wrong_path():
    assert_one_line(run_command("serve", "/no/such/model", "--port", 0), "'/no/such/model' does not exist")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_command("serve", "--port", taken.getsockname()[1]), "already in use")


def test_a_missing_gpu():
    missing = f"cuda:{torch.cuda.device_count()}"
    assert_one_line(run_command("serve", DROID, "--port", 0, "--device", missing), "needs a GPU that is missing")


def hub_environment(port, cache):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}


def test_a_hub_that_cannot_be_reached(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run_command("serve", "owner/model", "--port", 0, **hub_environment(closed.getsockname()[1], tmp_path))
    assert_one_line(result, "could not be fetched from the hub")


@pytest.fixture
def hub(tmp_path):
    """Serves the small checkpoint as owner/model, and notes the files that were downloaded whole."""
    folder, downloads = copy_checkpoint("droid", tmp_path / "repository"), set()
    (folder / "trainer_state.json").write_text("{}")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = re.fullmatch(rf"/owner/model/resolve/(?:main|{COMMIT})/(.+)", self.path)
            found = asked and (folder / asked[1]).is_file()
            content = (folder / asked[1]).read_bytes() if found else b""
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content = content[int(part[1]) : int(part[2]) + 1]
            elif found and self.command == "GET":
                downloads.add(asked[1])
            self.send_response(404 if not found else 206 if part else 200)
            headers |= {} if found else {"X-Error-Code": "EntryNotFound" if asked else "RepoNotFound"}
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hub_environment(server.server_port, tmp_path / "cache"), downloads
        server.shutdown()


def test_a_hub_model_downloads_only_what_is_needed_and_then_serves_offline(hub, chunks):
    environment, downloads = hub
    assert_one_line(run_command("plan", "owner/typo", **environment), "neither a folder nor a repository")
    planned = run_command("plan", "owner/model", "--device", "cpu", **environment)
    assert "block: 36,864 bytes" in planned.stdout and "assumed" not in planned.stdout, planned.stderr
    small = {"config.json", "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json", "model.safetensors.index.json"}
    assert downloads == small

    for offline in "01":
        with serve_process(
            "owner/model", "--device", "cpu", env=os.environ | environment | {"HF_HUB_OFFLINE": offline}
        ) as server:
            chunks.play(server.robot(), [0])
    assert downloads - small == {"tokenizer/tokenizer.json", *(shard.name for shard in DROID.glob("*.safetensors"))}


def test_a_model_and_a_tokenizer_downloaded_beforehand_need_no_hub(tmp_path, monkeypatch):
    revision = "66cb9e7e85526fe440a945569e42c72fb6cbc0ad"
    model = copy_checkpoint("droid", tmp_path / "models--owner--model" / "snapshots" / COMMIT)
    shutil.move(model / "tokenizer", tmp_path / "models--google--umt5-xxl" / "snapshots" / revision)
    (refs := tmp_path / "models--owner--model" / "refs").mkdir()
    (refs / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert huggingface_hub.is_offline_mode()
    assert open_model("owner/model").blueprint.tokenize("the cup") == open_model(DROID).blueprint.tokenize("the cup")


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
    result = run_command("bench", "demo", *options)
    assert result.returncode == 0, result.stderr
    figures, trace = (json.loads(file.read_text()) for file in files.values())
    assert ["rebuild" in call["stages"] for call in figures["rebuilt"]["calls"]] == [False, True, True, True]
    assert ["image" in call["stages"] for call in figures["baseline"]["calls"]] == [True, False, False, False]
    assert figures["socket"]["request_bytes"] > 2e6 and figures["socket"]["many"]["round_trip_ms"]["n"] == 24
    assert sum(event.get("name") == "denoise" for event in trace["traceEvents"]) == 4
    assert f"{figures['kept']['seconds_per_chunk']['p50']:.3f}" in result.stdout and "(counted)" in result.stdout
