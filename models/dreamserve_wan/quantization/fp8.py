"""FP8 linear layers, with one scale per row of the weight and one per token."""

import torch
from torch import Tensor, nn

from dreamserve.errors import StartupError, one_line

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, n) -> the same in FP8, and float32 scales (rows, 1)."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(_FP8), scale


def _multiply(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    rows, row_scale = quantize(x)
    return torch._scaled_mm(rows, weight.T, row_scale, scale.view(1, -1), bias, out_dtype=x.dtype, use_fast_accum=True)


class Fp8Linear(nn.Module):
    def __init__(self, like: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty_like(like.weight, dtype=_FP8), requires_grad=False)
        self.scale = nn.Parameter(like.weight.new_empty(like.out_features, 1, dtype=torch.float32), requires_grad=False)
        self.bias = like.bias

    def forward(self, x: Tensor) -> Tensor:
        return _multiply(x.flatten(0, -2), self.weight, self.scale, self.bias).unflatten(0, x.shape[:-1])


def use_fp8(module: nn.Module) -> None:
    """Replace every linear layer of a module that has no weights yet."""
    for path, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            if layer.in_features % 16 or layer.out_features % 16:
                raise StartupError(
                    f"fp8 needs widths that are multiples of 16, and {path} is {tuple(layer.weight.shape)}"
                )
            module.set_submodule(path, Fp8Linear(layer))


def probe_fp8(device: torch.device) -> None:
    """Refuse a device on which a row-wise FP8 product fails, or is wrong."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 256, generator=generator).bfloat16() for rows in (50, 128))
    expected = x.float() @ weight.float().T
    remedy = "use --dtype bfloat16"
    try:
        product = _multiply(x.to(device), *quantize(weight.to(device)), weight.new_zeros(128).to(device)).cpu()
    except RuntimeError as error:
        raise StartupError(f"fp8 cannot run on {device} ({one_line(error)}); {remedy}") from error
    if not (product - expected).norm() < 0.1 * expected.norm():  # rounding to FP8 alone gives 0.04
        raise StartupError(f"fp8 gives wrong products on {device}; {remedy}")
