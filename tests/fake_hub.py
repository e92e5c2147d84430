"""A stand-in for the Hugging Face hub, on loopback. It has one model, whatever name is asked for."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        _, _, place = self.path.partition("/resolve/")
        revision, _, name = place.partition("/")
        commit = hub.branches.get(revision, revision)
        body = hub.commits.get(commit, {}).get(name)
        if "/tree/" in self.path and hub.can_list:
            files = hub.commits[hub.branches["main"]]
            body = json.dumps([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]).encode()

        status = 404 if body is None else 200
        if body and hub.serves_ranges and (wanted := self.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]

        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        if body is None and place and hub.explains_404:
            self.send_header("X-Error-Code", "EntryNotFound" if commit in hub.commits else "RevisionNotFound")
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class FakeHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.can_list, self.explains_404, self.serves_ranges = False, True, True

    def push(self, files, branch="main"):
        """Returns the commit."""
        commit = str(len(self.commits) + 1) * 40
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit


@contextmanager
def fake_hub():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
