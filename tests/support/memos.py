"""Spares the tests work that they would repeat thousands of times. All that is remembered is the real code's result.

Processes that the tests start, and GPUs, use none of it.
"""

import copy
import hashlib
from functools import cache

import torch

from dreamserve.loading import families
from dreamserve_dreamzero import model
from dreamserve_dreamzero.nn.image_encoder import ImageEncoder
from dreamserve_dreamzero.nn.passes import Passes
from dreamserve_wan.vae import Vae
from tests.support.episodes import DROID


def _digest(*tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy())
    return digest.digest()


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


def _keyed(predictor):
    """Gives a call's `predict` a digest of all that it reads, the history as it now lies in the pool included."""

    def keyed(passes, start, state):
        predict, lease = predictor(passes, start, state), passes._lease
        if hasattr(passes._transformer, "denoised"):
            history = [pool[block] for pool in (*lease.keys, *lease.values) for block in lease.blocks]
            condition = [] if passes._condition is None else [passes._condition]
            # Every layer's context comes from the same text and picture, so the first stands for all.
            predict.key = start, _digest(state, *history, *condition, *passes._context[0])
            predict.results = passes._transformer.denoised
        return predict

    return keyed


def _remembering_denoise(denoise):
    def remembered(predict, guidance, noise, *settings):
        if not hasattr(predict, "key"):
            return denoise(predict, guidance, noise, *settings)
        key = (predict.key, _digest(*noise), *settings)
        if key not in predict.results:
            predict.results[key] = denoise(predict, guidance, noise, *settings)
        return tuple(tensor.clone() for tensor in predict.results[key])

    return remembered


@cache
def remember_repeated_work():
    """The tests send the same few requests. Commits always run, so a wrong or stale block still changes the actions."""
    Vae.encode, ImageEncoder.forward = _remembering(Vae.encode), _remembering(ImageEncoder.forward)
    Passes.predictor, model.denoise = _keyed(Passes.predictor), _remembering_denoise(model.denoise)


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
                _models[key].network.transformer.denoised = {}  # no other model remembers its denoising
            return copy.copy(_models[key])

        policy.load = load_once
    return opened
