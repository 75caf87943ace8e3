"""The widths and depths of the text encoder and the VAE."""

from dataclasses import dataclass

TEXT_ROWS = 512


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
    wan22: bool = False
    dim: int = 96
    decoder_dim: int = 96
    residual_blocks: int = 10  # in the encoder

    @property
    def channels(self) -> int:
        return 48 if self.wan22 else 16

    @property
    def attention_dim(self) -> int:
        """Of the one head in the middle of the encoder."""
        return 4 * self.dim

    @property
    def stride(self) -> int:
        """Pixels per latent, along a side."""
        return 16 if self.wan22 else 8
