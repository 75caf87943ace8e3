"""NVFP4 against torchao's reference. `make test-torchao` runs these."""

import pytest
import torch
from torch import nn

from dreamserve_wan.quantization import nvfp4

pytest.importorskip("torchao", reason="torchao is kept out of the environment; run `make test-torchao`")
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

SHAPES = [(1, 32), (50, 160), (128, 64), (300, 5120), (257, 13824)]


def uneven(rows, width, dtype=torch.bfloat16):
    """Rows of very different sizes, in which groups differ a thousandfold."""
    draw = torch.Generator().manual_seed(rows)
    groups = torch.randn(rows, width // 16, 16, generator=draw) * 1000 ** torch.rand(
        rows, width // 16, 1, generator=draw
    )
    return (groups.flatten(1) * 1e-6 ** torch.rand(rows, 1, generator=draw)).to(dtype)


def as_bytes(tensor):
    return tensor.view(torch.uint8).flatten()


def theirs(x):
    scale = per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=True)


def loaded(weight):
    like = nn.Linear(weight.shape[1], len(weight), dtype=torch.bfloat16).requires_grad_(False)
    layer = nvfp4.Nvfp4Linear(like)
    layer.fill(slice(None), weight)
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])  # a merged LoRA arrives in float32
@pytest.mark.parametrize("shape", SHAPES)
def test_a_loaded_weight_has_their_values_scales_and_layout(shape, dtype):
    weight = uneven(*shape, dtype)
    weight[0, :16] = 0
    layer, expected = loaded(weight), theirs(weight)
    assert torch.equal(layer.weight, expected.qdata)
    assert torch.equal(layer.group_scales, as_bytes(expected.scale))
    assert layer.scale.eq(expected.per_tensor_scale).all()
    ours = nvfp4.dequantize(layer.weight, layer.group_scales) * layer.scale
    torch.testing.assert_close(ours, expected.dequantize(torch.float32), rtol=1e-6, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_activations_have_their_values_scales_and_layout_given_each_tokens_outer_scale(shape):
    x = uneven(*shape)
    values, group_scales, token_scales = nvfp4.quantize_tokens(x)
    expected_scales, expected_values = nvfp4_quantize(x, per_tensor_scale=token_scales)
    assert torch.equal(values, expected_values)
    assert torch.equal(nvfp4.swizzle(group_scales), as_bytes(to_blocked(expected_scales)))
    ratios = token_scales[:, 0] / per_tensor_amax_to_scale(x.abs().amax(1))
    assert ratios.min() > 0.95 and ratios.max() < 2  # the power of two next to theirs


def test_every_bfloat16_in_range_rounds_as_theirs():
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    x = torch.full((int((every.abs() <= 6).sum()), 32), 6, dtype=torch.bfloat16)  # so that the scales come to one
    x[:, 0] = every[every.abs() <= 6]
    values, _, token_scales = nvfp4.quantize_tokens(x)
    assert torch.equal(values, nvfp4_quantize(x, per_tensor_scale=token_scales)[1])
    assert torch.equal(loaded(x).weight, theirs(x).qdata)


def test_a_layer_gives_the_product_of_what_they_would_dequantise():
    x, weight = uneven(50, 160), uneven(48, 160)
    layer, (_, _, token_scales) = loaded(weight), nvfp4.quantize_tokens(x)
    layer.bias.zero_()
    tokens = [
        NVFP4Tensor.to_nvfp4(token[None], per_tensor_scale=scale[0]).dequantize(torch.float32)
        for token, scale in zip(x, token_scales, strict=True)
    ]
    rows, columns = torch.cat(tokens).double(), theirs(weight).dequantize(torch.float32).double().T
    expected = rows @ columns
    # Two roundings to bfloat16, and those to float32, which show where the terms cancel.
    assert ((layer(x) - expected).abs() <= 2**-7 * expected.abs() + 2**-22 * rows.abs() @ columns.abs()).all()
