"""Steps take 1 s here, and rebuilding ten blocks 0.25 s."""

import random

import pytest

from dreamserve.fleet.routing import ReplicaLoad, Waiting, choose

NOW = 100.0


def replica_with(residents="", busy_for=None, idle_for=10.0):
    return ReplicaLoad(1.0, 0.025, NOW - idle_for, None if busy_for is None else NOW - busy_for, set(residents))


def queue(episodes, blocks=10):
    return [Waiting(episode, blocks) for episode in episodes]


def test_a_step_goes_to_the_replica_that_holds_its_blocks():
    first, second = replicas = [replica_with("a"), replica_with("b")]
    assert [choose(s, replicas, queue("ba"), NOW) for s in replicas] == [1, 0]
    assert choose(second, [first, second], queue("a"), NOW) is None


@pytest.mark.parametrize(
    ("busy_for", "blocks", "moves"), [(0.1, 10, True), (0.9, 10, False), (0.9, 2, True), (5, 10, True)]
)
def test_it_moves_only_if_the_wait_costs_more_than_a_rebuild(busy_for, blocks, moves):
    free = replica_with()
    assert (choose(free, [replica_with("a", busy_for), free], queue("a", blocks), NOW) == 0) == moves


def test_a_long_history_waits_for_its_replica_and_nothing_waits_for_a_long_rebuild():
    free, home = replica_with(), replica_with("a", busy_for=0.1)
    assert [choose(free, [home, free], [Waiting("a", cost)], NOW) for cost in (10, 1000)] == [0, None]
    home.busy_since, home.rebuilding = NOW - 0.9, 1000
    assert choose(free, [home, free], [Waiting("a", 500)], NOW) == 0
    home.busy_since = NOW - 25  # with a second to go, it is not overdue
    assert choose(free, [home, free], [Waiting("a", 500)], NOW) is None


def test_the_steps_ahead_of_it_count_towards_its_wait():
    free = replica_with()
    assert choose(free, [replica_with("ab", busy_for=0.9), free], queue("ab"), NOW) == 1


def test_a_replica_that_has_just_answered_waits_for_its_own_robot():
    for idle_for, expected in ((0.01, None), (0.6, 0)):
        free = replica_with("b", idle_for=idle_for)
        assert choose(free, [replica_with("a", busy_for=0.1), free], queue("a"), NOW) == expected


def test_a_step_that_needs_no_blocks_goes_to_the_emptiest_idle_replica():
    crowded, empty = replicas = [replica_with("ab"), replica_with()]
    assert [choose(s, replicas, queue("a", blocks=0), NOW) for s in replicas] == [None, 0]
    empty.busy_since = NOW
    assert choose(crowded, replicas, queue("a", blocks=0), NOW) == 0


@pytest.mark.parametrize("rebuild_per_block", [0.005, 0.025])
@pytest.mark.parametrize(("robots", "count"), [(2, 2), (3, 2), (4, 2), (5, 2), (11, 4), (32, 8)])
def test_under_steady_load_steps_find_their_blocks_and_replicas_stay_busy(robots, count, rebuild_per_block):
    """On a simulated clock: each robot asks again a moment after its answer, through windows of four calls."""
    jitter, replicas = random.Random(0), [ReplicaLoad(1.0, rebuild_per_block, idle_since=0) for _ in range(count)]
    asks_at, calls = {str(robot): jitter.random() for robot in range(robots)}, dict.fromkeys(map(str, range(robots)), 0)
    waiting, running, steps, rebuilds = [], {}, 0, 0
    for now in (tick / 100 for tick in range(10_000)):
        for robot in [robot for robot, time in asks_at.items() if time <= now]:
            del asks_at[robot]
            waiting.append(Waiting(robot, (0, 2, 6, 10)[calls[robot] % 4]))
        for replica in replicas:
            if replica in running and running[replica][1] <= now:
                robot, _ = running.pop(replica)
                replica.busy_since, replica.idle_since, asks_at[robot] = None, now, now + jitter.uniform(0.01, 0.1)
                calls[robot], steps = calls[robot] + 1, steps + 1
                replica.residents |= {robot} if calls[robot] % 4 else set()
            if replica not in running and (place := choose(replica, replicas, waiting, now)) is not None:
                robot, blocks = waiting.pop(place)
                missed = 0 if robot in replica.residents else blocks
                rebuilds += missed > 0
                for other in replicas:
                    other.residents.discard(robot)
                replica.busy_since = now
                running[replica] = robot, now + jitter.uniform(0.9, 1.1) + missed * rebuild_per_block
    assert rebuilds <= 0.1 * steps and steps >= 0.9 * 100 * count
