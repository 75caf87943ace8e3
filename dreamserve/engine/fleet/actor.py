"""What runs in each replica's process."""

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import ray

from dreamserve.config import Config
from dreamserve.engine.blocks import PoolState
from dreamserve.engine.journal import Journal, Reply
from dreamserve.engine.machine import inspect_machine
from dreamserve.engine.plan import make_plan
from dreamserve.engine.runner import Runner
from dreamserve.engine.start import load_runner
from dreamserve.engine.warmup import Pace, warm_up
from dreamserve.errors import DeviceLost
from dreamserve.families import open_policy
from dreamserve.policy import Adapter, Request
from dreamserve.robot import Robot


@dataclass(frozen=True)
class Loaded:
    pid: int
    node: str
    identities: Mapping[Adapter, str]
    robots: Mapping[Adapter, Robot]
    settings: Mapping[str, str]  # what else decides the actions, by a name fit for a message
    block_bytes: int
    plan: list[str]
    pace: Pace
    pool: PoolState


class RunnerActor:
    """Ray restarts it empty, and the front end has it load again."""

    def __init__(self, config: Config) -> None:
        logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s")
        self._config = config
        self._runner: Runner | None = None
        self._used = False

    def is_fresh(self) -> bool:
        """Only a fresh process is sure to have a clean device."""
        return not self._used

    def load(self) -> Loaded:
        self._used = True
        config = self._config
        policy = open_policy(config.model_name, config.model_options)
        plan = make_plan(policy, config, inspect_machine(config.device)).check()
        runner = load_runner(policy, plan, config)
        pace = warm_up(runner)
        self._runner = runner
        noise = "the CPU" if config.noise == "cpu" else plan.machine.name
        settings = {"release": version("dreamserve"), "source of noise (see --noise cpu)": noise}
        identities, pool = runner.model.identities, runner.pool.state()
        node = f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"
        return Loaded(
            os.getpid(), node, identities, policy.robots, settings, plan.block_bytes, plan.describe(), pace, pool
        )

    def release(self, episodes: Sequence[str]) -> PoolState:
        """Also the heartbeat: it fails unless a step could run."""
        runner = self._loaded()
        runner.probe()
        for episode in episodes:
            runner.pool.release(episode)
        return runner.pool.state()

    def run(self, journal: Journal, request: Request, waiting: Sequence[str]) -> tuple[Journal, Reply, PoolState]:
        runner = self._loaded()
        return *runner.run(journal, request, waiting), runner.pool.state()

    def _loaded(self) -> Runner:
        if self._runner is None:
            raise DeviceLost("its process was restarted")
        return self._runner
