"""Ends the process."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn


def exit_now(status: int) -> NoReturn:
    """At once: a worker that is loading, or hung on its device, would block or crash the interpreter's clean-up."""
    if discard := getattr(
        sys.modules.get("dreamserve.loading.hub"), "discard_own_partial_files", None
    ):  # if it was imported
        discard()
    with suppress(OSError):  # the terminal has gone
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def on_stop(handler: Callable[[int, Any], object]) -> None:
    """For Ctrl-C, a supervisor's stop, and a terminal that closes, unless `nohup` has asked to ignore that."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)
