"""Builds the backend that a config asks for. It fails here if it can, before any weights are downloaded."""

from functools import partial

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.engine.worker import Worker
from dreamserve.families import OpenedModel
from dreamserve.fleet.cluster import start_fleet
from dreamserve.runner.start import check_fit, load_runner
from dreamserve.runner.warmup import warm_up


def make_backend(config: Config, model: OpenedModel) -> Backend:
    if config.replicas:
        return start_fleet(config, model, config.replicas)
    check_fit(model.policy, config)
    return Worker(partial(load_runner, model, config), warm_up, config.step_timeout)
