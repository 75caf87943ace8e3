"""Guidance 1, which needs no negative branch, and the setting that gives it to clients that cannot ask."""

import numpy as np
import pytest

from dreamserve.config import Config, load_config
from dreamserve.errors import StartupError
from dreamserve.loading.families import open_model
from dreamserve.recipe import defaults
from tests.support.checkpoints import make_runner, run_alone
from tests.support.episodes import DROID, episode

UNGUIDED = {"sampling_params": {"guidance_scale": 1}}


def test_the_recorded_actions_with_the_setting_and_a_request_may_still_choose(serve, chunks):
    server = serve(sampling=["guidance_scale=1"])
    assert server.status()["recipe"]["guidance_scale"]["default"] == 1
    episode("guidance-1").play(server.robot())
    chunks.play(server.robot(), [0], sampling_params={"guidance_scale": 5})


@pytest.mark.parametrize("keys", [{}, {"return_video": True}])
def test_every_pass_has_one_branch(chunks, keys):
    runner, batches = make_runner(DROID), []
    runner.model.network.transformer.head.register_forward_hook(lambda _, inputs, output: batches.append(len(output)))
    run_alone(runner, [chunks.requests[0] | UNGUIDED | keys])
    assert batches == [1] * 8


def test_a_session_that_changes_its_guidance_rebuilds_bit_for_bit(droid, chunks):
    requests = [
        request | keys for request, keys in zip(chunks.requests, [UNGUIDED, UNGUIDED, {}, UNGUIDED], strict=False)
    ]
    with droid.robot() as robot:
        kept = [robot.ask(request)["actions"] for request in requests]
    chunks.check(2, kept[2])  # so the negative branch was committed when it was needed
    for request, expected in zip(requests, kept, strict=True):
        robot = droid.robot()
        np.testing.assert_array_equal(robot.ask(request | {"session_id": "changes"})["actions"], expected)
        droid.hang_up(robot)


def test_an_unguided_session_holds_half_the_blocks_until_it_needs_the_rest(serve, chunks):
    server = serve(sampling=["guidance_scale=1"], kv_blocks=28, steps="0")
    robot, seen = server.robot(), []
    for request, scale in zip(chunks.requests, (1, 1, 5), strict=False):
        reply = robot.ask(request | {"sampling_params": {"guidance_scale": scale}})
        seen.append((reply["session"]["history"], server.blocks_held()))
    assert seen == [("new", 1), ("kept", 3), ("rebuilt", 10)]
    assert (server.engine.backend.runner.plan.robots, make_runner(DROID, kv_blocks=28).plan.robots) == (5, 2)


def test_the_setting_as_flags_a_file_and_python_give_it(tmp_path):
    (file := tmp_path / "c.yaml").write_text("sampling:\n  steps: [0, 1, 6]\n  seed: 7\n  guidance_scale: 1.5\n")
    for config in (
        load_config({"sampling": ["steps=0,1,6", "seed = 7", "guidance_scale=1.5"]}),
        load_config({}, file),
        Config(sampling={"steps": (0, 1, 6), "seed": 7, "guidance_scale": 1.5}),
    ):
        assert defaults(open_model(config).policy.recipe) == {"seed": 7, "steps": (0, 1, 6), "guidance_scale": 1.5}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"sampling": {"guidance": 1}}, "one of: seed, steps, guidance_scale"),
        ({"sampling": {"guidance_scale": 0}}, "0; expected a number from 1 to 20"),
        ({"sampling": {"steps": [8]}}, "contains 0"),
        ({"sampling": ["seed"]}, "NAME=VALUE"),
        ({"sampling": {"steps": 5}, "steps": 5}, "keep one"),
    ],
)
def test_a_wrong_one_is_named(settings, said):
    with pytest.raises(StartupError, match=said):
        open_model(Config(**settings))
