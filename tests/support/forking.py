"""The real command in a process of its own, forked from one that has done the imports, which take seconds."""

import gc
import multiprocessing
import os
import signal
import subprocess
import textwrap
from contextlib import suppress

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["dreamserve.bench.suite", "dreamserve_dreamzero.built_in", "tests.support.hashing"])


def _run(arguments, stdout, stderr, prelude):
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    gc.freeze()
    exec(textwrap.dedent(prelude), {})
    from dreamserve.cli import main

    main(arguments)


class ForkedCommand:
    """With Popen's methods. `prelude` is Python to run first, to inject a fault."""

    def __init__(self, arguments, stdout, stderr, prelude=""):
        self._process = _FORKS.Process(target=_run, args=([*map(str, arguments)], stdout, stderr, prelude))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("dreamserve", timeout)
        return self.poll()

    def send_signal(self, number):
        if self._process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
