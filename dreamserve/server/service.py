"""What the socket and the routes share: the engine, and the server's own counts and page."""

import time
from collections import Counter, deque
from typing import Any

from dreamserve.engine.engine import Engine
from dreamserve.server.acceptor import Acceptor
from dreamserve.server.decoding import Decoder
from dreamserve.server.intake import Intake
from dreamserve.server.metrics import Metrics
from dreamserve.server.previews import Previews
from dreamserve.sessions.table import Session
from dreamserve.step import StepRequest, StepResult


class Service:
    def __init__(self, engine: Engine, acceptor: Acceptor) -> None:
        self.engine, self.acceptor = engine, acceptor
        replicas = engine.config.replicas or 1
        self.intake, self.decoder = Intake(replicas), Decoder(replicas, engine.config.max_sessions)
        self.previews = Previews(engine)
        self.metrics = Metrics(self.status)
        self.refusals: Counter[str] = Counter()
        self.failed_steps = 0
        self.recent_steps: deque[dict[str, Any]] = deque(maxlen=240)
        self.connections = 0
        self.answering = 0  # requests between their arrival and their reply

    def observe(self, request: StepRequest, result: StepResult, seconds: float) -> None:
        """A step that ran, and how long its request took in all."""
        self.metrics.observe(result, request.priority, seconds)
        timings = {"infer_ms": result.infer_ms, "queue_ms": result.queue_ms, "total_ms": 1000 * seconds}
        self.recent_steps.append({"at": time.time(), "history": result.history} | timings)

    def status(self) -> dict[str, Any]:
        stats = self.engine.stats()
        steps = stats["steps"] | {"failed": self.failed_steps}
        own = {"connections": self.connections, "messages": self.intake.status(), "refusals": dict(self.refusals)}
        return stats | own | {"steps": steps}

    def describe_session(self, key: str, session: Session) -> dict[str, Any]:
        result, sessions = session.saved.result, self.engine.sessions
        return {
            "id": result.session_id,
            "named": session.named,
            "adapter": session.adapter,
            "prompt": session.prompt,
            "step": result.journal.step,
            "history": result.history,
            "context_frames": result.context_frames,
            "infer_ms": result.infer_ms,
            "connected": sessions.is_connected(key),
            "busy": sessions.is_busy(key),
            "idle_seconds": time.monotonic() - session.used_at,
        }
