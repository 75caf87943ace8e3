"""The image encoder: transformers' CLIP, in the shape that Wan uses it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModel

from dreamserve_dreamzero.checkpoint.sizes import IMAGE_TOKENS, ImageSizes

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class ImageEncoder(nn.Module):
    def __init__(self, sizes: ImageSizes) -> None:
        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=sizes.dim,
            intermediate_size=sizes.ffn_dim,
            num_hidden_layers=sizes.layers - 1,
            num_attention_heads=sizes.heads,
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
