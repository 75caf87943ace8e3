"""Runs a test in a network namespace of its own. Ray probes outside addresses as it starts, and must reach none.

python -m tests.support.namespace COMMAND...    runs any command in one
"""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
import tempfile

import pytest

from tests.support.episodes import ROOT

_INSIDE = "DREAMSERVE_TEST_NAMESPACE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def unshare_command():
    """With a process namespace too, so that whatever a test leaves running ends with it. None if none can be made."""
    for user in ([], ["--map-root-user"]):
        command = ["unshare", *user, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        try:
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


def enter_loopback():
    """Inside a fresh namespace: check that it is one, and bring its only interface up."""
    with socket.socket() as handle:
        flags = struct.unpack("16sH14x", fcntl.ioctl(handle, _SIOCSIFFLAGS - 1, struct.pack("16sH14x", b"lo", 0)))[1]
        assert not flags & _IFF_UP, "this is not a fresh network namespace"
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _IFF_UP))


def run_check_in_namespace(module, measure):
    """As a check's `main`: starts `module` again in a namespace, and there calls `measure` with a scratch folder."""
    if sys.argv[1:2] == ["inside"]:
        enter_loopback()
        with tempfile.TemporaryDirectory() as folder:
            return measure(folder)
    unshare = unshare_command() or sys.exit("this check needs a network namespace, and none can be made here")
    sys.exit(subprocess.run([*unshare, sys.executable, "-m", module, "inside", *sys.argv[1:]]).returncode)


def in_namespace(test):
    """Its fixtures are made outside as well as inside, so none of them may start Ray."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        if os.environ.get(_INSIDE):
            enter_loopback()
            return test(**fixtures)
        if (unshare := unshare_command()) is None:
            pytest.skip("no network namespace can be made here")
        node = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        # The shell stays as process 1, to reap what the test kills.
        command = [*unshare, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "pytest", "-q", "-m", "", node]
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | {_INSIDE: "1"}, capture_output=True, text=True, timeout=900
        )
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr

    return wrapper


if __name__ == "__main__":
    sys.exit(run_check_in_namespace(__spec__.name, lambda _: subprocess.run(sys.argv[2:]).returncode))
