"""Which quantised products a device gets, and what it is told. A CPU stands in for the GPU, on a false clock."""

import pytest
import torch
from torch import nn

from dreamserve.choices import choices_file
from dreamserve.errors import StartupError
from dreamserve.policy import Placement
from dreamserve_wan import timing
from dreamserve_wan.quantization import nvfp4, tuning
from dreamserve_wan.quantization.linears import quantize_linears
from tests.support.checkpoints import needs_cpu_fp8

pytestmark = [needs_cpu_fp8, pytest.mark.usefixtures("new_machine")]


@pytest.fixture
def card(monkeypatch):
    """Each product's seconds, or None for one that fails. "rows" collects the numbers of rows that were multiplied."""
    card, clock = {"row-wise": 5, "tensor-wise": 5, "nvfp4": 3, "bfloat16": 10, "rows": set()}, [0.0]

    def timed(owner, name, kind):
        real = getattr(owner, name)

        def product(*given, **named):
            if card[kind(*given)] is None:
                raise RuntimeError("no kernel image")
            start, result = clock[0], real(*given, **named)
            clock[0] = start + card[kind(*given)]
            card["rows"].add(len(given[0]))
            return result

        monkeypatch.setattr(owner, name, product)

    timed(torch, "_scaled_mm", lambda x, weight, scale, *_: "row-wise" if scale.ndim else "tensor-wise")
    timed(nvfp4, "multiply", lambda *_: "nvfp4")
    timed(tuning.F, "linear", lambda *_: "bfloat16")
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(tuning, "gpu_name", lambda _: "a card")
    return card


def tune(precision, rows=(70,), compile=True):
    """The FP8 kernel that is reported, which must be the one that the layer will use."""
    module = nn.ModuleDict({"qkv": nn.Linear(128, 96, device="meta"), "out": nn.Linear(256, 64, device="meta")})
    quantize_linears(module, precision, ("qkv",))
    placement = Placement(torch.device("cpu"), torch.bfloat16, compile=compile, quantization=precision)
    assert tuning.tune_linears(module, rows, placement) == {"fp8": module.qkv.kernel}
    return module.qkv.kernel


@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_the_fp8_kernel_is_timed_once_at_the_real_shapes_and_kept_for_as_long_as_it_works(card, caplog, precision):
    card["row-wise"] = 9
    assert tune(precision) == "tensor-wise" and card["rows"] == {70}
    card["row-wise"] = 5.2
    assert tune(precision) == "tensor-wise"
    assert tune(precision, rows=[35]) == "row-wise"  # another question, and tensor-wise does not win it clearly
    card["tensor-wise"] = None
    assert tune(precision) == "row-wise" and "no faster" not in caplog.text


def test_a_card_whose_row_wise_product_fails_still_runs_fp8(card):
    card["row-wise"] = None
    assert tune("fp8") == "tensor-wise"
    card["tensor-wise"] = None
    with pytest.raises(StartupError, match=r"fp8 cannot run on cpu \(.*no kernel image\); use --dtype bfloat16"):
        tune("fp8")


@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_a_precision_that_is_no_faster_is_said_at_every_start(card, caplog, precision):
    card.update({"row-wise": 9.5, "tensor-wise": 9.5, "nvfp4": 9.5})
    tune(precision)
    card["bfloat16"] = 100  # not timed again
    tune(precision)
    assert caplog.text.count(f"{precision} is no faster than bfloat16 on a card") == 2


def test_so_is_one_that_is_not_compiled(card, caplog):
    tune("fp8", compile=False)
    assert "fp8 is no faster than bfloat16 unless it is compiled" in caplog.text


def test_a_cpu_times_nothing(caplog):
    assert tune("fp8") == tune("nvfp4") == "row-wise" and not choices_file().exists()
    assert "nvfp4 is no faster than bfloat16 on a CPU" in caplog.text


def test_nvfp4_is_refused_where_it_fails(card):
    card["nvfp4"] = None
    with pytest.raises(StartupError, match=r"nvfp4 cannot run on cpu.*no kernel image.*--dtype fp8"):
        tune("nvfp4")


def test_nvfp4_is_refused_where_the_scales_are_read_in_another_order(monkeypatch):
    multiply = nvfp4.multiply

    def misread(x, x_scales, *weight):
        return multiply(x, x_scales.view(-1, 2).flip(1).flatten(), *weight)

    monkeypatch.setattr(nvfp4, "multiply", misread)
    with pytest.raises(StartupError, match=r"nvfp4 gives wrong products on cpu.*--dtype fp8"):
        tune("nvfp4")


def last_row_is_zero(result):
    result[-1] = 0


def one_element_is_not_finite(result):
    result[3, 5] = float("nan")


def a_tenth_too_large(result):
    result *= 1.1


@pytest.mark.parametrize("spoil", [last_row_is_zero, one_element_is_not_finite, a_tenth_too_large])
def test_a_product_that_is_wrong_at_one_number_of_rows_alone_is_never_used(monkeypatch, caplog, spoil):
    def wrong_at_257_rows(owner, name, when=lambda *_: True):
        real = getattr(owner, name)

        def product(*given, **named):
            result = real(*given, **named)
            if len(result) == 257 and when(*given):
                spoil(result)
            return result

        monkeypatch.setattr(owner, name, product)

    wrong_at_257_rows(torch, "_scaled_mm", lambda x, weight, scale, *_: scale.ndim)
    wrong_at_257_rows(nvfp4, "multiply")
    assert tune("fp8", rows=[70, 256]) == tune("nvfp4", rows=[70, 256]) == "row-wise"
    assert tune("fp8", rows=[70, 257]) == "tensor-wise"
    assert "row-wise fp8 gives wrong products on cpu for 257 rows of 128 to 96, and is passed over" in caplog.text
    with pytest.raises(StartupError, match="nvfp4 gives wrong products on cpu for 257 rows of 256 to 64"):
        tune("nvfp4", rows=[70, 257])
    wrong_at_257_rows(torch, "_scaled_mm", lambda x, weight, scale, *_: not scale.ndim)
    with pytest.raises(StartupError, match=r"fp8 gives wrong products on cpu for 257 rows.*--dtype bfloat16"):
        tune("fp8", rows=[70, 257])


def test_a_product_that_forgets_its_bias_is_passed_over(monkeypatch):
    real = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *given, **named: real(*given[:4], **named))
    assert tune("fp8") == "tensor-wise"
