"""DreamZero for DROID on random weights, with no download: a small one to try, and the released shape to time."""

from pathlib import Path

from dreamserve.checkpoint import Checkpoint
from dreamserve.policy import ModelOptions, Policy
from dreamserve_dreamzero.checkpoint.settings import Settings, Transforms
from dreamserve_dreamzero.checkpoint.sizes import ImageSizes, Sizes, TransformerSizes
from dreamserve_dreamzero.checkpoint.spec import ModelSpec, Variant
from dreamserve_dreamzero.constants import LATENT_STATISTICS
from dreamserve_dreamzero.nn.network import Network
from dreamserve_dreamzero.policy import DreamZeroPolicy
from dreamserve_dreamzero.robot.embodiment import read_embodiment
from dreamserve_dreamzero.window import read_window
from dreamserve_wan.prompts import word_hasher
from dreamserve_wan.sizes import TextSizes, VaeSizes
from dreamserve_wan.tensors import random_tensors

# Its statistics keep the arm where it is: untrained outputs would need 20 deviations to move a joint by 0.01 rad.
DEMO = str(Path(__file__).parent / "random_14b")


def demo(options: ModelOptions) -> Policy:
    sizes = Sizes(
        TransformerSizes(64, 160, 2, 2, action_dim=32, robot_hidden=48),
        TextSizes(vocab=1024, dim=32, attention_dim=32, ffn_dim=48, heads=2, layers=2),
        VaeSizes(*LATENT_STATISTICS["WanVideoVAE"], dim=4, decoder_dim=4),
        ImageSizes(dim=80, ffn_dim=80, layers=2),
    )
    return _untrained(sizes, 48, 80, options)


def random_14b(options: ModelOptions) -> Policy:
    transformer = TransformerSizes(5120, 13824, 40, 40, action_dim=32)
    vae = VaeSizes(*LATENT_STATISTICS["WanVideoVAE"])
    return _untrained(Sizes(transformer, TextSizes(), vae, ImageSizes()), 176, 320, options)


def _untrained(sizes: Sizes, view_height: int, view_width: int, options: ModelOptions) -> Policy:
    sizes = sizes.cut(options.layers)
    settings = Settings.read(Checkpoint(DEMO))
    Transforms(settings.training, "oxe_droid").only("VideoResize").values.update(height=view_height, width=view_width)
    settings.head["diffusion_model_cfg"].values["frame_seqlen"] = view_height // 8 * (view_width // 8)
    embodiment = read_embodiment(settings, "oxe_droid", None)
    variant = Variant(embodiment, read_window(settings, sizes, embodiment))
    tensors = random_tensors(Network.outline(sizes).shapes)
    policy = DreamZeroPolicy(ModelSpec(sizes, tensors, (), {None: variant}, word_hasher(sizes.text.vocab)), options)
    policy.trained = False
    policy.supports -= {"tokenizer", "embodiment", "prompt_template", "layout", "base", "adapters"}
    return policy
