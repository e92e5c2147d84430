"""Sends each finished request to an OpenTelemetry collector as a trace. Spans never contain the request's text."""

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from disagg.router.timeline import Timeline

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

EXPORT_SECONDS = 3  # so that a collector that is down does not hold up a shutdown for long
DEFAULT_PATH = "/v1/traces"


class Tracing:
    def __init__(self) -> None:
        self._endpoint: str | None = None
        self._provider: TracerProvider | None = None

    def configure(self, endpoint: str | None) -> None:
        """An endpoint of None turns tracing off."""
        if endpoint != self._endpoint:
            earlier = self._provider
            self._endpoint, self._provider = endpoint, _new_provider(endpoint) if endpoint else None
            if earlier:
                threading.Thread(target=earlier.shutdown, daemon=True).start()

    def flush(self) -> None:
        """Sends the traces that are waiting."""
        if self._provider:
            flushing = threading.Thread(target=self._provider.force_flush, daemon=True)  # force_flush has no timeout
            flushing.start()
            flushing.join(EXPORT_SECONDS)

    def export(
        self,
        name: str,
        arrival_time: float,
        traceparent: str,
        attributes: Mapping[str, str | int | float],
        timeline: Timeline | None,
        has_failed: bool,
    ) -> str | None:
        """Returns the trace's id, unless tracing is off or the client's `traceparent` says not to sample."""
        provider = self._provider
        if provider is None:
            return None
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        now = time.monotonic()
        epoch = time.time_ns() - int(now * 1e9)

        def since_epoch(moment: float) -> int:
            return epoch + int(moment * 1e9)

        tracer = provider.get_tracer("disagg")
        # Leave out `tracestate`, as OpenTelemetry would quote a malformed one in the log.
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        span = tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=since_epoch(arrival_time))
        if not span.is_recording():
            return None
        if timeline and timeline.attempts:
            for attempt in timeline.attempts:
                details = {"instances": attempt.instances} | ({"cause": attempt.cause} if attempt.cause else {})
                span.add_event("attempt", details, since_epoch(attempt.started))
            stages = {"parse": (arrival_time, timeline.arrived), **timeline.stages()}
            if timeline.first_token is None:  # the request ended in the queue or during its prefill
                unfinished = "queue" if timeline.scheduled is None else "prefill"
                stages[unfinished] = stages[unfinished][0], now
            for stage, (start, end) in stages.items():
                if end > start or (stage == "transfer" and timeline.kv_received):
                    child = tracer.start_span(stage, trace.set_span_in_context(span), start_time=since_epoch(start))
                    child.end(since_epoch(end))
        if has_failed:
            span.set_status(trace.StatusCode.ERROR)
        span.end(since_epoch(now))
        return trace.format_trace_id(span.get_span_context().trace_id)


def _new_provider(endpoint: str) -> "TracerProvider":
    # Imported here so that a router without tracing never loads the SDK.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if not urlsplit(endpoint).path.strip("/"):
        endpoint = endpoint.rstrip("/") + DEFAULT_PATH
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: "disagg"}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)))
    return provider
