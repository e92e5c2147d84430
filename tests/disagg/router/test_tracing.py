"""Why a request was slow: its log line, and its trace as a collector receives it."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.deployments import eventually
from tests.local_stack import events, local_stack, random_prompt

TRACE, PARENT = "a1" * 16, "b2" * 8


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append((self.path, body))
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def spans_of(collector):
    exports = [ExportTraceServiceRequest.FromString(body) for path, body in collector.bodies if path == "/v1/traces"]
    return [span for each in exports for span in each.resource_spans[0].scope_spans[0].spans]


def test_a_request_that_was_moved_shows_where_its_time_went(tiny, collector, caplog):
    caplog.set_level(logging.INFO)
    endpoint = {"otlp_traces_endpoint": f"http://127.0.0.1:{collector.server_port}"}
    with local_stack(tiny("llama"), {"prefill-0": {}, "decode-0": {}}, endpoint) as stack:
        stack.post(headers={"traceparent": f"00-{'c3' * 16}-{PARENT}-00"}, prompt="not sampled")
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a secret", "X-Request-Id": "slow"}
        reply = stack.post(headers=headers, prompt=random_prompt(40), max_tokens=1500, ignore_eos=True, stream=True)
        eventually(lambda: stack.total("kv_tokens_received") >= 40 and stack.total("running", "decode"))
        stack.stop("decode-0")
        stack.start("decode-1")
        assert list(events(reply))[-1]["choices"][0]["finish_reason"] == "length"
        eventually(lambda: any(span.name.startswith("POST") for span in spans_of(collector)))

    assert "secret" not in caplog.text
    [line] = [text for text in caplog.messages if text.startswith("request slow: POST")]
    fields = dict(field.split("=") for field in line.split()[4:])
    assert (fields["instances"], fields["retries"]) == ("prefill-0>decode-0,prefill-0>decode-1", "1")
    assert fields["trace_id"] == TRACE and float(fields["transfer_ms"]) >= 0

    *stages, root = spans_of(collector)
    assert (root.trace_id.hex(), root.parent_span_id.hex(), root.name) == (TRACE, PARENT, "POST /v1/completions")
    assert [span.name for span in stages] == ["parse", "queue", "prefill", "transfer", "decode"]
    assert all(span.parent_span_id == root.span_id for span in stages)
    times = [moment for span in stages for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert [root.start_time_unix_nano, *times, root.end_time_unix_nano] == sorted(
        [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    )
    _, retry = root.events
    assert {each.key: each.value.string_value for each in retry.attributes}["cause"] == "crash"
    mean_gap_ms = (times[-1] - times[-2]) / 1e6 / 1500
    assert float(fields["worst_gap_ms"]) > 10 * mean_gap_ms  # the wait for the new instance
