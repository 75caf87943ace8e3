"""The one way to run a step. The socket, `dreamserve.load`, the benchmark and the tests all call it."""

import asyncio
import logging
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.errors import Dropped, StartupError, StepError
from dreamserve.loading.families import OpenedModel
from dreamserve.policy import Adapter
from dreamserve.protocol.step import PRIORITIES, Chunk, Journal, Step
from dreamserve.recording.recorder import Recorder
from dreamserve.sessions.owner import SessionOwner
from dreamserve.sessions.sessions import Sessions
from dreamserve.sessions.store import open_store
from dreamserve.sessions.table import SessionTable
from dreamserve.video import encode_mp4

log = logging.getLogger(__name__)

VERSION = version("dreamserve")


class Engine:
    """`step`, `drain`, `stats` and `sessions` belong to one event loop."""

    def __init__(self, config: Config, model: OpenedModel, backend: Backend, port: int | None = None) -> None:
        """`port` is that of its server, if it has one."""
        self.config, self.model, self.policy, self.backend = config, model, model.policy, backend
        self.store = open_store(config, port)
        try:
            self.recorder = Recorder(config.record, config.record_budget, config.model_name) if config.record else None
        except StartupError:
            if self.store:
                self.store.close()
            raise
        self.sessions = Sessions(
            SessionTable(config.max_sessions, config.max_journal_bytes, self.store, backend.release)
        )
        self._loading_ended: Future[None] = Future()  # in success, in failure or by a stop
        for outcome in (backend.ready, backend.failed):
            outcome.add_done_callback(self._end_loading)

    async def step(self, owner: SessionOwner, step: Step) -> Chunk:
        """After Refusal, StepError, Dropped (the owner has gone) or a cancellation, no journal has changed."""
        await self._wait_until_loaded(owner)
        identity = self.backend.ready.result()[step.request.adapter]
        chunk = await self.sessions.step(owner, step, identity, partial(self._run, owner))
        if self.recorder and chunk.step.message and (chunk.ran or not chunk.journal.step):  # or what opens an episode
            self.recorder.add(chunk, owner.address)
        return chunk

    def stats(self) -> dict[str, Any]:
        backend, table, policy = self.backend.stats(), self.sessions.table, self.policy
        waiting = self.backend.waiting()
        stats: dict[str, Any] = {
            "version": VERSION,
            "problem": self.backend.problem(),
            "model": {
                "name": self.config.model_name,
                "revision": self.model.commit,
                "trained": policy.trained,
                "noise": self.config.noise,
                "identity": self._identity(None),
            },
            "runtime": backend.runtime,
            "history": {None: "auto", True: "on", False: "off"}[self.config.history],
            "robot": policy.robots[None].describe(),
            "adapters": {
                name: {"identity": self._identity(name), "path": f"/adapters/{name}", "robot": robot.describe()}
                for name, robot in policy.robots.items()
                if name
            },
            "recipe": {name: {"default": p.default, "expected": p.expected} for name, p in policy.recipe.items()},
            "pool": {
                "blocks_total": sum(pool.total for pool in backend.pools),
                "blocks_free": sum(pool.free for pool in backend.pools),
                "block_bytes": backend.block_bytes,
            },
            "sessions": {"count": len(table.in_memory), "max": self.config.max_sessions},
            "journals": {
                "bytes": table.journal_bytes(),
                "budget_bytes": table.budget,
                "evicted": table.evictions["--journal-budget"],
            },
            "queue": {"waiting": backend.queued, "running": backend.running},
            "waiting_by_priority": {priority: waiting[priority] for priority in PRIORITIES},
            "interruptions": self.backend.interruptions,
            "steps": {name: self.sessions.counts[name] for name in ("new", "kept", "rebuilt", "lost", "retried")},
            "evictions": {"capacity": backend.evictions, "count": table.evictions["--max-sessions"]},
            "state_dir": self.store.status() if self.store else None,
            "recording": self.recorder.status() if self.recorder else None,
        }
        return stats if backend.replicas is None else stats | {"replicas": backend.replicas}

    def start(self, keep_revision: bool = True) -> None:
        """Returns at once, and steps wait for the model. Once that has passed its warm-up, its commits are kept."""
        if not self.policy.trained:
            holds = any(field.state_key for field in self.policy.robots[None].actions)
            does = (
                "ignores the task and holds the pose" if holds else "answers with noise, which no real arm should run"
            )
            log.warning("%s is UNTRAINED: it %s. Name a checkpoint to do more.", self.config.model_name, does)
        if keep_revision:
            self.backend.ready.add_done_callback(lambda _: self.model.downloads.keep())
        self.backend.start()

    def wait_until_ready(self) -> None:
        """From a thread other than the event loop's."""
        self.backend.wait_for(self.backend.ready)

    def drain(self) -> None:
        """Drop the steps that are waiting, and accept no more. Those that are running go on."""
        self.backend.drain()
        self._end_loading()

    def close(self, wait: bool = True) -> None:
        """Frees the folders and the threads, and with `wait` the device too, once its running step has ended."""
        self.backend.stop()
        if wait:
            self.backend.join()
        if self.store:
            self.store.close(self.sessions.table.unsaved())
        for part in (self.recorder, self.policy):
            if part:
                part.close()

    async def _wait_until_loaded(self, owner: SessionOwner) -> None:
        """Requests wake in their order of arrival, or an abandoned one would count as the retry of its successor."""
        if not self._loading_ended.done():
            loaded: Future[None] = Future()  # of its own, since the owner may cancel it
            self._loading_ended.add_done_callback(lambda _: _settle(loaded))
            await owner.wait_for(loaded)
        if not self.backend.ready.done():
            raise StepError(self.backend.failed.result()) if self.backend.failed.done() else Dropped

    async def _run(self, owner: SessionOwner, journal: Journal, step: Step) -> Chunk:
        running = self.backend.run(journal, step.request, step.priority)
        try:
            chunk = await owner.wait_for(running)
        except asyncio.CancelledError:  # a step that has started goes on, and nobody wants the blocks that it leaves
            running.add_done_callback(lambda _: self.backend.release(journal.episode))
            raise
        if step.return_video and chunk.frames is not None:
            return replace(chunk, video=await asyncio.to_thread(encode_mp4, chunk.frames, step.robot.chunk_seconds))
        return chunk

    def _end_loading(self, _: object = None) -> None:
        _settle(self._loading_ended)

    def _identity(self, adapter: Adapter) -> str | None:
        return self.backend.ready.result()[adapter] if self.backend.ready.done() else None


def _settle(future: Future[None]) -> None:
    with suppress(InvalidStateError):  # settled or cancelled already
        future.set_result(None)
