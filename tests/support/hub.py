"""A stand-in for the Hugging Face hub, on loopback, that holds one repository: owner/model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.robots import PATIENCE

NAME = "owner/model"


def hub_environment(port, home):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs = {}, {}
        self.downloads = []  # the files that were fetched whole
        self.failures = []  # status codes for the next reads of a header
        self.refusals = []  # a status and headers, for the next requests of any kind
        self.stalled = threading.Event()  # set once the download of `stall` is half done
        self.stall, self.resume = None, threading.Event()

    def push(self, folder, **changes):
        """Commit a folder to main, and return the commit."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.refs["main"] = str(len(self.commits) + 1) * 40
        self.commits[commit] = files | changes
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, asked = self.server, re.fullmatch(rf"/{NAME}/resolve/([^/]+)/(.+)", self.path)
        if hub.refusals:
            return self.answer(*hub.refusals.pop(0))
        if api := re.match(rf"/api/(?:models/)?{NAME}/(revision|tree)/(\w+)", self.path):
            commit = hub.refs.get(api[2], api[2])
            files = [{"type": "file", "path": k, "size": len(v), "oid": k} for k, v in hub.commits[commit].items()]
            return self.answer(200, {}, json.dumps(files if api[1] == "tree" else {"id": NAME, "sha": commit}).encode())
        if not asked:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, file = hub.refs.get(asked[1], asked[1]), asked[2]
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (content := hub.commits[commit].get(file)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            if hub.failures:
                return self.answer(hub.failures.pop(0), {})
            return self.answer(206, headers, content[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(file)
        self.answer(200, headers, content, stall=self.command == "GET" and file == hub.stall)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b"", stall=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if stall:
            self.wfile.write(content[: len(content) // 2])
            self.server.stalled.set()
            self.server.resume.wait(PATIENCE)
        elif self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            hub.shutdown()
