"""Which attention kernel runs: the same one in every process, and the one that the status names."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from dreamserve.choices import choices_file, choose_once
from dreamserve.errors import StartupError
from dreamserve_wan import attention, timing
from tests.support.checkpoints import make_runner, run_alone
from tests.support.episodes import DROID

pytestmark = pytest.mark.usefixtures("new_machine")


def enabled_kernels():
    return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)


@pytest.fixture
def speeds(monkeypatch):
    """A device that has every kernel, on a clock that each moves by its entry here."""
    seconds, clock = {"flash": 2.0, "cudnn": 1.0, "efficient": 3.0, "math": 0.1}, [0.0]

    def attend(queries, *_):
        (name,) = (name for name, backend in attention.KERNELS.items() if [backend] == enabled_kernels())
        if seconds[name] is None:
            raise RuntimeError("No available kernel")
        clock[0] += seconds[name]
        return queries

    monkeypatch.setattr(attention, "attend", attend)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    return seconds


def chosen(**settings):
    return make_runner(DROID, **settings).runtime["attention"]


def test_the_kernel_is_timed_once_and_kept_for_as_long_as_it_runs(speeds):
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


def test_where_no_choice_can_be_kept_none_is_timed(speeds, tmp_path, caplog):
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


def test_a_prompt_is_never_encoded_under_cudnn(speeds, chunks, monkeypatch):
    runner, sdpa, in_text = make_runner(DROID, steps="0"), F.scaled_dot_product_attention, []
    runner.model.network.text.umt5.register_forward_pre_hook(lambda *_: in_text.extend(enabled_kernels()))
    first = set()

    def watched(*given, **options):
        first.add(enabled_kernels()[0])
        with attention.preferring("flash"):  # which this CPU has
            return sdpa(*given, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    run_alone(runner, chunks.requests[:1])
    assert SDPBackend.CUDNN_ATTENTION in first and in_text and SDPBackend.CUDNN_ATTENTION not in in_text
