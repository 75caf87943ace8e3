"""The parts of Wan's transformer layer that no family changes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Rotary(NamedTuple):
    cos: Tensor  # (T, 1, head width) float32, each angle twice
    sin: Tensor  # the same, negated for the first of each pair


def angles(positions: Tensor, width: int) -> Tensor:
    """(n,) -> (n, width / 2)."""
    frequencies = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.outer(positions.double(), frequencies)


def rotary_table(*parts: Tensor) -> Tensor:
    """Angles (n, ...) that together cover half a head -> (2, n, 1, head width): cosines, then signed sines."""
    joined = torch.cat(parts, -1)
    cos, sin = joined.cos(), joined.sin()
    pairs = torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)])
    return pairs.flatten(2)[:, :, None].float()


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Turn each head's adjacent pairs, in float32."""
    heads = x.unflatten(-1, (-1, rotary.cos.shape[-1]))
    swapped = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(heads * rotary.cos, swapped, rotary.sin).flatten(-2).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], 1 + scale, shift, eps)


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))
