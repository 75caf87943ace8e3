"""The quantised linear layers, on their own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dreamserve.errors import StartupError
from dreamserve_wan.compilation import INDUCTOR_OPTIONS
from dreamserve_wan.quantization import nvfp4
from dreamserve_wan.quantization.linears import quantize_linears, weight_slot
from tests.support.checkpoints import needs_cpu_fp8

pytestmark = needs_cpu_fp8
each_kind = pytest.mark.parametrize("kind", ["fp8 row-wise", "fp8 tensor-wise", "nvfp4"])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def make_layer(kind, *parts, device="cpu"):
    """From the parts of its weight, last first, as a checkpoint may give them."""
    precision, _, kernel = kind.partition(" ")
    weight = torch.cat(parts)
    module = nn.Sequential(nn.Linear(*weight.T.shape, device="meta", dtype=torch.bfloat16)).requires_grad_(False)
    quantize_linears(module, precision)
    (layer,) = module.to_empty(device=device)
    for parameter in layer.parameters():
        parameter.view(torch.uint8).fill_(255)  # a NaN in every format, wherever loading leaves a gap
    for part in reversed(range(len(parts))):
        weight_slot(layer, part, len(parts)).fill(parts[part])
    layer.bias.copy_(random(len(weight)))
    layer.kernel = kernel
    return layer


@each_kind
def test_parts_of_very_different_sizes_each_keep_their_accuracy(kind):
    parts, x = [random(80, 160) * size for size in (1e-4, 1, 1e4)], random(2, 70, 160)
    layer = make_layer(kind, *parts)
    layer.bias.zero_()
    for ours, part in zip(layer(x).float().chunk(3, -1), parts, strict=True):
        exact = F.linear(x.float(), part.float())
        assert (ours - exact).norm() / exact.norm() == pytest.approx(
            {"fp8": 0.04, "nvfp4": 0.14}[layer.precision], rel=0.15
        )


@each_kind
def test_a_token_depends_on_no_other_and_one_that_is_not_finite_stays_so(kind):
    layer, x = make_layer(kind, random(48, 64)), random(2, 9, 64)
    expected = layer(x)
    x[1, 0] *= 1e30
    x[1, 1] = 0
    x[1, 2, 5], x[1, 3, 5] = float("nan"), float("inf")
    result = layer(x)
    assert torch.equal(result[0], expected[0]) and result[1, 0].isfinite().all()
    assert torch.equal(result[1, 1], layer.bias)
    assert not result[1, 2:4].isfinite().any()


def test_the_two_fp8_kernels_differ_only_by_rounding():
    weight, x = random(48, 64) / 8, random(30, 64)
    by_row, by_tensor = (make_layer(f"fp8 {kernel}", weight)(x) for kernel in ("row-wise", "tensor-wise"))
    torch.testing.assert_close(by_row, by_tensor, rtol=2**-7, atol=2**-6)
    assert not torch.equal(by_row, by_tensor)


def test_nvfp4_rounds_to_the_nearest_value_and_ties_to_the_even_one():
    given = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.26, -0.74, -1.5, -2.4, -2.6, -4.9, -5.1, 0]
    nearest = [6, 0, 1, 1, 2, 2, 4, 4, -0.5, -0.5, -1.5, -2, -3, -4, -6, 0]
    values, scales, outer = nvfp4.quantize_tokens(torch.tensor([given]))
    assert values[0, :2].tolist() == [0x07, 0x22]  # the first of a pair is the low half
    assert (nvfp4.dequantize(values, nvfp4.swizzle(scales)) * outer).tolist() == [nearest]


def test_an_outlier_costs_the_rest_of_its_token_little():
    x = random(8, 256).float()
    x[:, 0] = 3e4
    values, scales, outer = nvfp4.quantize_tokens(x)
    rest = (nvfp4.dequantize(values, nvfp4.swizzle(scales)) * outer - x)[:, 16:]
    assert rest.norm() < 0.11 * x[:, 16:].norm()


def test_nvfp4s_scales_lie_where_cublas_documents_them():
    scales = torch.arange(1, 1 + 130 * 10).view(130, 10)
    row, column = torch.meshgrid(torch.arange(130), torch.arange(10), indexing="ij")
    offsets = 512 * (row // 128 * 3 + column // 4) + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    flat = nvfp4.swizzle(scales)
    assert len(flat) == 256 * 12 and torch.equal(flat[offsets], scales) and flat.sum() == scales.sum()


def test_off_the_cpu_nvfp4_calls_torchs_product_as_cuda_wants_it(monkeypatch):
    calls, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *given, **named: calls.append(given) or scaled_mm(*given, **named))
    result = make_layer("nvfp4", random(48, 160), device="meta")(random(2, 70, 160).to("meta"))
    ((x, weight, *scales),) = calls
    assert (result.shape, result.dtype) == ((2, 70, 48), torch.bfloat16)
    assert x.dtype == weight.dtype == torch.float4_e2m1fn_x2 and x.is_contiguous() and weight.T.is_contiguous()
    assert [(len(part), part.dtype) for part in scales] == [(n * 12, torch.float8_e4m3fn) for n in (256, 128)]


@pytest.mark.parametrize(("precision", "inputs", "outputs"), [("fp8", 24, 32), ("fp8", 32, 24), ("nvfp4", 48, 32)])
def test_widths_that_cuda_refuses_are_refused_everywhere(precision, inputs, outputs):
    with pytest.raises(StartupError, match=f"{precision} needs.*odd has {inputs} and {outputs}; use --dtype bfloat16"):
        quantize_linears(nn.ModuleDict({"odd": nn.Linear(inputs, outputs)}), precision)


@pytest.mark.slow
def test_inductor_quantises_to_nvfp4_as_eager_mode_does():
    def quantize(x):
        return nvfp4.quantize_tokens(x * 1.1)  # compiled, this product would not be rounded to bfloat16

    x = random(130, 160) * random(130, 1)
    compiled = torch.compile(quantize, fullgraph=True, options=INDUCTOR_OPTIONS)(x)
    assert all(map(torch.equal, compiled, nvfp4.quantize_tokens(x.float() * 1.1)))
