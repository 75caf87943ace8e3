"""Times a compiled denoising pass at the real width, with one layer, against its matmuls and attention alone."""

import statistics
import time

import torch

from dreamserve_wan.attention import attend
from tests.checks.real_width import BRANCHES, DIM, FRAME_TOKENS, HEADS, TOKENS, OneLayer, random

BUDGET, ROUNDS, FRAMES = 1.15, 7, 3


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@torch.inference_mode()
def main():
    layer = OneLayer(fp8=False, frames=FRAMES)
    block, context = layer.transformer.layers[0], layer.context
    x, hidden = random(BRANCHES, TOKENS, DIM), random(BRANCHES, TOKENS, block.ffn[2].in_features)
    keys, values = random(2, BRANCHES, FRAMES * FRAME_TOKENS + TOKENS, DIM)

    def matmuls_and_attention():
        for linear in (block.self_attn.qkv, block.self_attn.o, block.cross_attn.q, block.cross_attn.o, block.ffn[0]):
            linear(x)
        block.ffn[2](hidden)
        attend(x, keys, values, HEADS)
        attend(x, context.text_keys, context.text_values, HEADS)
        attend(x.view(1, -1, DIM), context.image_keys, context.image_values, HEADS)

    layer.run()
    matmuls_and_attention()
    pairs = [(seconds(layer.run), seconds(matmuls_and_attention)) for _ in range(ROUNDS)]
    ratios = [whole / alone for whole, alone in pairs]
    whole, alone = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"a pass takes {whole:.2f} s, its matmuls and attention {alone:.2f} s: {statistics.median(ratios):.3f} times "
        f"({min(ratios):.3f} to {max(ratios):.3f}, n={ROUNDS}, {torch.get_num_threads()} threads; budget {BUDGET})"
    )
    raise SystemExit(statistics.median(ratios) > BUDGET)


if __name__ == "__main__":
    main()
