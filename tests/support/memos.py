"""Spares the tests work that they would repeat thousands of times. All that is remembered is the real code's result.

Processes that the tests start, and GPUs, use none of it.
"""

import copy
import hashlib
from functools import cache

import torch

from dreamserve import families
from dreamserve_dreamzero.nn.encoders import ImageEncoder
from dreamserve_dreamzero.nn.vae import Vae
from tests.support.episodes import DROID


def _digest(*tensors):
    return hashlib.blake2b(b"".join(t.detach().flatten().view(torch.uint8).numpy().tobytes() for t in tensors)).digest()


def _remembering(encode):
    results = {}

    def remembered(module, pixels, *more):
        if not pixels.is_cpu:
            return encode(module, pixels, *more)
        if "weights_digest" not in vars(module):
            module.weights_digest = _digest(*module.parameters())
        key = (module.weights_digest, pixels.shape, _digest(pixels), *more)
        if key not in results:
            results[key] = encode(module, pixels, *more)
        return results[key].clone()

    return remembered


@cache
def remember_encoded_pictures():
    """The encoders are a third of a small step, and nine tenths in bfloat16. The tests send the same few pictures."""
    Vae.encode, ImageEncoder.forward = _remembering(Vae.encode), _remembering(ImageEncoder.forward)


_models = {}


def with_shared_weights(config):
    """The small DROID, which most tests serve, is loaded once. Each gets its own model around the weights."""
    opened = families.open_model(config)
    if config.model == str(DROID) and not config.adapter:
        policy, load = opened.policy, opened.policy.load

        def load_once(placement):
            key = repr(config.model_options), placement
            if key not in _models:
                _models[key] = load(placement)
            return copy.copy(_models[key])

        policy.load = load_once
    return opened
