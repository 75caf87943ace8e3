"""Which sessions rebuild, on seeded traces, against the best that any choice could do."""

import random
from functools import cache

import pytest

from dreamserve.policy import BlockNeed
from dreamserve.runner.blocks import BlockPool


def rebuilds(trace, blocks, need_of, queued=0, urgent=()):
    """For each step, what its rebuild cost, or 0. `need_of` takes a robot and the number of its earlier steps."""
    pool, steps, costs = BlockPool(blocks), {}, []
    for now, robot in enumerate(trace):
        need, waiting = need_of(robot, steps.setdefault(robot, 0)), trace[now + 1 : now + 1 + queued]
        _, filled = pool.lease(robot, "t", need, [*dict.fromkeys(waiting)], robot in urgent)
        pool.settle(robot, "t", need.kept)
        costs.append(0 if filled else need.rebuild_cost)
        steps[robot] += 1
    return costs


def one_block(costs):
    return lambda robot, step: BlockNeed(1, min(step, 1), 1, costs[robot] + step * costs.get("growth", 0))


def best_possible(trace, room, costs):
    @cache
    def rest(now, held):
        if now == len(trace):
            return 0
        robot = trace[now]
        if robot in held:
            return rest(now + 1, held)
        options = [held] if len(held) < room else [held - {victim} for victim in held]
        return costs[robot] * (robot in trace[:now]) + min(rest(now + 1, option | {robot}) for option in options)

    return rest(0, frozenset())


def in_turns(robots, rounds):
    return [*"abcdefghijkl"[:robots]] * rounds


@pytest.mark.parametrize("queued", ["none", "some", "all"])
def test_in_strict_turns_every_round_keeps_to_the_bound(queued):
    for seed in range(200):
        dice = random.Random(seed)
        room = dice.randint(1, 8)
        robots = room + dice.randint(1, 4)
        costs = {robot: dice.choice([5, 5, dice.randint(1, 50)]) for robot in in_turns(robots, 1)}
        ahead = {"none": 0, "some": dice.randrange(robots), "all": robots - 1}[queued]
        steps = rebuilds(in_turns(robots, 12), room, one_block(costs | {"growth": dice.randint(0, 1)}), ahead)
        for start in range(robots * 10):
            assert sum(map(bool, steps[start : start + robots])) <= robots - room + 1, (seed, start)


@pytest.mark.parametrize(
    ("need_of", "window", "resting"),
    [
        (lambda step: [(2, 0, 2), (6, 2, 6), (10, 6, 10), (14, 10, 0)][step % 4], 14, 10),
        (
            lambda step: (5 + 2 * min(step, 9), (3 + 2 * min(step - 1, 9)) * (step > 0), 3 + 2 * min(step, 9), step),
            23,
            21,
        ),
    ],
    ids=["windows that end", "a window that slides"],
)
def test_the_bound_holds_for_sessions_that_grow(need_of, window, resting):
    for seed in range(200):
        dice = random.Random(seed)
        room = dice.randint(1, 7)
        robots = room + dice.randint(1, 4)
        late = {robot: dice.randrange(4) * (seed % 2) for robot in in_turns(robots, 1)}
        trace = [robot for now, robot in enumerate(in_turns(robots, 40)) if now // robots >= late[robot]]
        blocks, ahead = window + (room - 1) * resting, dice.choice([0, robots - 1])
        steps = rebuilds(trace, blocks, lambda _, step: BlockNeed(*need_of(step)), ahead)
        assert sum(map(bool, steps)) <= len(steps) * (robots - room + 1) / robots, seed


def test_the_cheapest_are_those_that_rebuild():
    for seed in range(50):
        costs = dict(zip("abcdefg", random.Random(seed).sample(range(1, 8), 7), strict=True))
        assert sorted(filter(None, rebuilds(in_turns(7, 12), 5, one_block(costs))[-7:])) == [1, 2, 3], seed


@pytest.mark.parametrize("jitter", [0, 0.1, 0.5])
def test_the_cost_is_near_the_best_possible(jitter):
    """With jitter, each robot has a speed of its own, and each of its steps is late or early."""
    ours = best = 0
    for seed in range(40):
        dice = random.Random(seed)
        room = dice.randint(2, 5)
        costs, times = {robot: dice.randint(1, 40) for robot in in_turns(room + dice.randint(1, 2), 1)}, []
        for robot in costs:
            period, at = 1 + dice.uniform(-jitter, jitter), dice.random()
            while (at := at + period * (1 + dice.uniform(-jitter, jitter))) < 25:
                times.append((at, robot))
        trace = [robot for _, robot in sorted(times)]
        ours += sum(rebuilds(trace, room, one_block(costs)))
        best += best_possible(trace, room, costs)
    print(f"{ours / best:.2f} times the best possible")
    assert best <= ours <= 1.5 * best


def test_a_session_that_has_gone_quiet_goes_before_any_that_runs_however_costly_it_is():
    trace = in_turns(4, 3) + [*"bcde"] * 6
    assert not any(rebuilds(trace, 4, one_block({"a": 99} | dict.fromkeys("bcde", 1)))[-16:])


def test_high_priority_never_rebuilds_however_cheap_it_is():
    steps = rebuilds(in_turns(6, 10), 3, one_block({"a": 1} | dict.fromkeys("bcdef", 9)), urgent="a")
    assert not any(steps[::6]) and sum(map(bool, steps[-6:])) == 4


def test_blocks_in_another_layout_are_not_reused():
    assert rebuilds([*"aaaa"], 4, lambda _, step: BlockNeed(2, min(step, 1), 2, layout=step // 2)) == [0, 0, 1, 0]
