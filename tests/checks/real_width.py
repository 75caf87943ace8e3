"""The released transformer with one layer, compiled, and the inputs of a denoising pass with both branches."""

from contextlib import nullcontext

import torch

from dreamserve.families import open_policy
from dreamserve.policy import Lease, ModelOptions
from dreamserve_dreamzero.nn.history import History
from dreamserve_dreamzero.nn.positions import Positions
from dreamserve_dreamzero.nn.transformer import Context, Transformer
from dreamserve_wan.compilation import Compiler
from dreamserve_wan.quantization.fp8 import use_fp8

BRANCHES, FRAME_TOKENS, TOKENS, DIM, HEADS = 2, 880, 2 * 880 + 25, 5120, 40


def random(*shape):
    return torch.randn(shape).bfloat16()


def on_meta(dtype, fp8):
    """The spec, and its transformer without weights."""
    spec = open_policy("random-14b", ModelOptions(layers=1)).spec
    with torch.device("meta"):
        transformer = Transformer(spec.sizes).to(dtype).requires_grad_(False)
    if fp8:
        use_fp8(transformer.blocks)
    return spec, transformer


class OneLayer:
    def __init__(self, fp8, frames):
        spec, transformer = on_meta(torch.bfloat16, fp8)
        self.transformer = transformer.to_empty(device="cpu")
        for parameter in transformer.blocks.parameters():
            parameter.copy_(torch.randn(parameter.shape) / DIM**0.5)
        Compiler(transformer.layers)

        window = spec.variants[None].window
        self.rotary = Positions(spec.sizes.transformer, window, 24, torch.device("cpu"), torch.bfloat16).denoise(frames)
        self.tokens, self.time = random(TOKENS, DIM), random(6, DIM)
        self.context = Context(*random(2, BRANCHES, 512, DIM), *random(2, 1, 257, DIM))
        keys, values = random(2, 14, FRAME_TOKENS, DIM)
        lease = Lease([keys], [values], range(14), True, lambda _: nullcontext())
        self.history = History(lease, [range(0, 14, 2), range(1, 14, 2)], frames)

    def run(self):
        return self.transformer(self.tokens, self.time, self.rotary, [self.context], self.history)

    def run_halves(self):
        block, x = self.transformer.layers[0], random(BRANCHES, TOKENS, DIM)
        block.before_attention(x, self.time, self.rotary)
        block.after_attention(x, random(BRANCHES, TOKENS, DIM), self.time, self.context)
