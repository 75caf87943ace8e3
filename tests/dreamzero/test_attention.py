"""Which attention kernel runs: the same one in every process, and the one that the status names."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from dreamserve.choices import choices_file, choose_once
from dreamserve.errors import StartupError
from tests.support.checkpoints import make_runner, open_model, run_alone
from tests.support.episodes import DROID
from tests.support.kernels import enabled_kernels

pytestmark = pytest.mark.usefixtures("new_machine")


def chosen(**settings):
    return make_runner(DROID, **settings).runtime["attention"]


def test_the_kernel_is_timed_once_and_kept_for_as_long_as_it_runs(kernels):
    speeds = kernels.seconds
    assert chosen() == "cudnn"
    speeds.update(cudnn=9.0, efficient=1.9)
    assert chosen() == "cudnn"
    assert chosen(attention="efficient") == "efficient" and chosen() == "cudnn"
    assert chosen(dtype="bfloat16") == "flash"  # another question, and efficient does not win it clearly
    speeds["cudnn"] = None
    assert chosen() == "flash"


def test_processes_that_start_together_take_one_answer():
    answers = iter("abcd")
    with ThreadPoolExecutor(4) as threads:
        assert {*threads.map(lambda _: choose_once("which", list("dcba"), answers.__next__), range(4))} == {"a"}
    assert json.loads(choices_file().read_text()) == {"which": "a"}


def test_where_no_choice_can_be_kept_none_is_timed(kernels, tmp_path, caplog):
    (tmp_path / "dreamserve").write_text("in the way")
    assert chosen() == "flash" and "untimed" in caplog.text


def test_the_flag_sets_what_runs_and_the_status_says_so(serve, droid, chunks, monkeypatch):
    assert droid.status()["runtime"] == {
        "device": "the CPU",
        "dtype": "float32",
        "compile": False,
        "attention": "flash",
    }
    server = serve(attention="math", steps="0")
    assert server.status()["runtime"]["attention"] == "math"
    ours, usual = (s.robot().ask(chunks.requests[0] | {"sampling_params": {"steps": [0]}}) for s in (server, droid))
    assert 0 < abs(ours["actions"] - usual["actions"]).max() < chunks.tolerance
    with pytest.raises(StartupError, match=r"--attention cudnn cannot run on cpu.*flash, math"):
        chosen(attention="cudnn")


def test_a_prompt_is_never_encoded_under_cudnn(kernels, chunks):
    runner, in_text = make_runner(DROID, steps="0"), []
    runner.model.network.text.umt5.register_forward_pre_hook(lambda *_: in_text.extend(enabled_kernels()))
    kernels.calls.clear()
    run_alone(runner, chunks.requests[:1])
    assert "cudnn" in {call.kernel for call in kernels.calls} and in_text and "cudnn" not in in_text


def skips_the_last_key(attend, q, k, v):
    return attend(q, k[:, :, :-1], v[:, :, :-1])


def ignores_the_strides(attend, q, k, v):
    dense = (k.shape[1] * k.shape[2] * k.shape[3], k.shape[3], k.shape[1] * k.shape[3], 1)
    return attend(q, k.as_strided(k.shape, dense), v)


def reads_past_the_end(attend, q, k, v):
    """It gives those values no weight, which is right until a free block holds a NaN."""
    after = v.as_strided(v.shape, v.stride(), v.storage_offset() + v.stride(2))[:, :, -1:]
    return attend(q, k, v) + 0 * after


def spoils_the_last_query(attend, q, k, v):
    result = attend(q, k, v)
    result[-1, -1, -1] *= 1.2
    return result


@pytest.mark.parametrize("fault", [skips_the_last_key, ignores_the_strides, reads_past_the_end, spoils_the_last_query])
def test_a_kernel_that_is_wrong_at_one_real_shape_is_passed_over_or_refused(kernels, chunks, caplog, fault):
    """The shape is a window's second commit, which is not the one that is timed."""
    frame = open_model(DROID).spec.variants[None].window.frame_tokens
    kernels.faults["cudnn", 2 * frame, 3 * frame] = fault
    runner = make_runner(DROID)
    assert runner.runtime["attention"] == "flash"
    assert re.search(f"cudnn attention is wrong by .* {2 * frame} queries over {3 * frame} keys", caplog.text)
    for call, actions in enumerate(run_alone(runner, chunks.requests[:2])):
        chunks.check(call, actions)
    with pytest.raises(StartupError, match=rf"--attention cudnn is wrong by .* over {3 * frame} keys.*leave it out"):
        chosen(attention="cudnn")


def test_a_kept_choice_is_checked_at_every_start_and_with_no_right_kernel_nothing_is_served(kernels):
    assert chosen() == "cudnn"
    for wrong, left in (("cudnn", "flash"), ("flash", "efficient"), ("efficient", "math")):
        kernels.faults[wrong, 257, 257] = skips_the_last_key  # in the image encoder
        assert chosen() == left
    kernels.faults["math", 257, 257] = skips_the_last_key
    with pytest.raises(StartupError, match="no attention kernel is right on cpu"):
        chosen()
