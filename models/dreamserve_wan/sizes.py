"""The networks' widths and depths."""

from dataclasses import dataclass, replace
from typing import Self

TEXT_ROWS = 512


@dataclass(frozen=True)
class TransformerSizes:
    dim: int
    ffn_dim: int
    layers: int
    heads: int
    action_dim: int
    freq_dim: int = 256
    eps: float = 1e-6


@dataclass(frozen=True)
class TextSizes:
    """UMT5-XXL unless said otherwise."""

    vocab: int = 256384
    dim: int = 4096
    attention_dim: int = 4096
    ffn_dim: int = 10240
    heads: int = 64
    layers: int = 24
    buckets: int = 32


@dataclass(frozen=True)
class VaeSizes:
    mean: tuple[float, ...]  # of the latents, for each channel
    std: tuple[float, ...]
    dim: int = 96
    decoder_dim: int = 96
    residual_blocks: int = 10  # in the encoder

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def wan22(self) -> bool:
        return self.channels == 48

    @property
    def attention_dim(self) -> int:
        """Of the one head in the middle of the encoder."""
        return 4 * self.dim

    @property
    def stride(self) -> int:
        """Pixels per latent, along a side."""
        return 16 if self.wan22 else 8


@dataclass(frozen=True)
class Sizes:
    transformer: TransformerSizes
    text: TextSizes
    vae: VaeSizes

    def cut(self, layers: int | None) -> Self:
        """No network deeper than `layers`, if that is given."""
        if not layers:
            return self
        return replace(
            self,
            transformer=replace(self.transformer, layers=min(layers, self.transformer.layers)),
            text=replace(self.text, layers=min(layers, self.text.layers)),
            vae=replace(self.vae, residual_blocks=min(layers, self.vae.residual_blocks)),
        )
