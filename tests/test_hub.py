"""Models from the hub: a restart never changes them, and a download costs no GPU memory and leaves no litter."""

import json
import os
import shutil
import signal
import socket
from types import SimpleNamespace

import huggingface_hub
import pytest

from dreamserve.errors import StartupError
from dreamserve.loading import hub as our_hub
from dreamserve.loading.families import open_model as open_with_downloads
from dreamserve_dreamzero.policy import DreamZeroPolicy
from tests.support import lingbot
from tests.support.checkpoints import copy_checkpoint, editing_tensors, open_model
from tests.support.episodes import CHECKPOINTS, DROID
from tests.support.hub import NAME, hub_environment, running_hub
from tests.support.robots import PATIENCE
from tests.support.servers import make_config, print_plan, serve_process, serving

SHARDS = sorted(shard.name for shard in DROID.glob("*.safetensors"))
QUICK = {"steps": "0", "kv_blocks": 14}

pytestmark = pytest.mark.real_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With the small checkpoint as its first commit. This process's client is pointed at it."""
    with running_hub() as hub:
        hub.first, hub.cache = hub.push(DROID, **{"trainer_state.json": b"{}"}), tmp_path / "home" / "hub"
        hub.environment = os.environ | hub_environment(hub.server_port, tmp_path / "home")
        point_client_at(hub.server_port, hub.cache, monkeypatch)
        yield hub


def point_client_at(port, cache, monkeypatch):
    constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(our_hub, "RETRY_SECONDS", (0, 0, 0))


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def push_other_weights(hub, tmp_path):
    folder = copy_checkpoint("droid", tmp_path / "retrained")
    with editing_tensors(folder) as tensors:
        tensors["action_head.model.head.head.bias"] += 1
    return hub.push(folder)


def served(model=NAME, **settings):
    with serving(model, **QUICK, **settings) as server:
        model = server.status()["model"]
        return model["revision"], model["identity"]


def planned(capsys, **settings):
    assert print_plan(make_config(NAME, **QUICK, **settings), None, as_json=True) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded_and_then_it_serves_offline(hub, chunks, capsys, monkeypatch):
    assert planned(capsys)["assumptions"] == []
    small = {"config.json", "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json", "model.safetensors.index.json"}
    assert set(hub.downloads) == small
    served()
    assert sorted(hub.downloads) == sorted({*small, "tokenizer/tokenizer.json", *SHARDS})
    go_offline(monkeypatch)
    with serving(NAME) as server:
        chunks.play(server.robot(), [0])


@pytest.mark.slow
def test_a_restart_serves_the_same_commit_until_another_is_asked_for(hub, tmp_path, capsys, caplog):
    first = served()
    assert first[0] == hub.first and f"{NAME} is at revision {hub.first}" in caplog.text
    newest = push_other_weights(hub, tmp_path)
    assert planned(capsys, revision="main")["revision"] == newest
    assert served() == first

    second = served(revision="main")
    assert second[0] == newest and second[1] != first[1]
    assert open_with_downloads(make_config(NAME)).commit == newest
    assert served(revision=hub.first) == first
    assert open_with_downloads(make_config(NAME)).commit == hub.first


def test_a_revision_that_fails_to_start_is_not_kept(hub, tmp_path, monkeypatch):
    served()
    push_other_weights(hub, tmp_path)
    monkeypatch.setattr(DreamZeroPolicy, "load", lambda *_: 1 / 0)
    with serving(NAME, revision="main", wait=False) as server:
        server.engine.backend.failed.result(PATIENCE)
    assert open_with_downloads(make_config(NAME)).commit == hub.first


@pytest.mark.parametrize("revision", [{}, {"revision": "main"}])
@pytest.mark.slow
def test_a_plan_after_a_new_readme_does_not_break_offline_serving(hub, capsys, monkeypatch, revision):
    before = served()
    hub.push(DROID, **{"README.md": b"new"})
    planned(capsys, **revision)
    go_offline(monkeypatch)
    assert served() == before


def test_weights_that_something_else_downloaded_are_served_even_if_main_has_moved(hub):
    for file in hub.commits[hub.first]:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.push(DROID, **{"README.md": b"new"})
    huggingface_hub.hf_hub_download(NAME, "README.md")
    assert open_with_downloads(make_config(NAME)).commit == hub.first


def test_a_tag_still_starts_offline(hub, monkeypatch):
    hub.refs["v1.0"] = hub.first
    before = served(revision="v1.0")
    go_offline(monkeypatch)
    assert served(revision="v1.0") == before


def test_a_base_is_held_too_and_other_processes_are_told_its_commit(hub, tmp_path):
    def commits(base, chosen=None):
        return open_with_downloads(make_config(CHECKPOINTS / "droid-lora", base=base), chosen).downloads.commits

    served(CHECKPOINTS / "droid-lora", base=NAME)
    newest = push_other_weights(hub, tmp_path)
    assert commits(NAME) == {(NAME, None): hub.first}
    assert commits(f"{NAME}@main") == {(NAME, "main"): newest}
    assert commits(NAME, {(NAME, None): newest}) == {(NAME, None): newest}


def test_a_repository_beside_one_of_its_older_revisions_keeps_its_own(hub, tmp_path):
    def start():
        downloads = our_hub.Downloads()
        for revision in (None, hub.first):
            downloads.open(NAME, revision).find("config.json")
        downloads.keep()
        return list(downloads.commits.values())

    newest = push_other_weights(hub, tmp_path)
    assert start() == start() == [newest, hub.first]


@pytest.mark.parametrize(
    ("model", "revision", "said"),
    [
        ("owner/typo", None, "neither a folder nor a model"),
        (NAME, "v9", "has no revision 'v9'"),
        (NAME, "f" * 40, "has no revision 'fff"),
        (NAME, "../../x", "expected a branch, tag or commit"),
        (f"{NAME}@a", "b", "keep one"),
        (DROID, "main", "not on the hub"),
        ("demo", "main", "not on the hub"),
    ],
)
def test_a_wrong_name_or_revision(hub, model, revision, said):
    with pytest.raises(StartupError, match=said):
        open_model(model, **({"revision": revision} if revision else {}))


def test_a_hub_that_cannot_be_reached(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_client_at(closed.getsockname()[1], tmp_path, monkeypatch)
        with pytest.raises(StartupError, match="could not be fetched from the hub"):
            open_model(NAME)


def test_a_header_is_asked_for_again_but_not_for_ever(hub):
    hub.failures = [503, 429]
    assert open_model(NAME).robots[None].name == "oxe_droid" and not hub.failures
    hub.failures = [503] * 5
    with pytest.raises(StartupError, match=r"could not be fetched.*503"):
        open_model(NAME)
    assert hub.failures == [503]


def test_the_disk_is_checked_and_the_weights_are_downloaded_before_any_are_placed(hub, monkeypatch):
    sizes, load, at_load = [len(hub.commits[hub.first][shard]) for shard in SHARDS], DreamZeroPolicy.load, []
    monkeypatch.setattr(DreamZeroPolicy, "load", lambda *given: at_load.append({*hub.downloads}) or load(*given))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(sizes) - 1))  # each alone would fit
        with serving(NAME, wait=False) as server:
            assert "HF_HOME" in server.engine.backend.failed.result(PATIENCE)
    assert not at_load and not {*SHARDS} & {*hub.downloads}
    served()
    assert {*SHARDS} <= at_load[0]


@pytest.mark.slow
def test_a_stop_during_a_download_is_clean_and_a_later_start_removes_its_file(hub):
    hub.stall = SHARDS[0]
    with serve_process(NAME, "--device", "cpu", wait=False, env=hub.environment) as server:
        assert hub.stalled.wait(PATIENCE) and [*hub.cache.rglob("*.incomplete")]
        assert server.http("/healthz")[0] == 503
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
    hub.stall = None
    os.utime(*hub.cache.rglob("*.incomplete"), (0, 0))
    open_with_downloads(make_config(NAME)).downloads.fetch()
    assert not [*hub.cache.rglob("*.incomplete")]


def test_a_killed_downloads_file_goes_and_a_running_ones_stays_though_it_holds_no_lock(hub):
    model = open_with_downloads(make_config(NAME))
    killed, running = (hub.cache / "models--owner--model" / "blobs" / f"{etag}.0123abcd.incomplete" for etag in "ab")
    killed.touch(), running.touch()
    os.utime(killed, (0, 0))
    model.downloads.fetch()
    assert [*hub.cache.rglob("*.incomplete")] == [running]


def test_a_file_that_the_hub_would_only_link_needs_no_room(hub, monkeypatch):
    served()
    hub.push(DROID, **{"README.md": b"new"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert served(revision="main")[0] == hub.refs["main"]


@pytest.mark.parametrize(
    ("status", "headers", "said"),
    [
        (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting a review."}, r"gated \(403 Awaiting a review"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "Invalid credentials.*HF_TOKEN"),
        (401, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Token expired"}, "may read .*Token expired"),
        (429, {"Retry-After": "3600"}, "429 Too Many Requests; it asks for a wait of 3600 s"),
    ],
)
def test_the_hubs_own_reason_is_passed_on(hub, status, headers, said):
    hub.refusals = [(status, headers)]
    with pytest.raises(StartupError, match=said):
        open_model(NAME)


def test_the_wait_that_a_rate_limit_states_is_kept(hub, monkeypatch, caplog):
    monkeypatch.setattr(our_hub, "time", SimpleNamespace(sleep=(waits := []).append))
    hub.refusals = [(429, {"RateLimit": '"resolvers";r=0;t=55'})]
    assert open_model(NAME).robots[None].name == "oxe_droid"
    assert waits == [55] and "trying again in 55 s" in caplog.text


def test_after_hf_download_a_model_opens_offline(hub, monkeypatch):
    hub.push(lingbot.TINY)
    huggingface_hub.snapshot_download(NAME)
    go_offline(monkeypatch)
    model = open_with_downloads(make_config(NAME, embodiment=lingbot.SMALL))
    model.downloads.fetch()
    assert model.commit == hub.refs["main"] and model.policy.robots[None].commits


def test_a_model_and_a_tokenizer_downloaded_beforehand_need_no_hub(tmp_path, monkeypatch):
    revision, commit = "66cb9e7e85526fe440a945569e42c72fb6cbc0ad", "1" * 40
    model = copy_checkpoint("droid", tmp_path / "models--owner--model" / "snapshots" / commit)
    shutil.move(model / "tokenizer", tmp_path / "models--google--umt5-xxl" / "snapshots" / revision)
    (refs := tmp_path / "models--owner--model" / "refs").mkdir()
    (refs / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert huggingface_hub.is_offline_mode()
    assert open_model(NAME).spec.tokenize("the cup") == open_model(DROID).spec.tokenize("the cup")


@pytest.mark.slow
def test_a_model_in_diffusers_folders_is_downloaded_once_and_then_served_offline(hub, monkeypatch):
    hub.push(lingbot.TINY, **{"README.md": b""})
    for _ in range(2):
        with serving(NAME, embodiment=lingbot.SMALL) as server:
            lingbot.sliding().play(server.robot().ask, range(2))
        go_offline(monkeypatch)
    assert len(hub.downloads) == len(set(hub.downloads)) == 3 + 2 + 7 + 1  # configs, indexes, shards and the tokenizer
