"""A kernel for video and one for actions."""

import pytest

from dreamserve.errors import StartupError
from tests.support.checkpoints import make_runner, open_model
from tests.support.lingbot import SMALL, TINY, TOLERANCE, errors, run_steps, sliding


@pytest.fixture(scope="module")
def embodiment():
    return open_model(TINY, embodiment=SMALL).embodiment


def start(**settings):
    runner = make_runner(TINY, embodiment=SMALL, kv_blocks=100, **settings)
    return runner, (runner.runtime["attention"], runner.runtime["action_attention"])


def test_each_kind_of_pass_runs_the_kernel_that_wins_it(kernels, embodiment):
    kernels.seconds["cudnn"] = lambda queries: 1.0 if queries == embodiment.video_tokens else 5.0
    runner, chosen = start()
    assert chosen == ("cudnn", "flash")
    kernels.calls.clear()
    assert max(errors(run_steps(runner, sliding(), 2), sliding())) <= TOLERANCE
    for tokens, kernel in zip((embodiment.video_tokens, embodiment.action_tokens), chosen, strict=True):
        assert {call.kernel for call in kernels.calls if call.queries == tokens and call.keys > 2 * tokens} == {kernel}
    assert start(attention="efficient")[1] == ("efficient", "efficient")


def test_a_kernel_that_is_wrong_at_one_length_of_history_loses_that_kind_of_pass(kernels, embodiment):
    kernels.faults["cudnn", embodiment.action_tokens, 2 * embodiment.chunk_tokens] = lambda attend, q, k, v: q
    assert start()[1] == ("cudnn", "flash")
    with pytest.raises(StartupError, match="--attention cudnn is wrong"):
        start(attention="cudnn")


@pytest.mark.parametrize(("planning", "expected"), [(1.0, "cudnn"), (20.0, "flash")])
def test_a_kernel_whose_plans_would_take_minutes_of_every_start_is_passed_over(kernels, planning, expected):
    kernels.planning["cudnn"] = planning
    assert start()[1] == (expected, expected)
    assert (len({call for call in kernels.calls if call.kernel == "cudnn"}) == 4) == (expected == "flash")
