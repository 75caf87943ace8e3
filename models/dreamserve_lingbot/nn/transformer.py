"""The transformer, whose layers video and actions pass through in turn, and never together.

B is the number of guidance branches in a pass, F the frames of a chunk, T its tokens, and D the width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamserve_lingbot.nn.sizes import Sizes, TransformerSizes
from dreamserve_wan.attention import attend
from dreamserve_wan.compilation import stored
from dreamserve_wan.history import History
from dreamserve_wan.layers import Rotary, SelfAttention, TanhGelu, angles, mlp


class Context(NamedTuple):
    """What one layer's cross-attention reads."""

    keys: Tensor  # (B, 512, D)
    values: Tensor


def _by_frame(x: Tensor, frames: int) -> Tensor:
    return x.float().unflatten(1, (frames, -1))


def _modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """With a shift and scale for each frame, (F, 1, D) float32: an episode's first frame has its own timestep."""
    normed = F.layer_norm(_by_frame(x, len(shift)), x.shape[-1:], eps=eps)
    return torch.addcmul(shift, normed, 1 + scale).flatten(1, 2).to(x.dtype)


def _add_gated(x: Tensor, change: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(_by_frame(x, len(gate)), _by_frame(change, len(gate)), gate).flatten(1, 2).to(x.dtype)


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(dim, dim)
        self.kv = nn.Linear(dim, 2 * dim)
        self.o = nn.Linear(dim, dim)
        self.norm_q = nn.RMSNorm(dim, eps)
        self.norm_k = nn.RMSNorm(dim, eps)

    def project(self, text: Tensor, into: Context) -> None:
        keys, values = self.kv(text).chunk(2, -1)
        into.keys.copy_(self.norm_k(keys))
        into.values.copy_(values)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.o(attend(self.norm_q(self.q(x)), context.keys, context.values, self.heads))


class TransformerLayer(nn.Module):
    """One layer, as the two halves around its self-attention. Neither half depends on the length of the history."""

    def __init__(self, sizes: TransformerSizes) -> None:
        super().__init__()
        self.eps = sizes.eps
        self.scale_shift_table = nn.Parameter(torch.empty(6, sizes.dim))
        self.attn1 = SelfAttention(sizes.dim, sizes.eps)
        self.norm2 = nn.LayerNorm(sizes.dim, sizes.eps)
        self.attn2 = CrossAttention(sizes.dim, sizes.heads, sizes.eps)
        self.ffn = mlp(sizes.dim, sizes.ffn_dim, sizes.dim, TanhGelu())

    def before_attention(self, x: Tensor, time: Tensor, rotary: Rotary, keys: Tensor, values: Tensor) -> Tensor:
        """`time` is (6, F, 1, D) float32."""
        shift, scale = self.scale_shift_table[:2, None, None] + time[:2]
        return self.attn1.project(_modulate(x, shift, scale, self.eps), rotary, keys, values)

    def after_attention(self, x: Tensor, attended: Tensor, time: Tensor, context: Context) -> Tensor:
        attention_gate, shift, scale, ffn_gate = self.scale_shift_table[2:, None, None] + time[2:]
        x = stored(_add_gated(x, self.attn1.o(attended), attention_gate))
        x = stored(x + self.attn2(self.norm2(x), context))
        return _add_gated(x, self.ffn(_modulate(x, shift, scale, self.eps)), ffn_gate)


class Modality(nn.Module):
    """The layers that video, or actions, have to themselves."""

    def __init__(self, sizes: TransformerSizes, channels: int) -> None:
        super().__init__()
        self.freq_dim = sizes.freq_dim
        self.embed = nn.Linear(channels, sizes.dim)
        self.time_embedder = mlp(sizes.freq_dim, sizes.dim, sizes.dim, nn.SiLU())
        self.time_proj = nn.Linear(sizes.dim, 6 * sizes.dim)
        self.head = nn.Linear(sizes.dim, channels)

    def sinusoids(self, timesteps: Tensor) -> Tensor:
        """(n,) -> (n, freq_dim), on the host."""
        phases = angles(timesteps, self.freq_dim)
        return torch.cat([phases.cos(), phases.sin()], -1).to(self.embed.weight.dtype)

    def embed_times(self, sinusoids: Tensor) -> Tensor:
        """(n, freq_dim) -> (n, 7, 1, 1, D) float32: six vectors for the layers, and then the head's."""
        embedding = self.time_embedder(sinusoids)
        vectors = torch.cat([self.time_proj(F.silu(embedding)), embedding], -1)
        return vectors.float().view(len(sinusoids), 7, 1, 1, -1)


class Transformer(nn.Module):
    def __init__(self, all_sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes = all_sizes.transformer
        self.video = Modality(sizes, 4 * all_sizes.vae.channels)
        self.actions = Modality(sizes, sizes.action_dim)
        self.text_embedder = mlp(all_sizes.text.dim, sizes.dim, sizes.dim, nn.GELU("tanh"))
        self.layers = [TransformerLayer(sizes) for _ in range(sizes.layers)]
        self.blocks = nn.ModuleList(self.layers)
        self.scale_shift_table = nn.Parameter(torch.empty(2, sizes.dim))

    def project_text(self, text: Tensor, into: list[Context]) -> None:
        """(B, 512, text width) -> each layer's keys and values."""
        embedded = self.text_embedder(text)
        for layer, context in zip(self.layers, into, strict=True):
            layer.attn2.project(embedded, context)

    def forward(
        self,
        modality: Modality,
        tokens: Tensor,
        time: Tensor,
        rotary: Rotary,
        context: list[Context],
        history: History,
        following: int,
        commit: bool,
    ) -> Tensor | None:
        """(T, channels) -> the flows, (B, T, channels). A commit ends at the last layer's keys and values.

        The pass also attends to the `following` tokens that lie after its own.
        """
        x, modulation = modality.embed(tokens).repeat(history.branches, 1, 1), time[:6]
        own = slice(history.tokens, history.tokens + len(tokens))
        for index, layer in enumerate(self.layers):
            keys, values = history.with_room(index, len(tokens) + following)
            queries = layer.before_attention(x, modulation, rotary, keys[:, own], values[:, own])
            if commit and layer is self.layers[-1]:
                return None
            x = layer.after_attention(x, attend(queries, keys, values, self.sizes.heads), modulation, context[index])
        shift, scale = self.scale_shift_table[:, None, None] + time[6]
        return modality.head(_modulate(x, shift, scale, self.sizes.eps))
