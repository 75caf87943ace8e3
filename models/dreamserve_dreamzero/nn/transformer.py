"""The causal video-and-action transformer.

B is the number of guidance branches in a pass, T its tokens, D the width, and H and d the heads and their width.
Tokens are video (by frame, row and column), then actions, then the state.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamserve_dreamzero.checkpoint.sizes import Sizes, TransformerSizes
from dreamserve_wan.attention import attend
from dreamserve_wan.compilation import stored
from dreamserve_wan.history import History
from dreamserve_wan.layers import Rotary, SelfAttention, TanhGelu, mlp, modulate, patches


class Context(NamedTuple):
    """What one layer's cross-attention reads."""

    text_keys: Tensor  # (B, 512, D)
    text_values: Tensor
    image_keys: Tensor  # (1, 257, D): the same for both branches
    image_values: Tensor

    def of(self, branches: slice) -> "Context":
        return self._replace(text_keys=self.text_keys[branches], text_values=self.text_values[branches])


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(dim, dim)
        self.kv = nn.Linear(dim, 2 * dim)
        self.kv_img = nn.Linear(dim, 2 * dim)
        self.o = nn.Linear(dim, dim)
        self.norm_q = nn.RMSNorm(dim, eps)
        self.norm_k = nn.RMSNorm(dim, eps)
        self.norm_k_img = nn.RMSNorm(dim, eps)

    def project(self, text: Tensor, image: Tensor) -> Context:
        text_keys, text_values = self.kv(text).chunk(2, -1)
        image_keys, image_values = self.kv_img(image).chunk(2, -1)
        # The values are copied so that they do not keep the unnormed keys alive.
        return Context(self.norm_k(text_keys), text_values.clone(), self.norm_k_img(image_keys), image_values.clone())

    def forward(self, x: Tensor, context: Context) -> Tensor:
        queries = stored(self.norm_q(self.q(x)))
        text = attend(queries, context.text_keys, context.text_values, self.heads)
        image = attend(queries.flatten(0, 1)[None], context.image_keys, context.image_values, self.heads)
        return self.o(text + image.reshape(text.shape))


class TransformerLayer(nn.Module):
    """One layer, as the two halves around its self-attention. Neither half depends on the length of the history."""

    def __init__(self, sizes: TransformerSizes) -> None:
        super().__init__()
        self.eps = sizes.eps
        self.modulation = nn.Parameter(torch.empty(6, sizes.dim))
        self.self_attn = SelfAttention(sizes.dim, sizes.eps)
        self.norm3 = nn.LayerNorm(sizes.dim, sizes.eps)
        self.cross_attn = CrossAttention(sizes.dim, sizes.heads, sizes.eps)
        self.ffn = mlp(sizes.dim, sizes.ffn_dim, sizes.dim, TanhGelu())

    def before_attention(self, x: Tensor, time: Tensor, rotary: Rotary, keys: Tensor, values: Tensor) -> Tensor:
        shift, scale = self.modulation[:2] + time[:2]
        return self.self_attn.project(modulate(x, shift, scale, self.eps), rotary, keys, values)

    def after_attention(self, x: Tensor, attended: Tensor, time: Tensor, context: Context) -> Tensor:
        attention_gate, shift, scale, ffn_gate = self.modulation[2:] + time[2:]
        x = stored(torch.addcmul(x, self.self_attn.o(attended), attention_gate))
        x = stored(x + self.cross_attn(self.norm3(x), context))
        return torch.addcmul(x, self.ffn(modulate(x, shift, scale, self.eps)), ffn_gate)


class RobotLayers(nn.Module):
    """The layers that belong to one robot. A fine-tune replaces them whole."""

    def __init__(self, sizes: TransformerSizes) -> None:
        super().__init__()
        self.state_encoder = mlp(sizes.state_dim, sizes.robot_hidden, sizes.dim, nn.ReLU())
        self.action_embedding = nn.Linear(sizes.action_dim, sizes.dim)
        self.action_encoder = mlp(2 * sizes.dim, sizes.dim, sizes.dim, nn.SiLU())
        self.action_decoder = mlp(sizes.dim, sizes.robot_hidden, sizes.action_dim, nn.ReLU())

    def embed(self, actions: Tensor, sinusoid: Tensor, state: Tensor) -> Tensor:
        """(horizon, action_dim), (D,) and (1, state_dim) -> (horizon + 1, D)."""
        embedded = self.action_embedding(actions)
        encoded = self.action_encoder(torch.cat([embedded, sinusoid.expand_as(embedded)], -1))
        return torch.cat([encoded, self.state_encoder(state)])


class Transformer(nn.Module):
    def __init__(self, all_sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes = all_sizes.transformer
        dim, image_dim = sizes.dim, all_sizes.image.dim
        self.patch_embedding = nn.Linear(4 * sizes.in_channels, dim)
        self.time_embedding = mlp(sizes.freq_dim, dim, dim, nn.SiLU())
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(dim, 6 * dim))
        self.text_embedding = mlp(all_sizes.text.dim, dim, dim, nn.GELU("tanh"))
        self.image_embedding = nn.Sequential(
            nn.LayerNorm(image_dim), *mlp(image_dim, image_dim, dim, nn.GELU()), nn.LayerNorm(dim)
        )
        self.layers = [TransformerLayer(sizes) for _ in range(sizes.layers)]
        self.blocks = nn.ModuleList(self.layers)
        self.head_modulation = nn.Parameter(torch.empty(2, dim))
        self.head = nn.Linear(dim, 4 * sizes.out_channels)
        self.robot = RobotLayers(sizes)

    def embed_times(self, sinusoids: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each timestep, its embedding (D,) and its six modulation vectors (6, D)."""
        embeddings = self.time_embedding(sinusoids)
        return list(zip(embeddings, self.time_projection(embeddings).unflatten(-1, (6, -1)), strict=True))

    def embed_context(self, text: Tensor, image: Tensor) -> list[Context]:
        """(B, 512, text width) and (257, image width) -> each layer's keys and values."""
        text, image = self.text_embedding(text), self.image_embedding(image[None])
        return [layer.cross_attn.project(text, image) for layer in self.layers]

    def embed_video(self, latents: Tensor) -> Tensor:
        """(C, frames, h, w) -> (tokens, D), in patches of 2 by 2."""
        return self.patch_embedding(patches(latents))

    def forward(
        self,
        tokens: Tensor,
        time: Tensor,
        rotary: Rotary,
        context: list[Context],
        history: History,
        commit: bool = False,
    ) -> Tensor:
        """(T, D) -> (B, T, D). A commit ends at the last layer's keys and values, and its result means nothing."""
        x, own = tokens.repeat(history.branches, 1, 1), slice(history.tokens, None)
        for index, layer in enumerate(self.layers):
            keys, values = history.with_room(index, len(tokens))
            queries = layer.before_attention(x, time, rotary, keys[:, own], values[:, own])
            if commit and layer is self.layers[-1]:
                break
            x = layer.after_attention(x, attend(queries, keys, values, self.sizes.heads), time, context[index])
        return x

    def video_flow(self, x: Tensor, time_embedding: Tensor, latent_size: tuple[int, ...]) -> Tensor:
        """(B, video tokens, D) -> (B, C, frames, h, w)."""
        shift, scale = self.head_modulation + time_embedding
        height, width = latent_size
        flows = self.head(modulate(x, shift, scale, self.sizes.eps))
        grid = flows.view(len(x), -1, height // 2, width // 2, 2, 2, self.sizes.out_channels)
        return grid.permute(0, 6, 1, 2, 4, 3, 5).reshape(len(x), self.sizes.out_channels, -1, height, width)
