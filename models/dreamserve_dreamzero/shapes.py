"""Every shape that a step gives to attention and to the layers' products. A test holds these against a traced run."""

import math
from collections.abc import Iterator

from dreamserve_dreamzero.checkpoint.sizes import IMAGE_TOKENS
from dreamserve_dreamzero.checkpoint.spec import ModelSpec
from dreamserve_wan.attention_tuning import Shape
from dreamserve_wan.sizes import TEXT_ROWS


def attention_shapes(spec: ModelSpec, held: int) -> list[Shape]:
    """For a device that holds this many guidance branches. The first is a window's last denoising pass."""
    heads, width, image = spec.sizes.transformer.heads, spec.sizes.transformer.dim, spec.sizes.image
    shapes = []
    for branches, tokens, history in _passes(spec, held):
        shapes += [
            Shape(branches, tokens, history + tokens, heads, width, held),
            Shape(branches, tokens, TEXT_ROWS, heads, width),
            Shape(1, branches * tokens, IMAGE_TOKENS, heads, width),
        ]
    latents = math.prod(spec.variants[None].window.latent_size)
    clip = Shape(1, IMAGE_TOKENS, IMAGE_TOKENS, image.heads, image.dim)
    return [*shapes, clip, Shape(1, latents, latents, 1, spec.sizes.vae.attention_dim)]


def product_rows(spec: ModelSpec, held: int) -> list[int]:
    """In the same order."""
    return [*(branches * tokens for branches, tokens, _ in _passes(spec, held)), held * TEXT_ROWS, IMAGE_TOKENS]


def _passes(spec: ModelSpec, held: int) -> Iterator[tuple[int, int, int]]:
    """Each pass's branches, its own tokens, and the committed tokens before them."""
    for variant in spec.variants.values():
        window, horizon = variant.window, variant.embodiment.robot.horizon
        frame, chunk = window.frame_tokens, window.chunk_frames * window.frame_tokens
        for branches in range(held, 0, -1):
            for context in range(window.max_context * frame, 0, -chunk):
                committed = min(chunk, context)  # a window's first commit is one frame
                yield branches, chunk + horizon + 1, context
                yield branches, committed, context - committed
