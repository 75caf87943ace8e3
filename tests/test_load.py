"""`dreamserve.load`: the model in the caller's own process."""

import asyncio
import gc
import io
import os
import threading
import weakref

import av
import numpy as np
import pytest
import torch
from openpi_client.action_chunk_broker import ActionChunkBroker

import dreamserve
from dreamserve.errors import Refusal, StartupError, StepError
from tests.support.episodes import CHECKPOINTS, DROID, GRIPPER, JOINTS, WRIST, episode
from tests.support.robots import PATIENCE

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def loaded():
    with dreamserve.load(DROID, device="cpu", kv_blocks=28) as policy:
        yield policy


@pytest.fixture
def policy(loaded):
    yield loaded
    loaded.reset()


def test_it_gives_the_sockets_maps_bit_for_bit(policy, droid, chunks):
    assert policy.robot == droid.status()["robot"]
    with droid.robot() as robot:
        for call, request in enumerate(chunks.requests[:5]):
            request = request | {"session_id": "in both", "return_video": call == 1}
            ours, theirs = chunks.check(call, policy.infer(request)), robot.ask(request)
            assert ours["server_timing"].keys() == theirs["server_timing"].keys()
            np.testing.assert_equal(ours | {"server_timing": 0}, theirs | {"server_timing": 0})
            ours["actions"] += 1  # they are the caller's own
            if call == 1:
                assert av.open(io.BytesIO(ours["video"])).streams.video[0].frames == 9


def test_sessions_are_apart_and_are_reset_one_by_one_or_together(policy, chunks):
    def history(call, name):
        return chunks.check(call, policy.infer(chunks.requests[call] | {"session_id": name}))["session"]["history"]

    assert [history(0, None), history(0, "a"), history(0, "b")] == ["new"] * 3
    policy.infer({"endpoint": "reset", "session_id": "a"})
    assert [history(1, None), history(0, "a"), history(1, "b")] == ["kept", "new", "kept"]
    policy.reset()
    assert [history(0, None), history(0, "b")] == ["new"] * 2


def test_it_is_validated_as_the_socket_is_and_takes_pythons_own_values(policy, chunks):
    first, second = chunks.requests[:2]
    as_python = {WRIST: torch.from_numpy(first[WRIST]), JOINTS: tuple(first[JOINTS]), "simulator": object()}
    chunks.check(0, policy.infer(first | as_python | {GRIPPER: np.float32(first[GRIPPER][0]), "seed": np.int64(1140)}))
    for changes, said in (
        ({JOINTS: np.zeros(6)}, "7 numbers"),
        ({JOINTS: np.array([None] * 7)}, "not objects"),
        ({JOINTS: torch.zeros(7, device="meta")}, "joint_position.*'Tensor'"),
        ({"prompt": None}, "'prompt' is missing"),
        ({"seed": 2**70}, "'seed'"),
    ):
        with pytest.raises(Refusal, match=said):
            policy.infer(second | changes)
    assert chunks.check(1, policy.infer(second))["session"]["step"] == 2


def test_it_works_under_openpis_broker_and_inside_an_event_loop(policy):
    recorded, broker = episode("single-frames"), ActionChunkBroker(policy, action_horizon=24)

    async def notebook_cell():
        for call in (0, 1, 0):
            recorded.check(call, np.stack([broker.infer(recorded.requests[call])["actions"] for _ in range(24)]))
            if call == 1:
                broker.reset()

    asyncio.run(notebook_cell())


def test_a_step_that_ctrl_c_interrupts_does_not_count(policy, chunks, monkeypatch, ctrl_c):
    model, interrupted = policy._engine.backend.runner.model, threading.Event()
    step = model.step

    def press_ctrl_c(*given):
        ctrl_c()
        assert interrupted.wait(PATIENCE)
        return step(*given)

    policy.infer(chunks.requests[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model, "step", press_ctrl_c)
        policy.infer(chunks.requests[3])
    interrupted.set()
    assert [chunks.check(call, policy.infer(chunks.requests[call]))["session"]["step"] for call in (1, 2)] == [2, 3]


def test_nor_does_one_that_is_interrupted_while_it_is_saved(chunks, tmp_path, monkeypatch, ctrl_c):
    fsync, interrupted = os.fsync, threading.Event()

    def press_ctrl_c(handle):
        if not interrupted.is_set():
            ctrl_c()
            assert interrupted.wait(PATIENCE)
        fsync(handle)

    for step in (1, 2):
        with dreamserve.load("hash", device="cpu", state_dir=tmp_path) as policy:
            assert policy.infer(chunks.requests[step] | {"session_id": "arm"})["session"]["step"] == step
            interrupted.clear()
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(os, "fsync", press_ctrl_c)
                policy.infer(chunks.requests[3] | {"session_id": "arm"})
            interrupted.set()


@pytest.mark.slow
def test_closing_frees_the_weights_the_pool_the_threads_and_the_folders(chunks, tmp_path):
    settings = {"device": "cpu", "steps": [0, 1], "state_dir": tmp_path / "state", "record": tmp_path / "record"}
    before = set(threading.enumerate())
    gc.disable()  # so that it is the close which frees them
    try:
        with dreamserve.load(DROID, **settings) as policy:
            policy.infer(chunks.requests[1] | {"session_id": "arm", "return_video": True})
            runner = policy._engine.backend.runner
            tensors = [weakref.ref(t) for t in (runner.kv_cache.keys[0], *runner.model.network.parameters())]
            del runner
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
    assert set(threading.enumerate()) <= before
    policy.close()
    with pytest.raises(StepError, match="closed"):
        policy.infer(chunks.requests[0])
    with dreamserve.load(DROID, **settings) as again:
        assert again.infer(chunks.requests[2] | {"session_id": "arm"})["session"]["history"] == "rebuilt"
    assert len([*(tmp_path / "record").iterdir()]) == 2


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dtype": "float16"}, "dtype is 'float16'; expected 'auto', 'bfloat16'"),
        ({"kv_block": 14}, "the nearest is kv_blocks"),
        ({"port": 8000}, "no effect here"),
        ({"kv_blocks": 13}, "less than one window"),
        ({"adapter": {"a": CHECKPOINTS / "yam"}}, "no LoRA tensors"),
    ],
)
def test_a_bad_setting_is_named(settings, said):
    with pytest.raises(StartupError, match=said):
        dreamserve.load(DROID, device="cpu", **settings)


def test_a_failed_start_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(StartupError, match="--attention cudnn cannot run"):
        dreamserve.load(DROID, device="cpu", attention="cudnn")
    assert set(threading.enumerate()) <= before
