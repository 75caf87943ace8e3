"""Remakes the weights of `demo`: python training/train_demo.py

It imitates the tabletop's scripted demonstrator with DreamZero's own layers. The text encoder stays random, and the
image encoder's branch stays empty. B is a batch of episodes, each of which is one window of four calls.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from torch import Tensor, nn
from tqdm import trange

from dreamserve.checkpoint import Checkpoint
from dreamserve.demo.cameras import film
from dreamserve.demo.tabletop import GLOW_STEPS, PROMPTS, Tabletop
from dreamserve_dreamzero.checkpoint.settings import Settings
from dreamserve_dreamzero.checkpoint.sizes import ImageSizes, read_sizes
from dreamserve_dreamzero.checkpoint.weights import PREFIX
from dreamserve_dreamzero.nn.network import Network
from dreamserve_dreamzero.nn.passes import Positions
from dreamserve_dreamzero.robot.embodiment import read_embodiment
from dreamserve_dreamzero.sampling.solver import SIGMAS
from dreamserve_dreamzero.window import read_window
from dreamserve_wan.layers import Rotary, rotate
from dreamserve_wan.sizes import TEXT_ROWS, TextSizes

FOLDER = Path(__file__).parents[1] / "models/dreamserve_dreamzero/demo"
EPISODES, VAE_STEPS, STEPS, BATCH = 3000, 2500, 5400, 12
CPU, NO_TASK = torch.device("cpu"), len(PROMPTS)

SETTINGS = Settings.read(Checkpoint(str(FOLDER)))
SIZES = read_sizes(SETTINGS.head, {})
SIZES = replace(SIZES, text=TextSizes(5, 32, 32, 32, 2, 1), image=ImageSizes(80, 16, 2))
SIZES = replace(SIZES, vae=replace(SIZES.vae, dim=4, decoder_dim=12))
ROBOT = read_embodiment(SETTINGS, "oxe_droid", None)
WINDOW, ROWS = read_window(SETTINGS, SIZES, ROBOT), ROBOT.robot.horizon
POSITIONS = Positions(SIZES.transformer, WINDOW, ROWS, CPU, torch.float32)


class Episodes(NamedTuple):
    frames: Tensor  # (B, 9, ...): canvases, and later their latents as (24, 64) tokens
    states: Tensor  # (B, 4, 8), normalised
    actions: Tensor  # (B, 4, 24, 8), normalised
    prompts: Tensor  # (B,)
    facts: Tensor  # (B, 9): what the simulator knows, for a probe to read


def demonstration(random: np.random.Generator) -> tuple[Any, ...]:
    """The arm strays from each chunk, so that the next one shows how to come back."""
    table, canvases, states, actions = Tabletop(random), [], [], []
    cups = (table.cups[:, :2] - [[0.45, 0.23], [0.45, -0.23]]) / 0.06
    facts = [*(2 * np.array([table.glowing, table.wanted, table.glowing ^ table.wanted]) - 1), *cups.flat]

    def look() -> None:
        canvases.append(ROBOT.layout.paint([np.asarray(film(table, view))[None] for view in range(3)])[0])

    # With overlap, a session starts half a chunk late. With no history, it starts anywhere and has to guess.
    start = random.choice([0, ROWS // 2, random.integers(GLOW_STEPS), random.integers(70)], p=[0.45, 0.3, 0.15, 0.1])
    for row in table.demonstrate(start):
        table.act(row)
    look()
    for _ in range(WINDOW.calls):
        rows = table.demonstrate(ROWS)
        states.append(ROBOT.normalize_state(table.pose, 8))
        actions.append((rows - table.pose) / ROBOT.absolute_actions(np.ones((1, 8)), np.zeros(8)))
        actions[-1][:, [2, 4, 6]] = 0
        stray = random.normal(0, random.uniform(0, 0.07), 8) * [1, 1, 0, 1, 0, 1, 0, 1]
        for step, row in enumerate(rows, 1):
            table.act(row + stray * step / ROWS)
            if step in (8, ROWS):  # of a call's four frames, those that this VAE keeps
                look()
    return canvases, states, actions, PROMPTS.index(table.prompt), [*facts, *cups[table.wanted]]


def demonstrate() -> Episodes:
    random = np.random.default_rng(0)
    columns = zip(*(demonstration(random) for _ in trange(EPISODES, desc="episodes")), strict=True)
    return Episodes(*(x.float() if x.is_floating_point() else x for x in (torch.tensor(np.array(c)) for c in columns)))


def other_pictures(count: int) -> Tensor:
    """Of anything but the tabletop, from flat colour to noise."""
    cells = [torch.rand(1, 3, *torch.randint(1, 2 + index % 40, (2,)).tolist()) * 2 - 1 for index in range(count)]
    pictures = torch.cat([F.interpolate(cell, (WINDOW.height, WINDOW.width), mode="bilinear") for cell in cells])
    colour, tint = torch.rand(2, count, 1, 1, 1)
    return (torch.lerp(pictures.mean(1, keepdim=True), pictures, colour) * 2 * tint + torch.randn_like(tint) / 2).clip(
        -1, 1
    )


def new_network() -> Network:
    network = Network(SIZES, torch.float32)
    network.allocate(CPU, CPU)
    for name, parameter in network.named_parameters():
        if name.startswith("image.") or "_img" in name or "image_embedding" in name or name.endswith("bias"):
            parameter.zero_()
        elif "norm" in name:
            parameter.fill_(1)
        elif name.endswith("modulation"):  # the gates start half open
            parameter.zero_()[2::3] = 0.5
        elif parameter.ndim == 5:  # only the present frame counts, so the VAE can be trained on single pictures
            parameter.zero_()[:, :, -1].normal_(0, parameter[0, :, -1].numel() ** -0.5)
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    network.text.umt5.final_layer_norm.weight.mul_(100)  # a prompt is 3 of the 512 rows that attention averages
    network.transformer.robot.state_encoder[0].weight.mul_(4)  # the task uses little of the joints' range
    return network


def fit(name: str, parameters: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    """Muon for the matrices, and Adam for the rest. torch's Muon works in bfloat16, which most CPUs emulate."""
    parameters = [parameter.requires_grad_() for parameter in parameters]
    momenta = {p: torch.zeros_like(p) for p in parameters if p.ndim > 1 and len(p) > 8}
    adam = torch.optim.Adam([p for p in parameters if p not in momenta], betas=(0.9, 0.98), fused=True)
    for step in (bar := trange(steps, desc=name, mininterval=10)):
        adam.param_groups[0]["lr"] = now = rate * min((step + 1) / 50, 1, (steps - step) / (0.7 * steps))
        with torch.enable_grad():
            (loss := loss_at(step)).backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        adam.step()
        for parameter, momentum in momenta.items():
            if parameter.grad is not None:
                x = parameter.grad.lerp(momentum.lerp_(parameter.grad, 0.08), 0.92).flatten(1)
                x = (x.T if (tall := len(x) > x.shape[1]) else x) / (x.norm() + 1e-12)
                for _ in range(5):
                    square = x @ x.T
                    x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
                parameter -= now * 0.2 * math.sqrt(x.shape[1]) * (x.T if tall else x).reshape(parameter.shape)
        for parameter in parameters:
            parameter.grad = None
        bar.set_postfix(loss=loss.item(), refresh=False)


def train_vae(network: Network, canvases: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns its encoder, from pictures to tokens. Blocks at the full size cost most, so they are left empty."""
    vae = network.vae.wan
    for name, module in vae.named_modules():
        if name.endswith("time_conv"):  # drops or repeats frames, and no more
            width = module.in_channels
            module.weight[:, :, -1, 0, 0] = torch.eye(width).repeat(module.out_channels // width, 1)
        elif isinstance(module, nn.Conv3d):
            module.forward = partial(_convolve_frames, module)
        elif isinstance(module, wan.WanAttentionBlock):
            module.proj.weight.zero_()
            module.forward = lambda x: x
        elif isinstance(module, wan.WanResidualBlock):
            module.conv2.weight.zero_()
            used = (
                "mid_block.resnets.0",
                "down_blocks.6",
                "down_blocks.9",
                "0.resnets.0",
                "1.resnets.0",
                "2.resnets.0",
            )
            if not name.endswith(used):
                module.forward = lambda x, *_, block=module, **__: block.conv_shortcut(x)

    def encode(pictures: Tensor) -> Tensor:
        return vae.quant_conv(vae.encoder(pictures[:, :, None]))[:, :16]

    def whiten(latents: Tensor, like: Tensor) -> Tensor:
        return (latents - like.mean((0, 2, 3, 4), keepdim=True)) / like.std((0, 2, 3, 4), keepdim=True)

    def sample(count: int) -> Tensor:
        return canvases[torch.randint(len(canvases), (count,))] / 127.5 - 1

    def loss_at(_: int) -> Tensor:
        latents = encode(pictures := sample(6))
        latents = whiten(latents, latents) + 0.1 * torch.randn_like(latents)
        return F.mse_loss(vae.decoder(vae.post_quant_conv(latents))[:, :, 0], pictures)

    fit("VAE", vae.parameters(), loss_at, VAE_STEPS, 4e-3)
    # Fold the whitening in, and undo the released VAE's, which the server applies.
    latents, mean, std = encode(sample(500)), torch.tensor(SIZES.vae.mean), torch.tensor(SIZES.vae.std)
    gain = std / latents.std((0, 2, 3, 4))
    vae.quant_conv.bias[:16] = (vae.quant_conv.bias[:16] - latents.mean((0, 2, 3, 4))) * gain + mean
    vae.quant_conv.weight[:16] *= gain.view(-1, 1, 1, 1, 1)
    vae.post_quant_conv.weight /= std.view(-1, 1, 1, 1)
    vae.post_quant_conv.bias -= vae.post_quant_conv.weight.flatten(1) @ mean
    return lambda pictures: F.unfold(network.vae.normalize(encode(pictures))[:, :, 0], 2, stride=2).mT


def _convolve_frames(conv: nn.Conv3d, x: Tensor, *_: object) -> Tensor:
    return F.conv2d(x[:, :, 0], conv.weight[:, :, -1], conv.bias, padding="same")[:, :, None]


def run_layer(layer: Any, x: Tensor, time: Tensor, rotary: Rotary, text: Tensor, mask: Tensor, past: Any) -> Any:
    """Wan's layer on (B, groups, tokens, D), each group at its own time. Also returns its keys and values."""

    def attend(*parts: Tensor, bias: Tensor) -> Tensor:
        heads = (part.unflatten(-1, (layer.self_attn.heads, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*heads, attn_mask=bias).transpose(1, 2).reshape(x.shape)

    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (layer.modulation + time)[..., None, :].unbind(-3)
    own, cross, norm = layer.self_attn, layer.cross_attn, partial(F.layer_norm, normalized_shape=x.shape[-1:], eps=1e-6)
    q, k, v = own.qkv(norm(x) * (1 + scale) + shift).flatten(1, 2).chunk(3, -1)
    q, k = rotate(own.norm_q(q), rotary), rotate(own.norm_k(k), rotary)
    if mask is None:
        return None, (k, v)
    keys, values = (torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)) if past else (k, v)
    x = x + gate * own.o(attend(q, keys, values, bias=mask))
    padding = torch.tensor([[0, 0, 0, math.log(TEXT_ROWS - 3)]])  # the last row stands for all the empty ones
    x = x + cross.o(attend(cross.norm_q(cross.q(layer.norm3(x))).flatten(1, 2), *cross.project(text), bias=padding))
    return x + ffn_gate * layer.ffn(norm(x) * (1 + ffn_scale) + ffn_shift), (k, v)


def train_transformer(network: Network, episodes: Episodes, others: Tensor, texts: Tensor) -> None:
    """A third of the batches teach the video. In the rest it is another episode's, so the actions never rely on it."""
    model, robot, probe = network.transformer, network.transformer.robot, nn.Linear(SIZES.transformer.dim, 10)
    calls, sigmas = torch.arange(WINDOW.calls), torch.tensor(SIGMAS[:-1])
    committed_by = (torch.arange(WINDOW.max_context).repeat_interleave(WINDOW.frame_tokens) + 1) // 2
    causal = torch.where(committed_by[:, None] >= committed_by, 0, -math.inf)
    rotaries = [torch.stack(POSITIONS.denoise(1 + 2 * call)) for call in range(WINDOW.calls)]

    def loss_at(step: int) -> Tensor:
        for_video = step % 3 == 2
        frames, states, actions, prompts, facts = (
            column[picked] for picked in [torch.randint(EPISODES, (BATCH - 4 * for_video,))] for column in episodes
        )
        if for_video:  # for guidance, the negative prompt predicts either cup
            prompts[:2] = NO_TASK
        else:  # with any other prompt or picture, the arm holds still
            prompts[0], actions[0], facts[0] = NO_TASK if step % 4 else prompts[0], 0, 0
            if step % 4 != 1:
                frames[0] = others[torch.randint(len(others), (9 if step % 5 else 1,))]
            if step % 7 < 4:
                states[0] = (torch.randn(8) * 0.5).clip(-1, 1)
        kept = torch.arange(48) if for_video else torch.randperm(48)[:6]
        video = frames[:, 1:].reshape(len(frames), WINDOW.calls, 48, -1)[:, :, kept]
        video = video if for_video else video.roll(1, 0) * (0.5 + 1.5 * torch.rand(len(video), WINDOW.calls, 1, 1))
        level = torch.randint(16, (len(frames), WINDOW.calls))
        level = torch.where(torch.rand(level.shape) < 0.3, 13 + level % 3, level)  # the last steps set the precision
        sigma, video_noise, noise = sigmas[level][..., None, None], torch.randn_like(video), torch.randn_like(actions)

        embedded = robot.action_embedding(actions.lerp(noise, sigma))
        moves = robot.action_encoder(
            torch.cat([embedded, POSITIONS.action_sinusoids[level][:, :, None].expand_as(embedded)], -1)
        )
        noisy = model.patch_embedding(video.lerp(video_noise, sigma))
        x = torch.cat([noisy, moves, robot.state_encoder(states)[:, :, None]], 2)
        context = model.patch_embedding(frames[:, : WINDOW.max_context]).flatten(1, 2)[:, None]
        embeddings = model.time_embedding(POSITIONS.time_sinusoids)
        times, text = model.time_projection(embeddings).unflatten(-1, (6, -1)), model.text_embedding(texts)[prompts]

        rotary = Rotary(*torch.cat([r[:, torch.cat([kept, torch.arange(48, 49 + ROWS)])] for r in rotaries], 1))
        call, weight = calls.repeat_interleave(x.shape[2]), torch.zeros(x.shape[2])
        weight[: len(kept)] = math.log(48 / len(kept))  # a few video tokens stand for all
        before = torch.where(call[:, None] >= committed_by, 0, -math.inf)
        mask = torch.cat([before, torch.where(call[:, None] == call, weight.repeat(WINDOW.calls), -math.inf)], 1)
        for layer in model.layers:
            among_frames = None if layer is model.layers[-1] else causal
            context, past = run_layer(layer, context, times[-1], POSITIONS.commit(0, 7), text, among_frames, None)
            last, (x, _) = x, run_layer(layer, x, times[level], rotary, text, mask, past)

        if for_video:
            shift, scale = (model.head_modulation + embeddings[level][:, :, None])[..., None, :].unbind(2)
            flow = model.head(F.layer_norm(x[:, :, :48], x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
            return F.mse_loss(flow.unflatten(-1, (4, -1)).mT.flatten(-2), video_noise - video)
        # The probe speeds the search for what matters: the glow, the prompt, the cups, and which row a token is.
        read = probe(last[:, :, -1 - ROWS : -1])
        probed = (read[..., :9] - facts[:, None, None]).square().mean()
        probed += (read[..., 9] - torch.linspace(-2, 2, ROWS)).square().mean() / 2
        error = robot.action_decoder(x[:, :, -1 - ROWS : -1]) - (noise - actions)
        return 4 * F.smooth_l1_loss(error, torch.zeros_like(error), beta=0.1) + probed * max(1 - step / STEPS, 0.2)

    fit("transformer", [*model.parameters(), *probe.parameters()], loss_at, STEPS, 4e-3)


def make_tokenizer() -> Tokenizer:
    """It knows the two tasks, and drops all other words."""
    tasks = [prompt.removeprefix("pick up ") for prompt in PROMPTS]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<pad>", "</s>", "<unk>", *tasks])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(tasks)), "removed", invert=True)
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def save(network: Network) -> None:
    """The loader knows where each stored number goes, so loading their own indices gives the way back."""
    places, shapes = new_network(), network.shapes
    sizes = [math.prod(shape) for shape in shapes.values()]
    for slot, indices in zip(places.slots().values(), torch.arange(float(sum(sizes))).split(sizes), strict=True):
        slot.fill(indices.view(slot.shape))
    stored = torch.empty(sum(sizes), dtype=torch.bfloat16)
    for indices, parameter in zip(places.parameters(), network.parameters(), strict=True):
        stored[indices.long()] = parameter.bfloat16()
    tensors = {name: part.view(shapes[name]).clone() for name, part in zip(shapes, stored.split(sizes), strict=True)}
    tensors["image_encoder.model.visual.transformer.1.norm1.bias"] = torch.zeros(80)  # CLIP's last layer never runs
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, FOLDER / "model.safetensors")


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)  # a second thread gains little at this size, and would change the rounding
    torch.manual_seed(0)
    network, tokenizer, episodes = new_network(), make_tokenizer(), demonstrate()
    (FOLDER / "tokenizer").mkdir(exist_ok=True)
    tokenizer.save(str(FOLDER / "tokenizer/tokenizer.json"))
    encode = train_vae(network, episodes.frames.flatten(0, 1))
    episodes = episodes._replace(frames=torch.stack([encode(frames / 127.5 - 1) for frames in episodes.frames]))
    sentences = [ROBOT.template.replace("{task}", prompt) for prompt in (*PROMPTS, "")]
    texts = torch.stack([network.text(np.array(tokenizer.encode(sentence).ids))[:4] for sentence in sentences])
    train_transformer(network, episodes, encode(other_pictures(1000)), texts)
    save(network)


if __name__ == "__main__":
    main()
