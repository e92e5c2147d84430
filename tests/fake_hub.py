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
        if self.path.startswith("/api/") and hub.can_list:
            revision = self.path.partition("?")[0].partition("/revision/")[2] or "main"
            files = hub.commits.get(hub.branches.get(revision, revision), {})
            listing = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = json.dumps({"id": "org/model", "siblings": listing}).encode()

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
        self.can_list, self.explains_404, self.serves_ranges = True, True, True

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
