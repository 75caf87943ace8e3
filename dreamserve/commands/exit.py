"""Ends the process."""

import os
import sys
from typing import NoReturn


def exit_now(status: int) -> NoReturn:
    """At once: a worker that is loading, or hung on its device, would block or crash the interpreter's clean-up."""
    if discard := getattr(sys.modules.get("dreamserve.hub"), "discard_own_partial_files", None):  # if it was imported
        discard()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
