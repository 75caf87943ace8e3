"""Recording and replay for robots that reset, predict and commit."""

import av
import numpy as np
import pytest
from PIL import Image

import dreamserve
from dreamserve.errors import StartupError
from dreamserve.recording.format import open_recording
from tests.support.episodes import DATA
from tests.support.lingbot import QUICK, SMALL, TINY, sliding
from tests.support.servers import replay, serving, wait_for

RUN = sliding()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has recorded three chunks, whose sampling changes on the way, and a commit that it refused."""
    with serving(TINY, embodiment=SMALL, record=tmp_path_factory.mktemp("recorded")) as running:
        robot, running.folder = running.robot(), running.engine.config.record
        robot.ask(RUN.reset | QUICK)
        running.replies = [robot.ask(RUN.prediction | {"seed": 3})]
        for chunk, changes in enumerate([{"seed": 4}, {}]):
            robot.ask(RUN.commits[chunk] | changes)
            running.replies.append(robot.ask(RUN.prediction))
        robot.refused(RUN.commits[0])
        wait_for(lambda: running.status()["recording"]["written"] == 3)
        wait_for(lambda: len(open_recording(running.folder)[0].entries) == 5)
        yield running


def test_a_recording_holds_the_reset_and_each_step_with_the_episodes_prompt_and_sampling(server):
    (episode,) = open_recording(server.folder)
    expected = [("reset", 0), ("step", 1), ("step", 2), ("step", 3), ("refused", 4)]
    assert [(entry.kind, entry.step) for entry in episode.entries] == expected
    for step, reply, seed in zip(episode.of_kind("step"), server.replies, (3, 4, 4), strict=True):
        content = step.content()
        assert step.prompt == RUN.reset["prompt"]
        assert (content.sampling["seed"], content.sampling["num_inference_steps"]) == (seed, 1)
        np.testing.assert_array_equal(content.actions, reply["action"].reshape(16, -1).T)


def test_replay_finds_no_difference_and_leaves_nothing_behind(server, serve, capsys):
    assert replay(server.folder, server.url, 0.0, None) == 0
    assert "steps: 3; largest difference: 0;" in capsys.readouterr().out
    wait_for(lambda: server.status()["sessions"]["count"] == 0)
    assert server.status()["recording"]["written"] == 3

    other = serve(TINY, embodiment=SMALL, sampling=["guidance_scale=2"])
    assert replay(server.folder, other.url, 1e-4, None) == 1


def test_a_recording_of_format_2_replays(server, capsys):
    assert replay(DATA / "format-2" / "lingbot.msgpack", server.url, 1e-4, None) == 0
    assert "steps: 2;" in capsys.readouterr().out


def test_an_episode_without_its_reset_or_for_the_other_dialect_is_not_compared(server, droid, tmp_path, capsys):
    with pytest.raises(StartupError, match=r"no step could be compared.*is unknown"):
        replay(server.folder, droid.url, 1e-4, None)
    reset, first = (entry.place for entry in open_recording(server.folder)[0].entries[:2])
    content = reset.file.read_bytes()
    (tmp_path / "x.msgpack").write_bytes(content[: reset.offset] + content[first.offset :])
    with pytest.raises(StartupError, match="no step could be compared"):
        replay(tmp_path, server.url, 1e-4, None)
    assert "its reset is not in the recording" in capsys.readouterr().out


def test_the_video_has_every_picture_once(server, tmp_path):
    assert replay(server.folder, None, 0.0, tmp_path / "episode.mp4") == 0
    with av.open(tmp_path / "episode.mp4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert len(frames) == 1 + 4 + 8
    views = [RUN.prediction["obs"], *RUN.commits[0]["obs"], *RUN.commits[1]["obs"]]
    sent = np.stack([Image.fromarray(view["observation.images.cam_high"]).resize((89, 64)) for view in views])
    nearest = [np.abs(sent - frame[:64, 3:92].astype(int)).mean((1, 2, 3)).argmin() for frame in frames]  # within bars
    assert nearest == list(range(13))


@pytest.mark.slow
def test_a_policy_in_this_process_records_too(server, tmp_path):
    with dreamserve.load(TINY, embodiment=str(SMALL), device="cpu", record=tmp_path) as policy:
        RUN.play(policy.infer, range(2))
    assert replay(tmp_path, server.url, 0.0, None) == 0
