"""Reads every chosen episode once before any step runs, so that a fault in the data costs no time on a GPU."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from dreamserve.errors import Refusal, StartupError
from dreamserve.evaluation.dataset import Dataset, Episode
from dreamserve.evaluation.demonstration import Demonstration
from dreamserve.evaluation.matching import Match
from dreamserve.evaluation.ranges import format_ranges
from dreamserve.protocol.limits import PROMPT_BYTES
from dreamserve.protocol.values import read_text
from dreamserve.robot import Robot

_PROBLEMS_TOLD = 10
# A command may overshoot its state's range, while other units are fifty times larger.
_ACTION_SLACK = 4
_FAINT = 20  # values this many times smaller than training's may be radians for degrees, or 0 to 1 for 0 to 100


@dataclass(frozen=True)
class Checked:
    digests: dict[int, str]  # by episode, of all that is played and scored. Saved results hold them
    scale: np.ndarray  # (columns,): a width for each, by which errors in different units are ranked
    notes: list[str]


def check_episodes(
    dataset: Dataset, episodes: Sequence[Episode], match: Match, robot: Robot, state_check: str
) -> Checked:
    digests, problems, notes = {}, {}, {}
    trained_sizes = {camera.key: (camera.height, camera.width) for camera in robot.cameras}
    if robot.action_meaning:
        notes["meaning"] = f"The dataset's actions must mean what the model's do. {robot.action_meaning}"
    extents: dict[str, np.ndarray] = {}  # by state key, and for "actions": (2, width), the least and the greatest
    offset = np.zeros(len(robot.action_columns))  # the actions' mean distance from the pose at the same step
    for episode in tqdm(episodes, "checking", unit="episode", leave=False, disable=None):
        try:
            shown = Demonstration(dataset, episode, match, robot)
            _check_times(shown.times, dataset.fps)
            for prompt in shown.prompts:
                read_text("prompt", prompt.encode(errors="surrogatepass"), PROMPT_BYTES)  # as the server will
            footage = {key: camera.check(shown.times) for key, camera in shown.cameras().items()}
        except (StartupError, Refusal) as error:
            problems[episode.index] = f"  episode {episode.index}: {error}"
            if len(problems) > _PROBLEMS_TOLD:
                break
            continue
        numbers = shown.state | {"actions": shown.actions}
        digest = hashlib.sha256(json.dumps([shown.prompts, list(footage.values())]).encode())
        for key, values in numbers.items():
            digest.update(values.tobytes())
            both = np.vstack([values, extents.get(key, values[:1])])
            extents[key] = np.array([both.min(axis=0), both.max(axis=0)])
        digests[episode.index] = digest.hexdigest()[:32]
        offset += np.mean([abs(shown.actions[step] - shown.pose(step)) for step in shown.starts], 0) / len(episodes)
        for key, (size, _) in footage.items():
            if size != (expected := trained_sizes[key]):
                sizes = "is {}x{}, and the model's camera {}x{}".format(*size, *expected)
                notes[key] = f"{match.cameras[key]} {sizes}, so the server may scale its frames."
    if problems:
        raise StartupError(_refusal(dataset, episodes, problems))

    trained = {state.key: np.array([state.low, state.high]) for state in robot.state} | {"actions": robot.action_ranges}
    names = {key: [f"{key}[{column}]" for column in range(extents[key].shape[1])] for key in match.state}
    names["actions"] = [f"the action {column}" for column in robot.action_columns]
    slack = dict.fromkeys(match.state, 1) | {"actions": _ACTION_SLACK}
    doubts = [doubt for key in names if (doubt := _too_large(names[key], extents[key], trained[key], slack[key]))]
    if doubts and state_check == "refuse":
        raise StartupError(
            f"{' '.join(doubts)} Are the dataset's units the model's (radians or degrees; a gripper in 0 to 1 or 0 to "
            "255)? If they are, give --state-check warn; for a state, give it to the server too."
        )
    doubts += [doubt for key in match.state if (doubt := _too_small(key, extents[key], trained[key]))]
    ranges = np.ptp(trained["actions"], axis=0)
    if (far := (ranges > 0) & (offset > ranges / 4)).sum() > 2:  # more than two grippers would explain
        column, distance = robot.action_columns[far.argmax()], offset[far.argmax()]
        doubts.append(
            f"The demonstrated {column} is {distance:.3g} from the pose at the same step on average, and "
            f"{far.sum() - 1} more columns are as far. Are the actions velocities or offsets?"
        )
    scale = np.where(ranges > 0, ranges, np.ptp(extents["actions"], axis=0))
    return Checked(digests, np.where(scale > 0, scale, 1), [*doubts, *notes.values()])


def _check_times(times: np.ndarray, fps: float) -> None:
    expected = times[0] + np.arange(len(times)) / fps
    if (wrong := np.abs(times - expected) > 0.5 / fps).any():
        row = wrong.argmax()
        raise StartupError(
            f"row {row} has the timestamp {times[row]:.3f} s; expected {expected[row]:.3f} s at {fps:g} rows a second"
        )


def _refusal(dataset: Dataset, episodes: Sequence[Episode], problems: Mapping[int, str]) -> str:
    lines = [f"{dataset.name} cannot be played as it is:", *list(problems.values())[:_PROBLEMS_TOLD]]
    if len(problems) > _PROBLEMS_TOLD:
        lines.append("  and more")
    elif sound := [episode.index for episode in episodes if episode.index not in problems]:
        lines.append(f"To go on with the others, give --episodes {format_ranges(sound)}")
    return "\n".join(lines)


def _too_large(names: Sequence[str], extent: np.ndarray, trained: np.ndarray, widths: int) -> str | None:
    """Further outside training's range than so many times its width. With 1, that is the server's rule for a state."""
    slack = widths * np.maximum(trained[1] - trained[0], 1)
    for column, end in np.argwhere(((extent < trained[0] - slack) | (extent > trained[1] + slack)).T):
        low, high = trained[:, column]
        return f"In the dataset {names[column]} reaches {extent[end, column]:g}; training saw {low:g} to {high:g}."
    return None


def _too_small(key: str, extent: np.ndarray, trained: np.ndarray) -> str | None:
    """No cause to refuse, since a task may just leave a gripper shut."""
    largest, usual = np.abs(extent).max(), np.abs(trained).max()
    if np.ptp(extent, axis=0).any() and usual > _FAINT * max(largest, 0.5):
        return f"In the dataset {key} stays within {largest:.3g} of 0; training saw {usual:g}. Are the units the same?"
    return None
