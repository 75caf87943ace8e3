"""The order of an episode for a robot that commits: a reset, then a prediction and a commit for each chunk."""

from dataclasses import replace

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.protocol.step import EpisodePart, Journal, StepRequest, StepResult
from dreamserve.robot import Robot
from dreamserve.sessions.journal_file import Progress, SavedSession

_RESET = "send {'reset': True, 'prompt': ...}"


def no_episode(part: EpisodePart, loss: str | None, robot: Robot) -> Refusal:
    if loss:  # it cannot start over, since its robot is in the middle of an episode
        return Refusal(f"the session's history is lost: {loss}. To start again, {_RESET}", "history")
    return Refusal(
        f"a {part.kind} came before any reset with a prompt; {_RESET} first. This model's clients speak the "
        f"dialect {robot.dialect!r}, and not plain OpenPI",
        "order",
    )


def check_order(part: EpisodePart, last: SavedSession, may_repeat: bool, robot: Robot) -> bool:
    """Refuse a prediction or a commit that is out of turn. Returns whether it asks again for the last chunk."""
    assert last.progress
    expects, predicted = last.progress.expects, last.result.journal.step
    if part.kind == "commit":
        if expects != "commit":
            raise Refusal("a commit came with no prediction before it; ask for the chunk, and run it, first", "order")
        _check_commit(part, predicted - 1, robot)
        return False
    if expects == "commit" and not may_repeat:
        raise Refusal(
            f"a second prediction came for chunk {predicted - 1}; commit that chunk first, with 'compute_kv_cache'",
            "order",
        )
    if not predicted and part.unreadable:
        raise Refusal(*part.unreadable)
    for name, value in part.sampling.items():
        if predicted and value != (used := last.progress.sampling.get(name)):
            raise Refusal(
                f"{name!r} is {value!r}, but this chunk has been computed with {used!r}; send a change with the reset, "
                "the first prediction, or the commit before the chunk that it is for",
                "sampling",
            )
    return expects == "commit"


def _check_commit(part: EpisodePart, chunk: int, robot: Robot) -> None:
    assert robot.commits
    if part.pictures != (expected := robot.commits.pictures(chunk)):
        why = ", whose first frame is the first prediction's picture" if chunk == 0 else ""
        raise Refusal(f"'obs' has {part.pictures} pictures; expected {expected} for chunk {chunk}{why}", "shape")
    if chunk + 1 >= robot.commits.max_chunks:
        raise Refusal(f"the episode has reached its limit of {robot.commits.max_chunks:,} chunks; {_RESET}", "limit")


def in_episode(request: StepRequest, last: SavedSession | None) -> StepRequest:
    """The request with its episode's prompt and sampling."""
    if not (request.part and last and last.progress):
        return request
    sampling = {**request.model_request.sampling, **last.progress.sampling, **request.part.sampling}
    return replace(
        request, prompt=last.progress.prompt, model_request=replace(request.model_request, sampling=sampling)
    )


def without_a_step(
    request: StepRequest, journal: Journal, last: SavedSession | None, robot: Robot
) -> StepResult | None:
    """The result of a reset, or of a prediction that its commit has computed. None for a request that must run."""
    if request.part and request.part.kind == "reset":
        no_actions = np.zeros((0, len(robot.action_columns)), np.float32)
        return StepResult(replace(journal, arrays=request.model_request.inputs), no_actions, 0, "new", 0.0, ran=False)
    if request.part and request.part.kind == "prediction" and last and journal.step:
        return replace(last.result, ran=False)
    return None


def before_its_prediction(last: SavedSession) -> SavedSession:
    """After a commit has been sent again, so may the prediction that followed it."""
    return replace(last, progress=last.progress and replace(last.progress, expects="prediction"))


def progress_after(request: StepRequest) -> Progress | None:
    if request.part is None:
        return None
    expects = "commit" if request.part.kind == "prediction" else "prediction"
    return Progress(request.prompt, request.model_request.sampling, expects)
