"""The actions and the intermediate tensors of upstream's implementation."""

import pytest
import torch
from safetensors.torch import load_file

import dreamserve
from dreamserve_lingbot.cache import Cache
from dreamserve_lingbot.nn.passes import Passes
from dreamserve_lingbot.sampling import action_schedule, video_schedule
from dreamserve_wan.attention import by_branch
from dreamserve_wan.prompts import token_ids
from tests.support.episodes import DATA
from tests.support.lingbot import SMALL, TINY, TOLERANCE, recorded, sliding

RELEASED_ROBOTS = [pytest.param(name, marks=pytest.mark.slow) for name in ("libero", "robotwin", "franka")]


@pytest.mark.parametrize("name", ["sliding", "resets", "guided", "unguided", *RELEASED_ROBOTS])
def test_the_recorded_actions_over_the_socket(serve, name):
    embodiment, runs = recorded(name)
    robot = serve(TINY, embodiment=embodiment).robot()
    assert robot.handshake == {}
    errors = []
    for run in runs:
        replies = [run.predict(robot.ask, chunk) for chunk in range(len(run.actions))]
        errors += [run.error(chunk, reply) for chunk, reply in enumerate(replies)]
        assert [reply["session"]["history"] for reply in replies] == ["new"] + ["kept"] * (len(replies) - 1)
        assert [reply["session"]["step"] for reply in replies] == list(range(1, len(replies) + 1))
        if name != "libero":  # whose client does not commit after a success
            robot.ask(run.commits[-1])
    print(f"{name}: {max(errors):.1e}")
    assert max(errors) <= TOLERANCE


def test_the_controls_fail(serve, monkeypatch):
    run, server = sliding(), serve(TINY, embodiment=SMALL)
    ask = server.robot().ask
    assert run.error(0, run.predict(ask, 0, sampling_params={"guidance_scale": 4.5})) > 100 * TOLERANCE

    of_prediction = Passes.of_prediction
    monkeypatch.setattr(
        Passes, "of_prediction", lambda *given: [kind._replace(sees_evicted=False) for kind in of_prediction(*given)]
    )
    run.play(ask, range(3))
    assert run.error(3, run.predict(ask, 3)) > 100 * TOLERANCE


def test_in_this_process_after_a_warm_up():
    with dreamserve.load(TINY, embodiment=str(SMALL), device="cpu") as policy:
        assert sliding().play(policy.infer, range(2)) == ["new", "kept"]
        assert policy.robot["actions"]["shape"] == [32, 16] and policy.robot["actions"]["fps"] is None
        policy.reset()
        with pytest.raises(dreamserve.errors.Refusal, match="before any reset"):
            policy.infer(sliding().prediction)


def test_the_stages(serve, monkeypatch):
    server, run = serve(TINY, embodiment=SMALL), sliding()
    runner, ours, passes, original = server.engine.backend.runner, {}, [], Passes.run
    embodiment, ask = runner.policy.embodiment, server.robot().ask

    def as_latents(tokens, order):
        height, width = embodiment.latent_size
        patch = (48, 2, 2) if order == "in" else (2, 2, 48)
        grid = tokens.view(*tokens.shape[:-2], embodiment.frames, height // 2, width // 2, *patch)
        grid = torch.einsum("...fhwcyx->...cfhywx" if order == "in" else "...fhwyxc->...cfhywx", grid)
        return grid.flatten(-2).flatten(-3, -2)

    def watched(self, kind, cache: Cache, tokens, *more):
        flows = original(self, kind, cache, tokens, *more)
        written = [by_branch(tensor, 2, embodiment.chunk_tokens).clone() for tensor in cache.place(kind.place)]
        passes.append((kind, tokens.clone(), flows[: kind.branches].clone(), written))
        return flows

    monkeypatch.setattr(Passes, "run", watched)
    for chunk in range(5):
        passes.clear()
        reply = run.predict(ask, chunk)
        if chunk:
            (_, latents, _, _), (_, executed, _, written) = passes[:2]
            commit = {"latents": as_latents(latents, "in"), "actions": executed.T.view(30, 2, 16)}
            for layer in (0, 2):
                commit |= {f"keys.{layer}": written[layer], f"values.{layer}": written[3 + layer]}
            ours |= {f"chunk{chunk - 1}.commit.{name}": tensor for name, tensor in commit.items()}
        (_, start, flow, _), *_, (_, end, _, _) = [p for p in passes[2 * bool(chunk) :] if p[0].modality == "video"]
        _, action_start, action_flow, _ = next(p for p in passes if p[0].modality == "actions" and not p[0].commit)
        found = {
            "video.start": as_latents(start, "in"),
            "video.flow": as_latents(flow, "out"),
            "video.end": as_latents(end, "in"),
            "actions.start": action_start.T.view(30, 2, 16),
            "actions.flow": action_flow[0].T.view(30, 2, 16),
            "actions.end": torch.tensor(embodiment.normalize(reply["action"].reshape(16, -1).T)).T.view(30, 2, 16),
        }
        ours |= {f"chunk{chunk}.{name}": tensor for name, tensor in found.items()}

    sampling = {name: parameter.default for name, parameter in runner.policy.recipe.items()}
    ours["video.timesteps"] = video_schedule(sampling, embodiment.video_shift).timesteps
    # Upstream ends with a pass at 0, whose keys and values nothing reads.
    ours["actions.timesteps"] = torch.tensor([*action_schedule(sampling, embodiment.action_shift).timesteps, 0])
    for prefix, prompt in (("", run.reset["prompt"]), ("negative_", "")):
        tokens = token_ids(prompt, runner.policy.spec.tokenize)
        with torch.inference_mode():
            ours |= {
                f"{prefix}token_ids": torch.tensor(tokens),
                f"{prefix}text": runner.model.network.text(tokens)[: len(tokens)],
            }

    for name, expected in load_file(DATA / "lingbot" / "stages.safetensors").items():
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=TOLERANCE, check_dtype=False, msg=f"{name}: {{}}".format
        )
