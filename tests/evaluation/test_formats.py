"""Every format gives the requests that a robot would have sent."""

import json
import socket

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dreamserve.errors import StartupError
from dreamserve.evaluation.dataset import Dataset
from dreamserve.evaluation.demonstration import Demonstration
from dreamserve.evaluation.matching import match_robot
from dreamserve_client.robot import Robot
from tests.support import hub as stand_in
from tests.support.datasets import (
    CAMERAS,
    WRITTEN_BY_LEROBOT,
    droid_episode,
    evaluate,
    pose,
    read_number,
    write_droid,
    write_echo,
)
from tests.support.episodes import GRIPPER, JOINTS, LEFT, RIGHT, WRIST

MAPPED = {
    "state.joint_position": "observation.state[0:7]",
    GRIPPER: "observation.state[7]",
    "action.joint_position": "action[:7]",
    "action.gripper_position": "action[7:]",
}
ROWS = [[0], [1, 8, 16, 24], [25, 32, 40, 48], [49, 56, 64, 72]]


def check_requests(folder, robot, lengths, tasks, mapped=MAPPED):
    dataset = Dataset(str(folder))
    match, episodes = match_robot(dataset, robot, mapped), dataset.episodes(None)
    assert [episode.length for episode in episodes] == lengths
    for index, episode in enumerate(episodes):
        shown = Demonstration(dataset, episode, match, robot)
        np.testing.assert_allclose(shown.actions, [pose(index, row + 1) for row in range(episode.length)], atol=1e-6)
        for rows, request in zip(ROWS[: -(-episode.length // 24)], shown.requests(), strict=True):
            for view, key in enumerate((LEFT, RIGHT, WRIST)):
                assert list(map(read_number, request[key])) == [(view, index, row) for row in rows]
            np.testing.assert_allclose(np.append(request[JOINTS], request[GRIPPER]), pose(index, rows[-1]), atol=1e-6)
            assert request["prompt"] == tasks[index]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_what_lerobot_wrote_in_av1_and_png(droid, version):
    tasks = ["pick up the cup", "close the drawer", "pick up the cup"]
    check_requests(WRITTEN_BY_LEROBOT / version, Robot.from_description(droid.status()["robot"]), [30, 26, 27], tasks)


def test_both_of_lerobots_formats_give_the_same_figures(droid):
    flags = [f"--map={key}={feature}" for key, feature in MAPPED.items()]
    old = evaluate(WRITTEN_BY_LEROBOT / "v2.1", droid.url, "--episodes", 1)
    new = evaluate(WRITTEN_BY_LEROBOT / "v3.0", droid.url, "--episodes", 1, *flags)
    for figures in (old, new):
        del figures["dataset"], figures["servers"][0]["round_trip_ms"]
        del figures["baselines"]["another_seed"]["round_trip_ms"]
    assert old == new and min(old["servers"][0]["mae"].values()) > 0
    assert "is 72x128, and the model's camera 180x320" in old["notes"][0]


def test_results_that_an_earlier_release_saved_still_open():
    figures = evaluate(WRITTEN_BY_LEROBOT / "v2.1", WRITTEN_BY_LEROBOT / "saved")
    assert figures["episodes"] == [1] and figures["baselines"]["another_seed"]
    with np.load(WRITTEN_BY_LEROBOT / "saved" / "1" / "000001.npz") as saved:
        errors = np.abs(saved["actions"] - [pose(1, row + 1) for row in range(26)])
    np.testing.assert_allclose(list(figures["servers"][0]["mae"].values()), errors.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("version", ["v2.0", "v3.0"])
def test_h264_in_several_files_and_folders(droid, tmp_path, version):
    lengths = [73, 24, 1, 49, 25]
    write_droid(tmp_path, [droid_episode(index, rows) for index, rows in enumerate(lengths)], version=version)
    check_requests(tmp_path, Robot.from_description(droid.status()["robot"]), lengths, ["a task"] * 5, {})


def change_episode(folder, index, change):
    for file in (folder / "meta" / "episodes").rglob("*.parquet"):
        rows = [row | change(row) if row["episode_index"] == index else row for row in pq.read_table(file).to_pylist()]
        pq.write_table(pa.Table.from_pylist(rows), file)


def change_info(folder, change):
    info = json.loads((folder / "meta" / "info.json").read_text())
    change(info)
    (folder / "meta" / "info.json").write_text(json.dumps(info))


def test_the_converters_pointers_to_the_file_before(droid, tmp_path):
    lengths = [3, 4, 5, 6, 7]
    write_droid(tmp_path, [droid_episode(index, rows) for index, rows in enumerate(lengths)], version="v3.0")
    change_episode(tmp_path, 2, lambda row: {"data/chunk_index": 0, "data/file_index": 0})
    change_episode(tmp_path, 4, lambda row: {"data/chunk_index": 0, "data/file_index": 1})
    robot = Robot.from_description(droid.status()["robot"])
    check_requests(tmp_path, robot, lengths, ["a task"] * 5, {})
    change_episode(tmp_path, 4, lambda row: {"data/file_index": 0})
    with pytest.raises(StartupError, match=r"file-000\.parquet has 0 rows of it"):
        check_requests(tmp_path, robot, lengths, ["a task"] * 5, {})


@pytest.mark.parametrize("first", [0, 1])
def test_the_cameras_of_public_droid_datasets(droid, tmp_path, first):
    views = [f"exterior_{first}_left", f"exterior_{first + 1}_left", "wrist_left"]
    episode = droid_episode(0)
    write_droid(
        tmp_path, [{f"observation.images.{v}": episode.pop(c) for v, c in zip(views, CAMERAS, strict=True)} | episode]
    )
    check_requests(tmp_path, Robot.from_description(droid.status()["robot"]), [26], ["a task"], {})


@pytest.mark.parametrize(
    ("names", "read"),
    [({"b": 1, "a": 0}, ("a", "b")), ({"motors": ["a", "b"]}, ("a", "b")), ({"a": 0, "b": 0}, ()), ({}, ())],
)
def test_the_names_of_columns(demos, names, read):
    change_info(demos, lambda info: info["features"]["joints"].update(names=names))
    assert Dataset(str(demos)).features["joints"].names == read


def test_a_lance_dataset_is_named(demos):
    change_info(demos, lambda info: info.update(storage_format="lance"))
    with pytest.raises(StartupError, match="is a Lance dataset"):
        Dataset(str(demos))


def test_episodes_that_claim_the_same_frames_are_refused_even_if_only_one_is_chosen(serve_echo, tmp_path):
    folder, server = write_echo(tmp_path / "demos", 4, version="v3.0"), serve_echo()
    change_episode(folder, 1, lambda row: {"videos/camera/from_timestamp": 1.9, "videos/camera/to_timestamp": 4.0})
    with pytest.raises(StartupError, match=r"(?s)episode 0: .* episode 1 1\.90 to 4\.00 s.*--episodes 2-3"):
        evaluate(folder, server.url)
    with pytest.raises(StartupError, match="would get the other's frames"):
        evaluate(folder, server.url, "--episodes", 0)


def test_the_user_may_reorder_columns_and_leave_out_an_optional_camera(droid, tmp_path):
    dataset, robot = (
        Dataset(str(write_droid(tmp_path, [droid_episode(0)]))),
        Robot.from_description(droid.status()["robot"]),
    )
    mapped = {RIGHT: "none", LEFT: "observation.images.exterior_image_2_left", JOINTS: "state.joint_position[6,0:6]"}
    match = match_robot(dataset, robot, mapped)
    assert match_robot(dataset, robot, match.describe()) == match
    request = next(Demonstration(dataset, dataset.episodes(None)[0], match, robot).requests())
    assert RIGHT not in request and read_number(request[LEFT][0]) == (1, 0, 0)
    np.testing.assert_array_equal(request[JOINTS], np.roll(pose(0, 0)[:7], 1))


def test_discarded_episodes_are_played_only_when_named(serve_echo, demos):
    info, server = demos / "meta" / "info.json", serve_echo()
    info.write_text(json.dumps(json.loads(info.read_text()) | {"discarded_episode_indices": [1]}))
    assert evaluate(demos, server.url)["episodes"] == [0, 2]
    assert evaluate(demos, server.url, "--episodes", "2,1-2")["episodes"] == [1, 2]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def point_at(port):
        constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hf")}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)

    monkeypatch.setattr(stand_in, "NAME", "datasets/owner/demos")
    with stand_in.running_hub() as hub:
        point_at(hub.server_port)
        hub.point_at = point_at
        yield hub


@pytest.mark.parametrize(("version", "stem"), [("v2.1", "episode_000002"), ("v3.0", "file-001")])
def test_from_the_hub_only_what_the_episodes_need_and_later_without_it(hub, serve_echo, tmp_path, version, stem):
    folder, server = write_echo(tmp_path / "demos", 6, version=version), serve_echo()
    commit, expected = hub.push(folder), evaluate(folder, server.url, "--episodes", 2)["servers"][0]["mae"]
    figures = evaluate("owner/demos", server.url, "--episodes", 2)
    assert figures["revision"] == commit and figures["servers"][0]["mae"] == expected
    heavy = [file.rpartition("/")[2] for file in hub.downloads if not file.startswith("meta/")]
    assert heavy == [f"{stem}.parquet", f"{stem}.mp4"] and not any("episodes/chunk-001" in f for f in hub.downloads)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.point_at(closed.getsockname()[1])
        assert evaluate("owner/demos", server.url, "--episodes", 2)["servers"][0]["mae"] == expected
        with pytest.raises(StartupError, match="could not be fetched from the hub"):
            Dataset("owner/others")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_after_hf_download_it_needs_no_hub(hub, serve_echo, tmp_path, monkeypatch, version):
    hub.push(write_echo(tmp_path / "demos", version=version))
    huggingface_hub.snapshot_download("owner/demos", repo_type="dataset")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert evaluate("owner/demos", serve_echo().url)["episodes"] == [0, 1, 2]


def test_a_revision_on_the_hub_and_names_that_it_lacks(hub, demos):
    first, _ = hub.push(demos), hub.push(demos, **{"meta/info.json": b'{"codebase_version": "v1.6"}'})
    hub.refs["v2.0"] = first
    assert Dataset("owner/demos@v2.0").files.commit == first
    for name, said in {
        "owner/demos": "format 'v1.6'; expected v2.0, v2.1, v3.0",
        "owner/demos@v9": "has no revision 'v9'",
        "owner/others": "neither a folder nor a dataset on the hub",
    }.items():
        with pytest.raises(StartupError, match=said):
            Dataset(name)
