"""The second of two devices: a process that runs every step beside the runner, on the same block ids."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from dreamserve.config import Config
from dreamserve.engine.machine import use_device
from dreamserve.engine.plan import Plan
from dreamserve.engine.storage import Storage
from dreamserve.errors import CompileError, StartupError, one_line
from dreamserve.families import open_policy
from dreamserve.policy import Adapter, Arrays, Request


class Partner:
    def __init__(self, config: Config, plan: Plan) -> None:
        self._config, self._plan = config, plan
        self._stopped = False
        self._folder = tempfile.mkdtemp(prefix="dreamserve-")
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_follow, args=(config, plan, self._folder, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def join(self) -> Mapping[Adapter, str]:
        """Wait until it has loaded, and form the process group. Returns its identities."""
        try:
            loaded = self._pipe.recv()
        except EOFError:
            loaded = "its process died"
        if isinstance(loaded, str):
            self.stop()
            raise StartupError(f"the second device could not load the model: {loaded}")
        _join_group(self._plan.placement.device, self._folder, rank=0)
        return loaded

    def step(self, arrays: Arrays, request: Request, blocks: Sequence[int], filled: bool) -> None:
        self._pipe.send((arrays, request, blocks, filled))

    def problem(self) -> str | None:
        """Safe to ask while the runner's thread is stuck in a collective."""
        code = self._process.exitcode
        return None if code is None or self._stopped else f"the second device's process died with status {code}"

    def restarted_eagerly(self) -> "Partner":
        self.stop()
        dist.destroy_process_group()
        partner = Partner(self._config, replace(self._plan, placement=replace(self._plan.placement, compile=False)))
        partner.join()
        return partner

    def stop(self) -> None:
        self._stopped = True
        self._process.kill()
        self._process.join(10)
        shutil.rmtree(self._folder, ignore_errors=True)


def _join_group(device: torch.device, folder: str, rank: int) -> None:
    # The ranks meet through a file, so there is no port to clash on, and they listen on loopback only.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(os.path.join(folder, "group"), 2)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=2)


def _follow(config: Config, plan: Plan, folder: str, pipe: Connection) -> None:
    # A signal to the whole group must leave the running step time to finish. This process goes with its parent.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    placement = replace(plan.placement, device=plan.machine.devices[1], rank=1)
    with torch.inference_mode():
        try:
            use_device(placement.device)
            model = open_policy(config.model_name, config.model_options).load(placement)
            storage = Storage(plan.footprint, placement, plan.pool_blocks)
        except Exception as error:
            pipe.send(one_line(error))
            return
        pipe.send(dict(model.identities))
        _join_group(placement.device, folder, rank=1)
        while True:
            arrays, request, blocks, filled = pipe.recv()
            try:
                model.step(arrays, request, storage.lease(blocks, filled, lambda _: nullcontext()))
            except CompileError:
                time.sleep(120)  # the runner is likely to fail alike, and then replaces this process with an eager one
                raise


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
