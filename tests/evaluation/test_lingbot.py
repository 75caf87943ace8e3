"""A model whose steps commit what was run is evaluated as any other."""

import numpy as np
import pytest

from dreamserve.errors import StartupError
from tests.support.datasets import LOSSLESS, evaluate, write_dataset
from tests.support.lingbot import CAMERAS, SMALL, TINY, drawn_actions, lingbot_at


def test_it_commits_the_demonstrated_rows_and_scores_the_rows_that_would_run(serve, tmp_path):
    server = serve(TINY, embodiment=SMALL, sampling=["num_inference_steps=1", "action_num_inference_steps=1"])
    shown = drawn_actions(0, (16, 1, 60))[:, 0].T
    episode = {key: [lingbot_at(step)[key] for step in range(60)] for key in CAMERAS} | {"action": shown}
    dataset = write_dataset(tmp_path / "data", [episode], fps=50, tasks=["wave"], codec=LOSSLESS)
    with pytest.raises(StartupError, match="--map action=FEATURE"):
        evaluate(dataset, server.url)
    figures = evaluate(dataset, server.url, "--map", "action=action", "--save", tmp_path, "--html", tmp_path / "r.html")

    ask, rows = server.robot().ask, []
    ask({"reset": True, "prompt": "wave"})
    for start, end in ((0, 16), (16, 48), (48, None)):
        action = ask({"obs": lingbot_at(0)})["action"].astype(np.float64)
        rows += [*action[:, start == 0 :].reshape(16, -1).T.copy()]
        if end:
            action[:, start == 0 :] = shown[start:end].T.reshape(16, -1, 16)
            ask({"compute_kv_cache": True, "obs": [*map(lingbot_at, range(start + 4, end + 1, 4))], "state": action})
    errors = np.abs(np.array(rows[:60]) - shown)
    np.testing.assert_allclose(list(figures["servers"][0]["mae"].values()), errors.mean(0), rtol=1e-6)
    by_row = np.array(list(figures["servers"][0]["mae_by_row"].values()))
    np.testing.assert_allclose(by_row[:, 15], errors[31], rtol=1e-6)  # the first chunk has only the rows from 16 on
    assert figures["fps"] == 50 and evaluate(dataset, tmp_path)["servers"][0]["mae"] == figures["servers"][0]["mae"]
