"""The text and image encoders: transformers' UMT5 and CLIP, in the shape that Wan uses them."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from dreamserve_dreamzero.checkpoint.sizes import IMAGE_TOKENS, TEXT_ROWS, ImageSizes, TextSizes

CACHED_PROMPTS = 64
# Not cuDNN, which builds a plan for each length that it has not met, and so would stall the robot on a new prompt.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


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
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()

    def forward(self, tokens: np.ndarray) -> Tensor:
        """(n,) -> (512, width) on this encoder's device. The rows of zeros after the prompt are attended to."""
        ids = torch.tensor(tokens).to(self.umt5.embed_tokens.weight.device)
        with sdpa_kernel(_ANY_LENGTH, set_priority=True):
            encoded = self.umt5(input_ids=ids[None]).last_hidden_state[0]
        return F.pad(encoded, (0, 0, 0, TEXT_ROWS - len(tokens)))

    def cached(self, tokens: np.ndarray) -> Tensor:
        key = tokens.tobytes()
        if key not in self._cache:
            if len(self._cache) == CACHED_PROMPTS:
                self._cache.popitem(last=False)
            self._cache[key] = self(tokens)
        self._cache.move_to_end(key)
        return self._cache[key]


class ImageEncoder(nn.Module):
    def __init__(self, sizes: ImageSizes) -> None:
        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=sizes.dim,
            intermediate_size=sizes.ffn_dim,
            num_hidden_layers=sizes.layers - 1,
            num_attention_heads=sizes.dim // 80,
            patch_size=14,
            hidden_act="gelu",
        )
        self.clip = CLIPVisionModel(config)
        self.clip.post_layernorm = nn.Identity()

    def place_constants(self, device: torch.device) -> None:
        self.clip.embeddings.position_ids = torch.arange(IMAGE_TOKENS, device=device)[None]
        self._mean, self._std = torch.tensor([_CLIP_MEAN, _CLIP_STD]).view(2, 3, 1, 1).to(device)

    def forward(self, picture: Tensor) -> Tensor:
        """(3, H, W) in [-1, 1] -> (257, width)."""
        resized = F.interpolate(picture[None].float(), (224, 224), mode="bicubic")
        pixels = (resized * 0.5 + 0.5 - self._mean) / self._std
        return self.clip(pixel_values=pixels.to(picture.dtype)).last_hidden_state[0]
