"""What the socket and the routes share."""

import asyncio
import time
from collections import Counter, deque
from importlib.metadata import version
from typing import Any

from dreamserve.config import Config
from dreamserve.engine.backend import Backend
from dreamserve.families import OpenedModel
from dreamserve.policy import Adapter
from dreamserve.recording.recorder import Recorder
from dreamserve.server.metrics import Metrics
from dreamserve.sessions.sessions import Sessions
from dreamserve.sessions.store import SessionStore
from dreamserve.sessions.table import Session
from dreamserve.step import Reply

VERSION = version("dreamserve")


class Service:
    def __init__(self, config: Config, model: OpenedModel, backend: Backend) -> None:
        self.config, self.policy, self.backend, self._model = config, model.policy, backend, model
        self.store = SessionStore(config.state_dir, config.state_budget) if config.state_dir else None
        self.recorder = Recorder(config.record, config.record_budget, config.model_name) if config.record else None
        self.sessions = Sessions(backend, config.max_sessions, self.store)
        self.metrics = Metrics(self.status)
        self.refusals: Counter[str] = Counter()
        self.failed_steps = 0
        self.recent_steps: deque[dict[str, Any]] = deque(maxlen=240)
        self.connections = 0
        self.answering = 0  # requests between their arrival and their reply
        self.loading_ended = asyncio.Event()  # in success, failure or a stop; wakes requests in their order of arrival

    def keep_revisions(self) -> None:
        """Once the model has passed its warm-up, later starts serve the same commits."""
        self.backend.ready.add_done_callback(lambda _: self._model.downloads.keep())

    def observe(self, reply: Reply, history: str, seconds: float) -> None:
        self.metrics.observe(reply, seconds)
        milliseconds = {"infer_ms": reply.seconds, "queue_ms": reply.queue_seconds, "total_ms": seconds}
        self.recent_steps.append(
            {"at": time.time(), "history": history} | {k: 1000 * s for k, s in milliseconds.items()}
        )

    def status(self) -> dict[str, Any]:
        load, counts, policy = self.backend.stats(), self.sessions.counts, self.policy
        status = {
            "version": VERSION,
            "problem": self.backend.problem(),
            "model": {
                "name": self.config.model_name,
                "revision": self._model.commit,
                "trained": policy.trained,
                "identity": self._identity(None),
            },
            "runtime": load.runtime,
            "robot": policy.robots[None].describe(),
            "adapters": {
                name: {"identity": self._identity(name), "path": f"/adapters/{name}", "robot": robot.describe()}
                for name, robot in policy.robots.items()
                if name
            },
            "recipe": {name: {"default": p.default, "expected": p.expected} for name, p in policy.recipe.items()},
            "pool": {
                "blocks_total": sum(pool.total for pool in load.pools),
                "blocks_free": sum(pool.free for pool in load.pools),
                "block_bytes": load.block_bytes,
            },
            "connections": self.connections,
            "sessions": {"count": len(self.sessions.table.sessions), "max": self.config.max_sessions},
            "queue": {"waiting": load.queued, "running": load.running},
            "steps": {name: counts[name] for name in ("new", "kept", "rebuilt", "lost", "retried")}
            | {"failed": self.failed_steps},
            "evictions": {"capacity": load.evictions, "count": counts["evicted"]},
            "refusals": dict(self.refusals),
            "state_dir": self.store.status() if self.store else None,
            "recording": self.recorder.status() if self.recorder else None,
        }
        return status if load.replicas is None else status | {"replicas": load.replicas}

    def describe_session(self, key: str, session: Session) -> dict[str, Any]:
        record = session.record
        return {
            "id": record.session_id,
            "named": session.named,
            "adapter": session.preview.adapter,
            "prompt": session.preview.prompt,
            "step": record.journal.step,
            "history": record.answer.history,
            "context_frames": record.answer.context_frames,
            "infer_ms": record.answer.infer_ms,
            "connected": key in self.sessions.table.owners,
            "busy": self.sessions.is_busy(key),
            "idle_seconds": time.monotonic() - session.used_at,
        }

    def close(self) -> None:
        self.backend.stop()
        for part in (self.recorder, self.store):
            if part:
                part.close()

    def _identity(self, adapter: Adapter) -> str | None:
        return self.backend.ready.result()[adapter] if self.backend.ready.done() else None
