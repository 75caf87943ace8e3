"""Every shape that a step gives to attention and to the layers' products. A test holds these against a traced run."""

from dreamserve_lingbot.cache import BRANCHES, CacheLayout
from dreamserve_lingbot.nn.sizes import Sizes
from dreamserve_lingbot.robot.embodiment import STRIDE, Embodiment
from dreamserve_wan.attention_tuning import Shape
from dreamserve_wan.sizes import TEXT_ROWS


def video_shapes(sizes: Sizes, layout: CacheLayout, usual_branches: int) -> list[Shape]:
    """With the VAE's. The first is a denoising pass with a full cache."""
    embodiment = layout.embodiment
    # Once the ring is full, the video also sees the actions of the chunk that has left it.
    lengths = [_chunk_ends(layout)[0], *(end - embodiment.action_tokens for end in _chunk_ends(layout))]
    latents = [tile.height * tile.width // STRIDE**2 for tile in embodiment.tiles]
    vae = [Shape(1, count, count, 1, sizes.vae.attention_dim) for count in latents]
    return _pass_shapes(layout, embodiment.video_tokens, lengths, usual_branches) + vae


def action_shapes(layout: CacheLayout, usual_branches: int) -> list[Shape]:
    """The first is a denoising pass with a full cache."""
    return _pass_shapes(layout, layout.embodiment.action_tokens, _chunk_ends(layout), usual_branches)


def product_rows(embodiment: Embodiment) -> list[int]:
    """The first is a guided pass over video."""
    passes = (embodiment.video_tokens, embodiment.action_tokens)
    return [*(branches * tokens for tokens in passes for branches in (BRANCHES, 1)), BRANCHES * TEXT_ROWS]


def _chunk_ends(layout: CacheLayout) -> list[int]:
    return [places * layout.embodiment.chunk_tokens for places in range(layout.ring_places + 1, 0, -1)]


def _pass_shapes(layout: CacheLayout, tokens: int, lengths: list[int], usual_branches: int) -> list[Shape]:
    heads, width, shapes = layout.sizes.heads, layout.sizes.dim, []
    for branches in (usual_branches, 1, BRANCHES):  # a request may turn guidance on or off
        shapes += [Shape(branches, tokens, length, heads, width, BRANCHES) for length in lengths]
        shapes.append(Shape(branches, tokens, TEXT_ROWS, heads, width))
    return shapes
