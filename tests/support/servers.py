"""Real servers on loopback: in a thread, where a test can inject faults, or as the real command."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dreamserve.config import load_config
from dreamserve.families import open_model
from dreamserve.launch import make_backend
from dreamserve.server.lifecycle import Server
from dreamserve.server.listener import reserve_port
from dreamserve.server.service import Service
from tests.support.robots import PATIENCE, Robot

COMMAND = [sys.executable, "-m", "dreamserve"]


def wait_for(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def make_config(model, **settings):
    """From values as they would be typed after the flags."""
    typed = {name: value if isinstance(value, list) else str(value) for name, value in settings.items()}
    return load_config({"model": str(model), "port": "0", "device": "cpu"} | typed)


class Running:
    """A server, as a test reaches it."""

    def __init__(self, url, key=None):
        self.url, self.key, self.robots = url, key, ExitStack()
        self.http_url = url.replace("ws", "http", 1)

    def robot(self, path="", **options):
        if self.key:
            options.setdefault("additional_headers", {"Authorization": f"Api-Key {self.key}"})
        return self.robots.enter_context(Robot(self.url + path, **options))

    def http(self, path, method="GET", headers=None):
        """The status code and the body."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        request = urllib.request.Request(self.http_url + path, method=method, headers=headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def json(self, path, method="GET"):
        code, body = self.http(path, method)
        assert code == 200, body
        return json.loads(body)

    def status(self):
        return self.json("/v1/status")

    def blocks_held(self):
        pool = self.status()["pool"]
        return pool["blocks_total"] - pool["blocks_free"]

    def hang_up(self, robot):
        """Close a robot's socket, and wait until the server has seen it."""
        before = self.status()["connections"]
        robot.close()
        wait_for(lambda: self.status()["connections"] < before)


@contextmanager
def serving(model, *, wait=True, patience=PATIENCE, **settings):
    """A server in a thread of this process. `.service` is its inside."""
    config = make_config(model, **settings)
    opened = open_model(config)
    service = Service(config, opened, make_backend(config, opened))
    service.keep_revisions()
    server = Server(service, reserve_port(config))
    running = Running(server.url, config.api_key)
    running.service, running.server = service, server
    with server.in_background() as running.thread, running.robots:
        if wait:
            wait_for(lambda: service.backend.ready.done() or service.backend.failed.done(), patience)
            assert service.backend.problem() is None, service.backend.problem()
        yield running


@contextmanager
def serve_process(*arguments, command=COMMAND, wait=True, **popen):
    """`dreamserve serve` as its own process. `.process` is that process, and `.log()` what it has printed."""
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder) / "log", "w") as output:
        full = [*command, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(full, stdout=output, stderr=output, **popen)

        def announced():
            found = re.search(r"robots connect to (\S+)," if wait else r"listening on (ws\S+);", log.read_text())
            assert found or process.poll() is None, log.read_text()
            return found

        try:
            running = Running(wait_for(announced, 600)[1])
            running.process, running.log = process, log.read_text
            with running.robots:
                yield running
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def run_command(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)


class Gate:
    """Holds the model's steps after their work is done, and can make one fail or alter its outcome."""

    def __init__(self, running):
        self._model = running.service.backend.runner.model
        self._step, self._model.step = self._model.step, self._gated
        self.entered, self._open = threading.Event(), threading.Event()
        self._open.set()
        self.fault = None  # called once, with the outcome
        self.leases = []

    def close(self):
        self.entered.clear()
        self._open.clear()

    def open(self):
        self._open.set()

    def hold(self, robot, request):
        """Send a request, and return once its step is being held."""
        self.close()
        robot.send(request)
        assert self.entered.wait(PATIENCE)

    def _gated(self, journal, request, lease):
        self.leases.append(lease.blocks)
        outcome = self._step(journal, request, lease)
        self.entered.set()
        assert self._open.wait(PATIENCE)
        fault, self.fault = self.fault, None
        return fault(outcome) if fault else outcome
