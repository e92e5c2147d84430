"""TLS, logs without secrets, the weights' fingerprint, each version's limits, and the errors at shutdown."""

import logging
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest
import requests

from disagg.router.pool import VersionInfo
from tests.deployments import eventually
from tests.engine_double import double_stack
from tests.local_stack import events
from tests.tiny_models import VOCAB

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": dict(prompt="Hi", max_tokens=20_000),
    "/v1/chat/completions": dict(messages=MESSAGES, max_tokens=20_000),
    "/v1/responses": dict(input="Hi", max_output_tokens=20_000),
    "/v1/messages": dict(messages=MESSAGES, max_tokens=20_000),
}


def test_every_reply_and_its_log_line_name_the_weights(tiny, caplog):
    with double_stack(tiny("llama")) as stack, caplog.at_level(logging.INFO):
        for path, body in BODIES.items():
            short = {name: 20 if value == 20_000 else value for name, value in body.items()}
            assert stack.post(path, **short).json()["system_fingerprint"] == "abc"
            chunks = list(events(stack.post(path, **short, stream=True)))
            named = {"/v1/responses": [chunks[-1].get("response")], "/v1/messages": [chunks[0].get("message")]}
            assert {each["system_fingerprint"] for each in named.get(path, chunks)} == {"abc"}
        eventually(lambda: caplog.text.count("system_fingerprint=abc") == 8, 10)


def test_a_shutdown_ends_each_answer_with_an_error_in_its_apis_form(tiny):
    with double_stack(tiny("llama")) as stack, ThreadPoolExecutor() as pool:
        streams = {path: events(stack.post(path, **body, stream=True)) for path, body in BODIES.items()}
        wholes = [pool.submit(stack.post, path, **body) for path, body in BODIES.items()]
        eventually(lambda: stack.status()["active_requests"] == 8)
        assert stack.router.end_requests() == 8
        last = {path: list(stream)[-1] for path, stream in streams.items()}
        assert last["/v1/completions"]["error"]["code"] == "server_shutdown"
        assert last["/v1/chat/completions"]["error"]["code"] == "server_shutdown"
        assert (last["/v1/responses"]["type"], last["/v1/messages"]["type"]) == ("response.failed", "error")
        assert all(each.result().status_code == 503 and "shut down" in each.result().text for each in wholes)
        assert not stack.status()["active_requests"] and not stack.total("active_requests")


def test_each_version_has_its_own_context_length(tiny):
    with double_stack(tiny("llama")) as stack:
        old = VersionInfo(stack.router._settings, stack.folder, VOCAB)
        stack.router.configure({1: old, 2: replace(old, settings=replace(old.settings, max_model_len=1024))})
        stack.start("prefill-1", total_blocks=85)
        stack.members["prefill-1"] = replace(stack.members["prefill-1"], version=2, admits=False)
        stack.router.update(list(stack.members.values()))
        eventually(lambda: stack.total("total_blocks") % 2)
        assert stack.post(prompt=[5] * 4000).ok


@pytest.mark.parametrize(
    "request_after_line",
    [
        b"Authorization: Bearer SECRET\x01\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n" + b'{"prompt": "SECRET"}\r\n',
        b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n|" + b'"prompt": "SECRET"}\r\n',
        b"Content-Encoding: gzip\r\nContent-Length: 20\r\n\r\n" + b'{"prompt": "SECRET"}',
        b"X-Api-Key: SECRET" + b"x" * 9000 + b"\r\n\r\n",
    ],
    ids=["control character", "no chunk size", "no later chunk size", "not gzip", "long header"],
)
def test_a_malformed_request_leaves_nothing_of_itself_in_the_log(tiny, caplog, monkeypatch, request_after_line):
    monkeypatch.setattr("disagg.router.limits.UPLOAD_SECONDS", 0.5)
    with double_stack(tiny("llama"), []) as stack, caplog.at_level(logging.DEBUG):
        start, _, rest = request_after_line.partition(b"|")
        with socket.create_connection(("127.0.0.1", stack.port), timeout=30) as client:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: here\r\n" + start)
            if rest:
                eventually(lambda: stack.router._admission.tickets)
                client.sendall(rest)
            assert client.recv(12, socket.MSG_WAITALL)[9:] in (b"400", b"408")
    assert caplog.text and "SECRET" not in caplog.text


def make_certificate(folder):
    path = folder / f"{uuid.uuid4().hex}.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", path]
    subprocess.run(["openssl", "req", "-x509", *key, *subject, "-out", path], check=True, capture_output=True)
    return str(path)


def test_tls_serves_streams_and_large_bodies_and_takes_a_renewed_certificate(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("disagg.router.limits.MAX_HANDSHAKES", 4)
    old, new = make_certificate(tmp_path), make_certificate(tmp_path)
    with double_stack(tiny("llama"), ssl_certfile=old) as stack, ExitStack() as clients:

        def post(certificate, **body):
            url = f"https://127.0.0.1:{stack.port}/v1/completions"
            return requests.post(url, json=dict(prompt="Hi", **body), verify=certificate, timeout=60)

        silent = [clients.enter_context(socket.create_connection(("127.0.0.1", stack.port), 30)) for _ in range(8)]
        with suppress(ConnectionResetError):
            assert silent[0].recv(1) == b""
        assert len(list(events(post(old, stream=True, n=8, max_tokens=300, logprobs=20)))) == 8 * 300
        assert post(old, user="x" * (4 << 20)).ok
        with pytest.raises(requests.ConnectionError):
            stack.post(prompt="Hi")

        settings = replace(stack.router._settings, ssl_certfile=new)
        stack.router.configure({1: VersionInfo(settings, stack.folder, VOCAB)})
        assert post(new).ok
        with pytest.raises(requests.exceptions.SSLError):
            post(old)
