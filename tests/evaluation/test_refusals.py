"""What is wrong with a dataset, a flag or a server is named before any step."""

import json
import re
import socket
import sys
from dataclasses import replace

import av
import numpy as np
import pytest

from dreamserve.config import Config
from dreamserve.errors import StartupError
from dreamserve.evaluation import servers
from dreamserve.evaluation.evaluate import Evaluation
from tests.support.datasets import CAMERAS, DROID_COLUMNS, droid_episode, evaluate, steps_run, write_droid, write_video
from tests.support.episodes import JOINTS, LEFT, RIGHT, WRIST

STATE = "observation.state"
VIDEO, TABLE = f"videos/chunk-000/{CAMERAS[2]}/episode_000001.mp4", "data/chunk-000/episode_000001.parquet"


@pytest.fixture
def refusal(hashing):
    def refused(dataset, *flags, server=hashing):
        before = steps_run(server)
        with pytest.raises(StartupError) as error:
            evaluate(dataset, server.url, *flags)
        assert steps_run(server) == before
        return str(error.value)

    return refused


def two_episodes(folder, change=dict, **options):
    """The change is to the second, so a check of the first alone would miss it."""
    first, second = droid_episode(0), droid_episode(1)
    return write_droid(folder, [first, second | change(second)], **options)


def test_every_key_that_does_not_match_is_named_and_no_column_is_guessed(refusal, tmp_path):
    episode = {key: value for key, value in droid_episode(0).items() if key not in CAMERAS[1:]}
    said = refusal(write_droid(tmp_path, [episode], modality=None))
    missing = re.findall(r"^  (\S+) is missing", said, re.M)
    state, actions = ([prefix + name for name in DROID_COLUMNS] for prefix in ("observation/", "action."))
    assert missing == [RIGHT, WRIST, *state, *actions]
    assert f"--map {RIGHT}=none" in said and "observation.state (8 wide)" in said


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (f"--map {JOINTS}=observation.state", "is 7 wide, and 'observation.state' is 8 wide"),
        (f"--map {JOINTS}=observation.state[2:9]", "within its 8"),
        (f"--map {JOINTS}=observation.state[-7:]", "expected columns such as"),
        (f"--map {JOINTS}=joints", "which the dataset does not have"),
        (f"--map {JOINTS}={CAMERAS[0]}", "is numbers, and"),
        (f"--map {JOINTS}=action[:7] --map state.joint_position=action[1:]", "twice"),
        (f"--map {JOINTS}=action[:7] --map {JOINTS}=action[1:]", "one key two features"),
        (f"--map {WRIST}=action", "is a camera, and 'action' is not"),
        (f"--map {WRIST}=none", "cannot be left out"),
        ("--map wrist=action", "--map names 'wrist'; expected one of the robot's keys"),
        ("--map prompt=instruction", "has no 'instruction'"),
        ("--episodes 0-999999999", "has no episode 1, only 0"),
        ("--html {folder}", "is not a file"),
        ("--json {folder}/meta/info.json/figures.json", "is not a folder"),
        ("--save {folder}/meta/info.json", "is not a folder"),
    ],
)
def test_a_wrong_flag(refusal, tmp_path, flags, said):
    assert said in refusal(write_droid(tmp_path, [droid_episode(0, 2)]), *flags.format(folder=tmp_path).split())


@pytest.mark.parametrize("flag", ["--episodes=3-1", "--episodes=1,,2", "--episodes=-1", "--map=prompt"])
def test_a_flag_that_cannot_be_parsed(flag, capsys):
    with pytest.raises(SystemExit):
        evaluate("dataset", "ws://127.0.0.1:1", flag)
    assert f"is {flag.partition('=')[2]!r}; expected" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (dict, {"fps": 30}, "has 30 frames a second, and the model was trained on 15"),
        (dict, {"modality": {"state": {"joint_position": {"start": 0, "end": 6}}}}, "[0:6]' is 6 wide"),
        (dict, {"modality": {"state": {"joint_position": {"start": 2, "end": 9}}}}, "that feature is 8 wide"),
        (dict, {"modality": {"state": {"joint_position": {}}}}, "meta/modality.json has no 'start'"),
        (dict, {"tasks": ["x" * 9000]}, "'prompt' has 9,000 bytes"),
        (dict, {"tasks": ["\ud800"]}, "not valid text"),
        (lambda e: {STATE: np.degrees(e[STATE])}, {}, f"{JOINTS}[0] reaches"),
        (lambda e: {"action": e["action"] * ([1] * 7 + [255])}, {}, "the action gripper_position reaches"),
        (lambda e: {STATE: e[STATE][:, :7]}, {}, "episode 1: 'observation.state' has rows 7 wide; expected 8"),
        (lambda e: {"action": e["action"] * ([1] * 7 + [np.nan])}, {}, "episode 1: 'action'[7] is nan in row 0"),
        (lambda e: {"task_index": np.full(26, 5)}, {}, "episode 1: 'task_index' is 5 in row 0"),
        (lambda e: {"timestamp": np.delete(np.arange(27), 9) / 15}, {}, "episode 1: row 9 has the timestamp 0.667"),
        (lambda e: {CAMERAS[2]: e[CAMERAS[2]][:-1]}, {}, f"{VIDEO} is shorter than its table: 25 frames for 26 rows"),
    ],
)
def test_a_fault_in_the_data(refusal, tmp_path, change, options, said):
    assert said in refusal(two_episodes(tmp_path, change, **options))


def test_actions_that_are_named_in_another_order_than_the_state(refusal, hashing, tmp_path):
    info = json.loads((file := write_droid(tmp_path, [droid_episode(0, 2)]) / "meta/info.json").read_text())
    names = [*(f"joint_{number}" for number in range(7)), "gripper"]
    info["features"][STATE]["names"], info["features"]["action"]["names"] = names, [names[1], names[0], *names[2:]]
    file.write_text(json.dumps(info))
    assert "action.joint_position[0] is 'joint_1', but observation/joint_position[0] is 'joint_0'" in refusal(tmp_path)
    assert evaluate(tmp_path, hashing.url, "--map", "action.joint_position=action[1,0,2:7]")["complete"]


def test_cameras_that_are_counted_from_0_go_to_the_views_of_their_names(hashing, tmp_path):
    from_0 = {CAMERAS[0]: CAMERAS[0].replace("_1_", "_0_"), CAMERAS[1]: CAMERAS[0]}
    dataset = write_droid(tmp_path, [{from_0.get(key, key): value for key, value in droid_episode(0, 2).items()}])
    inputs = evaluate(dataset, hashing.url)["servers"][0]["inputs"]
    assert [inputs[LEFT], inputs[RIGHT], inputs[WRIST]] == [*from_0.values(), CAMERAS[2]]


def test_a_short_video_does_not_borrow_the_next_episodes_frames(refusal, tmp_path):
    episodes = [droid_episode(index) for index in range(4)]
    del episodes[2][CAMERAS[0]][-1]
    said = refusal(write_droid(tmp_path, episodes, version="v3.0", per_file=4))
    assert "episode 2: " in said and "25 frames for 26 rows" in said and said.endswith("--episodes 0-1,3")


def drop_a_frame(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 15, {"preset": "ultrafast"}, width=64, height=48)
        for row in (*range(9), *range(10, 27)):
            frame = av.VideoFrame(64, 48, "yuv420p")
            frame.pts = row
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def editing(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "damage", "said"),
    [
        (VIDEO, lambda path: path.unlink(), f"has no {VIDEO}"),
        (VIDEO, lambda path: path.write_bytes(path.read_bytes()[:900]), "cannot be decoded"),
        (VIDEO, lambda path: write_video(path, droid_episode(1, 52)[CAMERAS[0]], 30), "a frame every 0.0333 s"),
        (VIDEO, drop_a_frame, "has no frame for row 9"),
        (TABLE, lambda path: path.write_text("version 1, of a pointer to a large file"), f"{TABLE} cannot be read"),
        ("meta/episodes.jsonl", lambda path: path.write_text('{"episode_index": 0, "length": 30}'), "says 30"),
        ("meta/episodes.jsonl", lambda path: path.write_text(""), "has no episodes"),
        ("meta/info.json", lambda path: path.unlink(), "expected a dataset in LeRobot's format"),
        ("meta/info.json", lambda path: path.write_text("[]"), "meta/info.json cannot be read"),
        ("meta/info.json", editing(data_path="../{episode_index}.parquet"), "outside it"),
        ("meta/info.json", editing(video_path=None), "meta/info.json cannot be read"),
    ],
)
def test_a_damaged_file(refusal, tmp_path, file, damage, said):
    damage(two_episodes(tmp_path) / file)
    assert said in refusal(tmp_path)


def test_doubts_about_units_that_refuse_nothing(serve, hashing, tmp_path, caplog, monkeypatch):
    def doubts(server, change, state_check="refuse"):
        caplog.clear()
        dataset = write_droid(tmp_path / "data", [droid_episode(0) | change(droid_episode(0))])
        Evaluation(str(dataset), [server.url], tmp_path, None, {}, Config(state_check=state_check))
        return " ".join(message for message in caplog.messages if "?" in message or "reaches" in message)

    assert doubts(hashing, dict) == ""
    assert "reaches" in doubts(hashing, lambda e: {STATE: np.degrees(e[STATE])}, "warn")
    assert "velocities or offsets?" in doubts(hashing, lambda e: {"action": e["action"] + [2, 0, 2, 0, 2, 0, 2, 0]})
    robots = (server := serve()).engine.policy.robots
    joints, gripper = robots[None].state
    monkeypatch.setitem(robots, None, replace(robots[None], state=(joints, replace(gripper, high=(100.0,)))))
    assert "gripper_position stays within" in doubts(server, dict)


def test_servers_that_cannot_be_evaluated(serve_echo, demos, monkeypatch):
    monkeypatch.setattr(servers, "FIRST_CONTACT_SECONDS", 0.01)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(StartupError, match="cannot connect to"):
            evaluate(demos, f"127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setattr(servers, "FIRST_CONTACT_SECONDS", 120)
    locked = serve_echo(api_key="secret")
    for words, said in [
        ([locked.url], "HTTP 401"),
        ([locked.url + "/adapters/mine", "--api-key=secret"], "has no adapter 'mine'"),
        ([locked.url + "/nowhere", "--api-key=secret"], "cannot evaluate"),
        (["ftp://127.0.0.1"], "expected one such as"),
        ([demos], "nor a folder that --save wrote"),
    ]:
        with pytest.raises(StartupError, match=said):
            evaluate(demos, *words)
    assert steps_run(locked) == 0 and evaluate(demos, locked.url, "--api-key=secret")["complete"]


def test_servers_with_other_actions_are_not_compared(refusal, serve_echo, demos, monkeypatch):
    first, robots = serve_echo(), (second := serve_echo()).engine.policy.robots
    monkeypatch.setitem(robots, None, replace(robots[None], horizon=4))
    assert "evaluate them one at a time" in refusal(demos, second.url, server=first)


@pytest.mark.parametrize("package", ["pyarrow", "matplotlib"])
def test_without_the_extra_it_says_what_to_install(refusal, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert re.search(rf"needs {package}; .* pip install '\.\[eval\]'", refusal("dataset"))
