"""The widths and depths of the three networks."""

from dataclasses import dataclass, replace

from dreamserve_wan.sizes import TextSizes, VaeSizes


@dataclass(frozen=True)
class TransformerSizes:
    """As released, unless said otherwise."""

    dim: int = 3072
    ffn_dim: int = 14336
    layers: int = 30
    heads: int = 24
    freq_dim: int = 256
    action_dim: int = 30
    eps: float = 1e-6


@dataclass(frozen=True)
class Sizes:
    transformer: TransformerSizes
    text: TextSizes
    vae: VaeSizes
    latent_mean: tuple[float, ...]
    latent_std: tuple[float, ...]

    def cut(self, layers: int) -> "Sizes":
        """No network deeper than `layers`."""
        return replace(
            self,
            transformer=replace(self.transformer, layers=min(layers, self.transformer.layers)),
            text=replace(self.text, layers=min(layers, self.text.layers)),
            vae=replace(self.vae, residual_blocks=min(layers, self.vae.residual_blocks)),
        )
