"""The noise that sampling starts from."""

from collections.abc import Callable

import torch
from torch import Tensor

from dreamserve.policy import ModelOptions, Placement


def seeded_noise(placement: Placement, options: ModelOptions, seed: int) -> Callable[..., Tensor]:
    """A function that draws one shape after another from this seed, and gives them on the model's device."""
    device, dtype = placement.device, placement.dtype
    if options.noise == "cpu" or device.type != "cuda":
        # In float32 whatever the model's dtype, since a CPU's bfloat16 numbers change between releases of torch.
        device, dtype = torch.device("cpu"), torch.float32
    generator = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype).to(placement.device)
