"""The ways in which robots talk. Each is a module beside this one, and a family's `Robot` names its own."""

from typing import Any, Protocol

from dreamserve.errors import StartupError
from dreamserve.policy import Policy
from dreamserve.protocol import lingbot, openpi
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.reply import ReplyForm
from dreamserve.protocol.step import ResetRequest, StepRequest
from dreamserve.protocol.step_request import Defaults
from dreamserve.robot import Robot


class Dialect(Protocol):
    def problem_with(self, defaults: Defaults) -> str | None:
        """A setting that this dialect cannot honour."""

    def handshake(self, robot: Robot) -> dict[str, Any]: ...

    def read_request(
        self, frame: bytes, policy: Policy, defaults: Defaults | None = None, effort: Effort | None = None
    ) -> tuple[StepRequest | ResetRequest, ReplyForm]:
        """Any bytes give a request or a Refusal."""

    def read_reset(self, frame: bytes) -> tuple[ResetRequest, ReplyForm] | None:
        """Quickly, for a message that only ends sessions."""


_DIALECTS: dict[tuple[str, bool], Dialect] = {("openpi", False): openpi, ("lingbot", True): lingbot}


def dialect_of(policy: Policy) -> Dialect:
    spoken = {(robot.dialect, robot.commits is not None) for robot in policy.robots.values()}
    if len(spoken) > 1 or not spoken <= _DIALECTS.keys():
        raise StartupError("a family's robots must share a dialect: 'openpi', or 'lingbot' and their `commits`")
    return _DIALECTS[spoken.pop()]
