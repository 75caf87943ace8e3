"""What replies have in any dialect."""

from typing import Any, Protocol

from dreamserve.protocol.step import StepResult


class ReplyForm(Protocol):
    """What a request shows of the reply that its client can read. A reset has no result."""

    def as_map(self, result: StepResult | None) -> dict[str, Any]: ...

    def pack(self, result: StepResult | None, previous_ms: float | None) -> bytes | str:
        """`previous_ms` is what the connection's last request took in all."""


def session_map(result: StepResult) -> dict[str, Any]:
    return {
        "id": result.session_id,
        "step": result.journal.step,
        "context_frames": result.context_frames,
        "history": result.history,
    }
