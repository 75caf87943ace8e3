"""The text encoder: transformers' UMT5, in the shape that Wan uses it."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import UMT5Config, UMT5EncoderModel

from dreamserve_wan.sizes import TEXT_ROWS, TextSizes

CACHED_PROMPTS = 64
# Not cuDNN, which builds a plan for each length that it has not met, and so would stall the robot on a new prompt.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TextEncoder(nn.Module):
    def __init__(self, sizes: TextSizes) -> None:
        super().__init__()
        config = UMT5Config(
            vocab_size=sizes.vocab,
            d_model=sizes.dim,
            d_kv=sizes.attention_dim // sizes.heads,
            d_ff=sizes.ffn_dim,
            num_layers=sizes.layers,
            num_heads=sizes.heads,
            relative_attention_num_buckets=sizes.buckets,
            feed_forward_proj="gated-gelu",
        )
        self.umt5 = UMT5EncoderModel(config).encoder
        # By token ids alone: no adapter that shares this encoder can change its weights.
        self.cached = lru_cache(CACHED_PROMPTS)(lambda *tokens: self(np.array(tokens)))

    def forward(self, tokens: np.ndarray) -> Tensor:
        """(n,) -> (512, width) on this encoder's device. The rows of zeros after the prompt are attended to."""
        ids = torch.tensor(tokens).to(self.umt5.embed_tokens.weight.device)
        with sdpa_kernel(_ANY_LENGTH, set_priority=True):
            encoded = self.umt5(input_ids=ids[None]).last_hidden_state[0]
        return F.pad(encoded, (0, 0, 0, TEXT_ROWS - len(tokens)))
