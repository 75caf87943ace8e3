"""The device memory that a step works in. A test holds this formula against a traced run at the released size."""

from dreamserve_lingbot.cache import BRANCHES, CacheLayout
from dreamserve_lingbot.nn.sizes import Sizes
from dreamserve_lingbot.robot.embodiment import PICTURES_PER_FRAME
from dreamserve_wan.sizes import TEXT_ROWS
from dreamserve_wan.text import CACHED_PROMPTS

_FRAGMENTATION = 1.2
_GRAPH_BYTES_PER_LAYER = 64 << 10  # an allowance for the driver's record of a layer's kernels


def working_bytes(sizes: Sizes, layout: CacheLayout, itemsize: int) -> int:
    """The stages run one after another, so the largest of them decides. Terms count elements, unless they say bytes."""
    transformer, text, embodiment = sizes.transformer, sizes.text, layout.embodiment
    pictures = PICTURES_PER_FRAME * embodiment.frames
    pixels = sum(tile.height * tile.width for tile in embodiment.tiles)
    place = 2 * transformer.layers * BRANCHES * embodiment.chunk_tokens * transformer.dim

    # A level's input, and each convolution's input, padded input and output, at a quarter of the pixels.
    encode = 5 * (pictures + 2) * pixels // 4 * sizes.vae.dim
    prompt = TEXT_ROWS * (6 * text.heads * TEXT_ROWS + 8 * text.ffn_dim)
    check = 3 * place  # a graph's results beside the plain pass's, which covers the chunk that leaves the ring
    # The graphs keep their working memory to themselves, beside that of a plain pass.
    passes = 2 * BRANCHES * embodiment.video_tokens * (16 * transformer.dim + 2 * transformer.ffn_dim)
    largest = max(encode, prompt, check) + passes + 2 * layout.state_elements

    context = transformer.layers * 2 * BRANCHES * TEXT_ROWS * transformer.dim
    always = context + (CACHED_PROMPTS + 3) * TEXT_ROWS * text.dim
    picture_bytes = 80 * pictures * pixels  # up to four times the pixels as they came, and all of it in float32
    graph_bytes = 5 * (embodiment.cached_chunks + 1) * transformer.layers * _GRAPH_BYTES_PER_LAYER
    return int(itemsize * (always + _FRAGMENTATION * largest)) + picture_bytes + graph_bytes
