"""The device memory that a step works in. A test holds this formula against a traced run at the released size."""

from dreamserve_dreamzero.checkpoint.sizes import IMAGE_TOKENS, Sizes
from dreamserve_dreamzero.window import Window
from dreamserve_wan.sizes import TEXT_ROWS
from dreamserve_wan.text import CACHED_PROMPTS

_FRAGMENTATION = 1.2


def working_bytes(sizes: Sizes, window: Window, horizon: int, itemsize: int) -> int:
    """The stages run one after another, so the largest of them decides. All terms count elements."""
    transformer, vae, text = sizes.transformer, sizes.vae, sizes.text
    pixels = window.height * window.width // (4 if vae.wan22 else 1)  # at the VAE's widest layer

    # Five clips at full resolution: a residual block's input, and each convolution's input, padded input and output.
    encode = 5 * max(4 * window.chunk_frames + 3, 12) * pixels * vae.dim
    # Four frames at a time, partly in float32, beside two remembered frames for each convolution.
    decode = (95 if vae.wan22 else 60) * pixels * vae.decoder_dim
    tokens = 2 * (window.chunk_frames * window.frame_tokens + horizon + 1)
    history = 2 * 2 * (window.max_context * window.frame_tokens) * transformer.dim  # copied, in a full pool
    context = transformer.layers * 2 * (2 * TEXT_ROWS + IMAGE_TOKENS) * transformer.dim
    denoise = context + history + tokens * (12 * transformer.dim + 8 * transformer.ffn_dim)
    prompt = TEXT_ROWS * (6 * text.heads * TEXT_ROWS + 8 * text.ffn_dim)
    image = IMAGE_TOKENS * 8 * sizes.image.ffn_dim

    always = (CACHED_PROMPTS + 3) * TEXT_ROWS * text.dim + 100 * window.height * window.width  # prompts and pictures
    return int(itemsize * (always + _FRAGMENTATION * max(encode, decode, denoise, prompt, image)))
