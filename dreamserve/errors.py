"""Errors whose message is written for the user, and shown without a traceback."""


class StartupError(Exception):
    """A command cannot start. The message names the cause and, where there is one, the remedy."""


class Refusal(Exception):
    """A request is not served, and nothing has changed. `cause` is a fixed word, fit for a metric's label."""

    def __init__(self, message: str, cause: str = "request") -> None:
        super().__init__(message)
        self.cause = cause


class StepError(Exception):
    """A step failed. Its session's journal is unchanged, and the server goes on."""


class Dropped(Exception):
    """A step did not run, because its connection closed or the server is stopping."""


class DeviceLost(Exception):
    """The device can serve no further step."""


class CompileError(Exception):
    """Compilation failed, and the model has gone back to eager mode."""


def one_line(error: BaseException) -> str:
    """Another library's error as its type and the start of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
