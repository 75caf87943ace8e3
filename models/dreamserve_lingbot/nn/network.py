"""The three networks together, and the place in them of each tensor of a checkpoint."""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import torch
from torch import nn

from dreamserve_lingbot.nn.sizes import Sizes
from dreamserve_lingbot.nn.transformer import Transformer
from dreamserve_wan.loader import Slot, plain_slot, rename
from dreamserve_wan.quantization.linears import AnyLinear, quantize_linears, weight_slot
from dreamserve_wan.text import TextEncoder
from dreamserve_wan.vae import Vae

_FUSED = {"qkv": ("to_q", "to_k", "to_v"), "kv": ("to_k", "to_v")}
_TRANSFORMER_NAMES = {
    r"^video\.embed": "patch_embedding_mlp",
    r"^video\.head": "proj_out",
    r"^video\.": "condition_embedder.",
    r"^actions\.embed": "action_embedder",
    r"^actions\.head": "action_proj_out",
    r"^actions\.": "condition_embedder_action.",
    r"^text_embedder": "condition_embedder.text_embedder",
    r"_embedder\.0": "_embedder.linear_1",
    r"_embedder\.2": "_embedder.linear_2",
    r"ffn\.0": "ffn.net.0.proj",
    r"ffn\.2": "ffn.net.2",
    r"\.q\.": ".to_q.",
    r"\.o\.": ".to_out.0.",
}


class Network(nn.Module):
    """Built on the meta device, so that it costs no memory until `allocate`."""

    def __init__(self, sizes: Sizes, dtype: torch.dtype, precision: str = "") -> None:
        super().__init__()
        self.sizes = sizes
        with torch.device("meta"):
            self.transformer = Transformer(sizes)
            self.text = TextEncoder(sizes.text)
            self.vae = Vae(sizes.vae)
        del self.vae.wan.decoder, self.vae.wan.post_quant_conv
        self.to(dtype).eval().requires_grad_(False)
        quantize_linears(self.transformer.blocks, precision)

    def allocate(self, device: torch.device, text_device: torch.device) -> None:
        self.text.to_empty(device=text_device)
        self.transformer.to_empty(device=device)
        self.vae.to_empty(device=device)
        self.vae.place_constants(self.sizes.latent_mean, self.sizes.latent_std, device)

    def slots(self) -> dict[str, Slot]:
        """By the checkpoint's folder and name."""
        slots = {f"transformer/{rename(name, _TRANSFORMER_NAMES)}": slot for name, slot in _slots(self.transformer)}
        for name, parameter in self.text.umt5.named_parameters():
            stored = "shared.weight" if name == "embed_tokens.weight" else f"encoder.{name}"
            slots[f"text_encoder/{stored}"] = plain_slot(parameter)
        return slots | {f"vae/{name}": plain_slot(parameter) for name, parameter in self.vae.wan.named_parameters()}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: slot.shape for name, slot in self.slots().items()}


@lru_cache(maxsize=8)
def outline(sizes: Sizes, dtype: torch.dtype = torch.bfloat16, precision: str = "") -> Network:
    """A network that is never allocated or changed, to read shapes and sizes from."""
    return Network(sizes, dtype, precision)


def _slots(transformer: Transformer) -> Iterator[tuple[str, Slot]]:
    """By our own names, with the fused layers taken apart."""
    for path, layer in transformer.named_modules():
        if isinstance(layer, AnyLinear):
            parent, dot, leaf = path.rpartition(".")
            parts = _FUSED.get(leaf, (leaf,))
            for index, part in enumerate(parts):
                yield f"{parent}{dot}{part}.weight", weight_slot(layer, index, len(parts))
                yield f"{parent}{dot}{part}.bias", plain_slot(layer.bias.chunk(len(parts))[index])
        else:
            for name, parameter in layer.named_parameters(path, recurse=False):
                yield name, plain_slot(parameter, (1, *parameter.shape) if name.endswith("scale_shift_table") else None)
