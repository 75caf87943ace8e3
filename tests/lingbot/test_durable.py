"""A long episode's history, on disk and across a crash."""

import gc
import os
import shutil
import signal
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from dreamserve.sessions import array_file, journal_file, store
from tests.sessions.test_durable import file_of, make_read_only
from tests.support.episodes import DATA
from tests.support.lingbot import QUICK, SMALL, TINY, TOLERANCE, drawn_actions, drawn_picture, sliding
from tests.support.long_episodes import CHUNKS, COMMIT_BYTES, Arm, alone, prediction, take_turns
from tests.support.robots import PATIENCE
from tests.support.servers import Gate, raising, serve_process, serving, wait_for

# The server kills itself just before or just after the rename that makes a save count, if the test has left word.
DIES_IN_A_SAVE = """
    import os, signal
    rename = os.replace

    def dying(*given, **keys):
        if not os.path.exists("{folder}/before"):
            rename(*given, **keys)
        if {{"before", "after"}} & {{*os.listdir("{folder}")}}:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = dying
"""


@pytest.mark.slow
def test_three_robots_on_one_sessions_blocks_get_what_each_gets_alone_across_kills(tmp_path):
    arms = just_reset, between, other = [Arm(number) for number in range(3)]
    settings = ("--embodiment", SMALL, "--device", "cpu", "--kv-blocks", alone()[0], "--state-dir", tmp_path / "state")

    @contextmanager
    def life():
        with serve_process(TINY, *settings, prelude=DIES_IN_A_SAVE.format(folder=tmp_path)) as server:
            for arm in arms:
                arm.connect(server)
            yield server

    def die_in_a_commit(server, when, arm, chunk):
        (tmp_path / when).touch()
        with pytest.raises(ConnectionClosed):
            arm.play_through(prediction(chunk) - 1)
        assert server.process.wait(PATIENCE) == -signal.SIGKILL
        (tmp_path / when).unlink()

    with life() as server:
        just_reset.play_through(0)
        between.play_through(prediction(2) - 1)
        other.play_through(prediction(3))
        die_in_a_commit(server, "after", other, 4)
    with life() as server:
        take_turns(arms, [4, 15])
        assert server.status()["steps"]["retried"] == 1  # the commit that was saved and never answered
        between.play_through(prediction(16) - 1)
        other.play_through(prediction(16))
        die_in_a_commit(server, "before", other, 17)  # it has overwritten the pictures that the last commit dropped
    with life() as server:
        take_turns(arms, range(16, CHUNKS))
        status = server.status()
        assert status["evictions"]["capacity"] >= 5 and status["steps"]["retried"] == status["steps"]["lost"] == 0
        assert status["state_dir"]["bytes"] == sum(file.stat().st_size for file in (tmp_path / "state").iterdir())
    assert [(arm.histories[0], arm.histories[CHUNKS - 1]) for arm in arms] == [("new", "rebuilt")] * 3


def test_a_message_writes_only_what_it_added_and_a_reset_leaves_nothing(serve, tmp_path, monkeypatch):
    """Also after the session has been read back, and when it began in format 1."""
    run, written, ahead, write = sliding(), [], [], array_file.Update.write

    def counting(writing, file):
        """What was written ahead counts towards the save that follows."""
        ahead.append(sum(len(part) for _, part in writing._writes))
        if isinstance(writing, array_file.Update):
            written.append(sum(ahead))
            ahead.clear()
        write(writing, file)

    monkeypatch.setattr(array_file._Writing, "write", counting)
    with monkeypatch.context() as patch, serving(TINY, embodiment=SMALL, state_dir=tmp_path) as server:
        patch.setattr(store, "WHOLE_BYTES", 1 << 30)
        run.play(server.robot().ask, range(3), session_id="arm")
    assert journal_file.format_of(file_of(tmp_path, "arm").read_bytes()) == 1

    server = serve(TINY, embodiment=SMALL, state_dir=tmp_path, journal_budget="1MB")
    ask = server.robot().ask
    assert run.play(ask, [3, 4], session_id="arm") == ["rebuilt", "kept"]
    run.play(ask, [0])
    assert server.status()["journals"]["evicted"] == 1 and run.play(ask, [5], session_id="arm") == ["rebuilt"]
    written = written[:4] + written[-2:]  # between them, the other session went to the disk
    assert written[1::2] == [0] * 3 and all(1 < size / COMMIT_BYTES < 1.05 for size in written[2::2])
    ask({"reset": True})
    assert not os.listdir(tmp_path) and server.status()["state_dir"]["bytes"] == 0


def test_pictures_reach_the_disk_during_their_step_and_one_that_fails_harms_no_save(serve, tmp_path, monkeypatch):
    run, server = sliding(), serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    run.play((robot := server.robot()).ask, range(3), session_id="arm")
    (gate := Gate(server)).hold(robot, run.commits[7] | {"session_id": "arm"})
    arrays, picture = next(tmp_path.glob("*.arrays")), run.commits[7]["obs"][-1]["observation.images.cam_high"]
    wait_for(lambda: picture.tobytes() in arrays.read_bytes())
    gate.fault = raising(RuntimeError("injected"))
    gate.open()
    assert "injected" in robot.error(1011)
    server.stop()
    restarted = serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    assert run.play(restarted.robot().ask, [3, 4], session_id="arm") == ["rebuilt", "kept"]


def test_pictures_are_freed_without_a_garbage_collection(serve):
    run, server = sliding(), serve(TINY, embodiment=SMALL)
    gc.disable()
    try:
        run.play(ask := server.robot().ask, range(2))
        (session,) = server.engine.sessions.table.in_memory.values()
        pictures = weakref.ref(session.last.journal.arrays["pictures.1.0"])
        run.play(ask, range(2))  # another episode
        wait_for(lambda: pictures() is None)
    finally:
        gc.enable()


def test_a_read_only_folder_fails_the_step_so_a_restart_goes_on_from_the_right_one(serve, tmp_path, monkeypatch):
    run, server = sliding(), serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    run.play((robot := server.robot()).ask, range(2), session_id="arm")
    with monkeypatch.context() as patch:
        make_read_only(patch)
        robot.send(run.commits[1] | {"session_id": "arm"})
        assert "neither replaced nor removed" in robot.error(1011)
        server.stop()
    restarted = serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    assert run.play(restarted.robot().ask, [2, 3], session_id="arm") == ["rebuilt", "kept"]


def test_an_older_journal_beside_newer_arrays_is_no_history(serve, tmp_path):
    run, server = sliding(), serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    run.play(ask := server.robot().ask, range(2), session_id="arm")
    older = file_of(tmp_path, "arm").read_bytes()
    run.play(ask, [2], session_id="arm")
    server.stop()
    file_of(tmp_path, "arm").write_bytes(older)
    restarted = serve(TINY, embodiment=SMALL, state_dir=tmp_path)
    assert "its arrays are of step 3" in restarted.robot().refused(run.commits[2] | {"session_id": "arm"})


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.slow
def test_ten_robots_on_room_for_eight_all_finish(serve, named):
    """They all connect again and start over whenever they are refused, and none is."""
    run, server = sliding(), serve(TINY, embodiment=SMALL, max_sessions=8, state_dir=None)
    robots = [(server.robot(), {"session_id": f"arm {n}"} if named else {}) for n in range(10)]
    for chunk in range(3):
        actions = [run.predict(robot.ask, chunk, **keys, **QUICK)["action"] for robot, keys in robots]
        np.testing.assert_array_equal(actions, [actions[0]] * 10)
    assert server.status()["evictions"]["count"] >= 20


def small_pictures(chunks):
    """The messages of the episode in tests/data/format-2, which ends with the commit before chunk 17."""
    cameras = [key for key in sliding().prediction["obs"] if "images" in key]

    def view(index):
        return {key: drawn_picture(camera, index, 9, 12) for camera, key in enumerate(cameras)}

    yield sliding().reset | QUICK
    for chunk in range(chunks):
        yield {"obs": view(0)}
        views = [view(8 * chunk + index) for index in range(8 if chunk else 4)]
        yield {"obs": views, "compute_kv_cache": True, "state": drawn_actions(chunk, (16, 2, 16))}
    yield {"obs": view(0)}


def test_format_2_files_open(serve, tmp_path):
    for file in (DATA / "format-2").glob("*.journal*"):
        shutil.copy(file, tmp_path)
    ask, messages = serve(TINY, embodiment=SMALL, state_dir=tmp_path).robot().ask, [*small_pictures(18)]
    expected = [*map(ask, messages)]
    carried_on = [ask(message | {"session_id": "arm"}) for message in messages[prediction(17) :]]
    for reply, fresh in zip(carried_on[::2], expected[prediction(17) :: 2], strict=True):
        np.testing.assert_allclose(reply["action"], fresh["action"], rtol=0, atol=TOLERANCE)
    assert (reply["session"]["step"], reply["session"]["history"]) == (19, "rebuilt")
