"""The history is attended to where it lies, and where that is changes no bit."""

import numpy as np
import pytest

from dreamserve.errors import StartupError
from dreamserve.runner.kv_cache import KVCache
from dreamserve.runner.warmup import warm_up
from dreamserve_wan import transformer
from tests.support.checkpoints import make_runner
from tests.support.episodes import DROID, episode
from tests.support.turns import take_turns


@pytest.fixture
def attended_in_pool(monkeypatch):
    """Given a runner, a list that says for each self-attention whether its keys and values were the pool's own."""

    def watch(runner):
        pool = {tensor.untyped_storage().data_ptr() for tensor in (*runner.kv_cache.keys, *runner.kv_cache.values)}
        seen, attend = [], transformer.attend

        def watched(queries, keys, values, heads):
            if keys.shape[1] not in (512, 257):  # the text's and the picture's
                seen.append({keys.untyped_storage().data_ptr(), values.untyped_storage().data_ptr()} <= pool)
            return attend(queries, keys, values, heads)

        monkeypatch.setattr(transformer, "attend", watched)
        return seen

    return watch


def test_robots_that_take_turns_copy_no_history_and_get_what_a_full_pool_gives(attended_in_pool):
    episodes = [episode(name).requests[:4] for name in ("chunks", "single-frames")]
    roomy, full = make_runner(DROID, steps="0,1", kv_blocks=34), make_runner(DROID, steps="0,1", kv_blocks=14)
    seen = attended_in_pool(roomy)
    together = take_turns(roomy, episodes)
    assert seen and all(seen)

    seen = attended_in_pool(full)
    np.testing.assert_array_equal(together, [take_turns(full, [requests])[0] for requests in episodes])
    assert any(seen) and not all(seen)


def test_warm_up_finds_a_move_that_loses_the_history(monkeypatch):
    monkeypatch.setattr(KVCache, "move", lambda *_: None)
    with pytest.raises(StartupError, match="warm-up failed"):
        warm_up(make_runner(DROID, steps="0", kv_blocks=20))
