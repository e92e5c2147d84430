"""A scripted OpenAI server on loopback, and the `disagg` command run in this process."""

import json
import ssl
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from launcher import api_client
from launcher.cli import main


@pytest.fixture
def disagg(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api_client, "COUNTER_LAG", 0.2)  # the built-in engine reports after each step
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["disagg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        report = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, json=report)

    return run


@contextmanager
def fake_server(complete=None, pages=None, tls=None, redirect=None):
    """`complete(body)` and the functions in `pages` return JSON, bytes, a list of events, or (status, JSON)."""
    seen = []
    authorizations = []
    pages = {"/v1/models": lambda: {"data": [{"id": "fake"}]}} | (pages or {})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(pages.get(self.path, lambda: (404, {}))())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(SimpleNamespace(path=self.path, body=body, headers=self.headers))
            with suppress(ConnectionError):  # the client may have been interrupted
                self.reply(complete(body))

        def reply(self, content):
            code, content = content if isinstance(content, tuple) else (200, content)
            authorizations.append(self.headers["Authorization"])
            self.send_response(307 if redirect else code)
            if redirect:
                self.send_header("Location", redirect)
            self.end_headers()
            if isinstance(content, list):
                content = "".join(f"data: {json.dumps(event)}\n\n" for event in content).encode()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:  # a certificate and its key
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=url, seen=seen, authorizations=authorizations)
        finally:
            server.shutdown()
