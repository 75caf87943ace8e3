"""Whatever becomes of a session's blocks, its actions keep their bits."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dreamserve.protocol.step import Journal
from dreamserve.runner.blocks import block_need
from dreamserve.runner.runner import Interrupted
from dreamserve.runner.warmup import warm_up
from dreamserve_lingbot import journal as journals
from dreamserve_wan import transformer
from tests.support.checkpoints import make_runner, run_step
from tests.support.lingbot import QUICK, SMALL, TINY, model_requests, recorded, run_steps, sliding

FEW = QUICK["sampling_params"]


def lingbot_runner(embodiment=SMALL, **settings):
    return make_runner(TINY, embodiment=embodiment, **{"kv_blocks": 200} | settings)


@pytest.fixture(scope="module")
def runner():
    return lingbot_runner()


@pytest.fixture(scope="module")
def alone(runner):
    return run_steps(runner, sliding(), 18, **FEW)


def rebuilt_step(runner, before, request):
    result = run_step(runner, replace(before.journal, tag="another"), request)
    assert result.history == "rebuilt"
    return result


@pytest.mark.parametrize("chunk", [1, 2, 3, 15, 17])
def test_a_rebuild_changes_no_bit_before_or_after_pictures_are_forgotten(runner, alone, chunk):
    request = model_requests(runner.policy, sliding(), **FEW)[chunk]
    runner.kv_cache.keys[0].data.normal_()
    np.testing.assert_array_equal(rebuilt_step(runner, alone[chunk - 1], request).actions, alone[chunk].actions)


def test_the_journal_keeps_the_pictures_that_matter_and_no_more(runner, alone):
    arrays = alone[16].journal.arrays
    assert journals.remembered_steps(arrays) == list(range(3, 17))  # 112 pictures
    assert all(
        array is alone[15].journal.arrays[name]
        for name, array in arrays.items()
        if not name.endswith(".15") and ".16." not in name
    )

    fewer = {
        name: array
        for name, array in arrays.items()
        if not name.startswith(tuple(f"pictures.{n}." for n in range(3, 13)))
    }
    request = model_requests(runner.policy, sliding(), **FEW)[17]
    without = rebuilt_step(runner, replace(alone[16], journal=replace(alone[16].journal, arrays=fewer)), request)
    assert not np.array_equal(without.actions, alone[17].actions)


def test_a_step_that_gives_way_at_any_pass_leaves_its_history_whole(runner, alone):
    requests = model_requests(runner.policy, sliding(), **FEW)
    journal, interruptions = Journal(runner.model.identities[None]), 0
    for chunk, request in enumerate(requests[:6]):
        need = block_need(runner.policy, journal.arrays, request, 1)
        for patience in range(100):
            points = iter(range(patience))

            def yield_point(points=points):
                if next(points, None) is None:
                    raise Interrupted

            try:
                result = runner.run(journal, request, need, yield_point=yield_point)
                break
            except Interrupted:
                interruptions += 1
        np.testing.assert_array_equal(result.actions, alone[chunk].actions)
        assert result.history == "kept"
        journal = result.journal
    assert interruptions == 6 * 4  # before the VAE, two video passes and one of actions


def test_robots_that_take_turns_attend_in_the_pool_and_get_the_same_bits(runner, alone, monkeypatch):
    pool, in_pool, attend = runner.kv_cache.keys[0].untyped_storage().nbytes(), [], transformer.attend

    def watched(queries, keys, values, heads):
        if keys.shape[1] != 512:  # the text's
            in_pool.append(keys.untyped_storage().nbytes() == values.untyped_storage().nbytes() == pool)
        return attend(queries, keys, values, heads)

    monkeypatch.setattr(transformer, "attend", watched)
    requests = model_requests(runner.policy, sliding(), **FEW)
    robots = [Journal(runner.model.identities[None]) for _ in range(2)]
    for turn in range(6):
        for robot, chunk in enumerate((turn, turn - 2)):
            if chunk >= 0:
                result = run_step(runner, robots[robot], requests[chunk])
                np.testing.assert_array_equal(result.actions, alone[chunk].actions)
                assert result.history == "kept"
                robots[robot] = result.journal
    assert in_pool and all(in_pool)


def test_sampling_may_change_between_chunks_and_leaves_nothing_behind(runner, alone):
    other = {"num_inference_steps": 3, "guidance_scale": 1, "action_guidance_scale": 2, "seed": 5}
    before = run_steps(runner, sliding(), 4, **FEW | other)[-1]
    result = run_step(runner, before.journal, model_requests(runner.policy, sliding(), **FEW)[4])
    np.testing.assert_array_equal(result.actions, alone[4].actions)


def test_large_pictures_are_kept_at_the_models_size(runner):
    run = recorded("resets")[1][0]  # one camera is 120x160, for a view of 32x48
    arrays = run_steps(runner, run, 1, **FEW)[0].journal.arrays
    assert [(clip.shape[1:3], clip.dtype) for clip in journals.cameras_of(arrays, "pictures.0.")] == [
        ((64, 96), np.uint8),
        ((50, 40), np.uint8),
        ((32, 48), np.float32),
    ]


@pytest.mark.parametrize("changes", [{"attn_window": 2}, {"frame_chunk_size": 1}], ids=str)
def test_the_smallest_caches_and_chunks_pass_the_warm_up(tmp_path, changes):
    (tmp_path / "robot.json").write_text(json.dumps(json.loads(SMALL.read_text()) | changes))
    assert warm_up(lingbot_runner(tmp_path / "robot.json"), durable=True).step_seconds > 0


def test_without_guidance_a_session_holds_one_branch_and_can_turn_it_on(runner, alone):
    unguided = FEW | {"guidance_scale": 1}
    results, state = run_steps(runner, sliding(), 6, **unguided), runner.policy.layout.state_blocks
    held = runner.pool.state().held
    assert (len(held[results[-1].journal.episode]) - state, runner.plan.footprint.resting_blocks - state) == (2, 4)
    guided = run_step(runner, results[-1].journal, model_requests(runner.policy, sliding(), **FEW)[6])
    assert guided.history == "rebuilt" and np.array_equal(guided.actions, alone[6].actions)
    again = rebuilt_step(runner, results[4], model_requests(runner.policy, sliding(), **unguided)[5])
    np.testing.assert_array_equal(again.actions, results[5].actions)
