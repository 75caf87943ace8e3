"""LingBot-VA on a device. A step commits the chunk that the robot has run, and then predicts the next."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamserve.policy import Arrays, Lease, Model, ModelOptions, Outcome, Placement, Request
from dreamserve_lingbot import journal as journals
from dreamserve_lingbot.cache import Cache, CacheLayout
from dreamserve_lingbot.checkpoint import ModelSpec
from dreamserve_lingbot.nn import graphs
from dreamserve_lingbot.nn.network import Network
from dreamserve_lingbot.nn.passes import Passes
from dreamserve_lingbot.nn.streams import Streams
from dreamserve_lingbot.robot.embodiment import Embodiment
from dreamserve_lingbot.sampling import Schedule, action_schedule, video_schedule
from dreamserve_lingbot.shapes import action_shapes, product_rows, video_shapes
from dreamserve_wan.attention import preferring
from dreamserve_wan.attention_tuning import choose_kernel
from dreamserve_wan.compilation import Compiler
from dreamserve_wan.layers import patches, wants_pairs_apart
from dreamserve_wan.loader import Reader, digest, fill
from dreamserve_wan.noise import seeded_noise
from dreamserve_wan.prompts import token_ids
from dreamserve_wan.quantization.tuning import tune_linears


class LingBot(Model):
    def __init__(
        self,
        spec: ModelSpec,
        layout: CacheLayout,
        defaults: Mapping[str, Any],
        placement: Placement,
        options: ModelOptions,
    ) -> None:
        self._layout, self._embodiment, self._defaults = layout, layout.embodiment, defaults
        self._device, self._dtype = device, dtype = placement.device, placement.dtype
        self._seeded_noise = partial(seeded_noise, placement, options)
        sizes, embodiment = layout.sizes, layout.embodiment
        video, actions = self._schedules(defaults)
        # Video has hundreds of queries and actions a few dozen, so different kernels may win them.
        self._attention = {
            "video": choose_kernel(options.attention, video_shapes(spec.sizes, layout, video.branches), placement),
            "actions": choose_kernel(options.attention, action_shapes(layout, actions.branches), placement),
        }
        self.network = network = Network(spec.sizes, dtype, placement.precision)
        self.kernel_choices = {
            "attention": self._attention["video"],
            "action_attention": self._attention["actions"],
            **tune_linears(network.transformer.blocks, product_rows(embodiment), placement),
        }

        network.allocate(device, torch.device("cpu") if placement.offload and not options.dry else device)
        with ThreadPoolExecutor(8, "digest") as hashers:
            reader = Reader(hashers, placement.shared_memory)
            if not options.dry:
                fill(network.slots(), spec.tensors, reader)
            self.identities = {None: _identity(spec, embodiment, placement, reader.digests())}
        if wants_pairs_apart(device):
            for layer in network.transformer.layers:
                layer.attn1.separate_pairs(sizes.dim // sizes.heads)
        self._negative = network.text(token_ids("", spec.tokenize)).to(device)
        self._used = torch.tensor([channel in embodiment.channels for channel in range(sizes.action_dim)]).to(device)
        self.streams = Streams(network.vae, embodiment)
        self.passes = Passes(network.transformer, layout, self._attention)
        modules, kernels = [*network.transformer.layers, network.vae], " and ".join(self._attention.values())
        self.compiler = Compiler(modules, attention=kernels) if placement.compile else None

    def capture_graphs(self, lease: Lease) -> None:
        if self.compiler and graphs.can_capture(self._device):
            with self._running():
                video, actions = self._schedules(self._defaults)
                self.passes.capture(Cache(self._layout, lease), video.branches, actions.branches)
            self.cuda_graphs = len(self.passes.graphs)

    def step(self, journal: Arrays, request: Request, lease: Lease) -> Outcome:
        with self._running():
            return self._step(journal, request, lease)

    def _step(self, journal: Arrays, request: Request, lease: Lease) -> Outcome:
        chunk, cache, embodiment = journals.next_chunk(journal), Cache(self._layout, lease), self._embodiment
        transformer, (video, actions) = self.network.transformer, self._schedules(request.sampling)
        with lease.stage("upload"):
            pictures = [self._upload(clip) for clip in journals.cameras_of(request.inputs)]
            executed = self._upload(request.inputs["actions"]) if chunk else None
            first = self._upload(journal["first"]).to(self._dtype) if chunk == 1 else None
            noise = self._noise(request.sampling["seed"] + chunk * embodiment.frames)
            video_times = transformer.video.sinusoids(video.timesteps).to(self._device)
            action_times = transformer.actions.sinusoids(actions.timesteps).to(self._device)
        with lease.stage("text"):
            tokens = (journal if chunk else request.inputs)["tokens"]
            text = torch.stack([self.network.text.cached(tokens).to(self._device), self._negative])
        with lease.stage("context"):
            self.passes.set_text(text)
            times = transformer.video.embed_times(video_times), transformer.actions.embed_times(action_times)

        if chunk and not lease.filled:
            with lease.stage("rebuild"):
                self._rebuild(journal, cache, lease)
        lease.yield_point()
        with lease.stage("vae"):
            state = cache.read_state() if chunk else self.streams.blank()
            encoded = [self.streams.encode(pictures, state)] if len(pictures[0]) else []
            latents = torch.cat(encoded if first is None else [first, *encoded], 1)
        if executed is not None:
            with lease.stage("commit"):
                self._commit(chunk - 1, cache, latents, executed)
        with cache.keeping(chunk - 1):
            given = None if chunk else latents
            normalized = self._predict(chunk, cache, lease, noise, (video, actions), times, given)
        with lease.stage("download"):
            cache.write_state(state)  # only now, since the step can no longer give way
            next_journal = journals.after_step(journal, request.inputs, latents.cpu().float().numpy())
            planned = embodiment.denormalize(normalized.cpu().numpy())
        return Outcome(next_journal, planned, self._layout.place_of(chunk) * embodiment.frames)

    def _commit(self, chunk: int, cache: Cache, latents: Tensor, actions: Tensor) -> None:
        self.passes.set_chunk(chunk)
        for kind, tokens in zip(self.passes.of_commit(chunk), (patches(latents), actions), strict=True):
            self.passes.run(kind, cache, tokens)

    def _rebuild(self, journal: Arrays, cache: Cache, lease: Lease) -> None:
        """The episode's commits and its last pictures, in their original shapes, so the bits are the same."""
        for chunk in range(journals.next_chunk(journal) - 1):
            lease.yield_point()
            self._commit(chunk, cache, *(self._upload(journal[f"{name}.{chunk}"]) for name in ("latents", "actions")))
            with cache.keeping(chunk):
                pass
        state = self.streams.blank()
        for step in journals.remembered_steps(journal):
            lease.yield_point()
            self.streams.encode([*map(self._upload, journals.cameras_of(journal, f"pictures.{step}."))], state)
        cache.write_state(state)

    def _predict(
        self,
        chunk: int,
        cache: Cache,
        lease: Lease,
        noise: tuple[Tensor, Tensor],
        schedules: tuple[Schedule, Schedule],
        times: tuple[Tensor, Tensor],
        first: Tensor | None,
    ) -> Tensor:
        """Imagine the chunk's video, and denoise the actions that lead to it. `first` is chunk 0's given frame."""
        (x, a), (video, actions), passes, given = noise, schedules, self.passes, first is not None
        denoise_video, imagine, denoise_actions = passes.of_prediction(chunk, video.branches, actions.branches)
        passes.set_chunk(chunk)
        with lease.stage("imagine"):
            x, known = patches(x), x[:0] if first is None else patches(first)
            for step, time in enumerate(times[0]):
                lease.yield_point()
                if given:
                    x[: len(known)] = known
                if step == len(video.strides):
                    passes.run(imagine, cache, x, time, given)
                else:
                    x = video.advance(step, x, _as_input(passes.run(denoise_video, cache, x, time, given)))
        with lease.stage("denoise"):
            free = self._used.repeat(len(a), 1)  # the rest stay 0
            free[: self._embodiment.actions_per_frame if given else 0].fill_(False)
            for step, time in enumerate(times[1]):
                lease.yield_point()
                a = a * free
                a = actions.advance(step, a, passes.run(denoise_actions, cache, a, time, given))
            return a * free

    @contextmanager
    def baseline(self) -> Iterator[None]:
        """Eager, and without graphs."""
        with self.passes.graphs.paused(), self.compiler.paused() if self.compiler else nullcontext():
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        with preferring(self._attention["video"]), self.compiler.guarded() if self.compiler else nullcontext():
            yield

    def _schedules(self, sampling: Mapping[str, Any]) -> tuple[Schedule, Schedule]:
        embodiment = self._embodiment
        return video_schedule(sampling, embodiment.video_shift), action_schedule(sampling, embodiment.action_shift)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self._device)

    def _noise(self, seed: int) -> tuple[Tensor, Tensor]:
        """(C, F, h, w) and (F * A, channels), in float32."""
        draw, embodiment = self._seeded_noise(seed), self._embodiment
        video = draw(self.network.sizes.vae.channels, embodiment.frames, *embodiment.latent_size)
        return video.float(), draw(self._layout.sizes.action_dim, embodiment.action_tokens).float().T


def _as_input(flows: Tensor) -> Tensor:
    """The head lays a patch out as (row, column, channel)."""
    return flows.unflatten(-1, (4, -1)).transpose(-1, -2).flatten(-2)


def _identity(spec: ModelSpec, embodiment: Embodiment, placement: Placement, weights: dict[str, str]) -> str:
    """Stored journals carry this digest, so its parts are spelled out: a renamed field must not change it."""
    sizes = spec.sizes
    return digest(
        weights,
        placement.precision,
        (sizes.transformer.heads, sizes.transformer.eps, sizes.latent_mean, sizes.latent_std),
        [(tile.camera, tile.left, tile.top, tile.width, tile.height) for tile in embodiment.tiles],
        (embodiment.frames, embodiment.actions_per_frame, embodiment.cached_chunks),
        (embodiment.channels, embodiment.low, embodiment.high, embodiment.video_shift, embodiment.action_shift),
    )
