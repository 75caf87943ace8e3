import pytest

from dreamserve.errors import StepError
from dreamserve.policy import BlockNeed
from dreamserve.runner.blocks import BlockPool


def step(pool, episode, total, reused=0, tag="t", waiting=()):
    blocks, filled = pool.lease(episode, tag, BlockNeed(total, reused, total), waiting)
    pool.settle(episode, "t", total)
    return blocks, filled


def test_the_least_recently_used_goes_first():
    pool = BlockPool(6)
    for episode in "abc":
        step(pool, episode, 2)
    step(pool, "a", 2, reused=2)
    step(pool, "d", 2)
    assert list(pool.state().held) == ["c", "a", "d"] and pool.state().evictions == 1


def test_queued_sessions_go_after_idle_ones_and_the_next_to_run_last():
    pool = BlockPool(6)
    for episode in "abc":
        step(pool, episode, 2)
    step(pool, "d", 4, waiting=["a", "b"])
    assert list(pool.state().held) == ["a", "d"]


def test_blocks_are_reused_only_under_their_own_tag():
    pool = BlockPool(6)
    first, _ = step(pool, "a", 2)
    blocks, filled = step(pool, "a", 4, reused=2)
    assert filled and blocks[:2] == first
    assert not step(pool, "a", 6, reused=4, tag="a discarded step")[1]


def test_leased_blocks_are_neither_evicted_nor_released():
    pool = BlockPool(4)
    blocks, _ = pool.lease("a", "t", BlockNeed(3, 0, 3))
    pool.release("a")
    with pytest.raises(StepError, match="exhausted"):
        pool.lease("b", "t", BlockNeed(2, 0, 2))
    assert pool.state().held == {"a": blocks}
    pool.settle("a", "t", 3)
    assert (pool.state().free, pool.state().held) == (4, {})


def test_the_blocks_of_a_session_with_high_priority_go_last():
    pool = BlockPool(6)
    pool.lease("arm", "t", BlockNeed(2, 0, 2), urgent=True)
    pool.settle("arm", "t", 2)
    for episode in "ab":
        step(pool, episode, 2)
    step(pool, "c", 4, waiting=["a"])
    assert list(pool.state().held) == ["arm", "c"]
    step(pool, "d", 6)
    assert list(pool.state().held) == ["d"]
