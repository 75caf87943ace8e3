"""Joins a Ray cluster, or starts a private one, and asks it for the replicas."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.errors import StartupError, one_line
from dreamserve.loading.families import OpenedModel, is_built_in
from dreamserve.planning.gpus import refuse_unusable_gpu

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 1 << 30  # only the steps in flight live there, at a few megabytes each


def start_fleet(config: Config, model: OpenedModel, count: int) -> Backend:
    """Call from the main thread: a Ray that is started here ends with the thread that started it."""
    address = os.environ.get("RAY_ADDRESS", "local")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after the shutdown would start a Ray with its defaults
    if address == "local":
        if config.device == ("auto",):
            refuse_unusable_gpu()
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: one machine, on loopback
    try:
        import ray  # after the variables above, which it reads as it is imported
    except ImportError:
        raise StartupError("--replicas needs Ray; install dreamserve with its 'fleet' extra") from None
    from dreamserve.fleet.actor import RunnerActor
    from dreamserve.fleet.fleet import Fleet

    private = {
        "include_dashboard": False,
        "num_cpus": count,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_node_ip_address": "127.0.0.1",
    }
    try:
        ray.init(address, logging_level=logging.ERROR, **(private if address == "local" else {}))
    except Exception as error:
        raise StartupError(f"cannot start or reach Ray at {address!r}: {one_line(error)}") from error

    resources = ray.cluster_resources()
    on_gpus = config.device == ("cuda",) or (config.device == ("auto",) and resources.get("GPU", 0) > 0)
    kind = "GPU" if on_gpus else "CPU"
    if (found := int(resources.get(kind, 0))) < count:
        ray.shutdown()
        raise StartupError(f"--replicas {count} needs {count} {kind}s, and Ray has {found}")
    log.info("starting %d replicas on Ray, each with one %s", count, kind)
    actor = ray.remote(RunnerActor).options(
        num_cpus=1, num_gpus=int(on_gpus), max_restarts=-1, scheduling_strategy="SPREAD"
    )
    theirs = _for_replicas(config, "cuda" if on_gpus else "cpu")
    return Fleet(config, model.policy, [actor.remote(theirs, model.downloads.commits) for _ in range(count)])


def _for_replicas(config: Config, device: str) -> Config:
    """Without the key, and with paths that do not depend on the working directory."""

    def absolute(name: str) -> str:
        return str(Path(name).resolve()) if Path(name).exists() else name

    return replace(
        config,
        api_key=None,
        device=(device,),
        model=config.model and (config.model if is_built_in(config.model) else absolute(config.model)),
        base=config.base and absolute(config.base),
        tokenizer=config.tokenizer and absolute(config.tokenizer),
        adapter={name: absolute(path) for name, path in (config.adapter or {}).items()},
    )
