"""Records each request when it ends: one log line, the metrics, and a trace."""

import logging
import time
import traceback
from dataclasses import dataclass, field
from urllib.parse import quote

from disagg.router.errors import ApiError
from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.timeline import Timeline
from disagg.router.tracing import Tracing

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx logs it
MAX_INSTANCES_LOGGED = 8
# Fields that have a standard OpenTelemetry name. In a span, all other fields get the prefix "disagg.".
SPAN_ATTRIBUTES = {
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


def private_logger(name: str) -> logging.Logger:
    """A logger that prints an exception's type and traceback but not its message, which may quote a key or prompt."""
    logger = logging.getLogger(name)
    logger.addFilter(_without_exception_message)
    return logger


def _without_exception_message(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info = None
        record.exc_text = "".join([*traceback.format_tb(error.__traceback__), type(error).__qualname__])
    return True


@dataclass
class RequestRecord:
    """The data for a request's log line. It never contains the client's text."""

    request_id: str
    arrival_time: float
    summary: RequestSummary
    error: str | None = None
    trace_headers: dict[str, str] = field(default_factory=dict)  # the client's W3C trace context

    def set_error(self, error: ApiError) -> None:
        self.error = error.code or error.type

    def close(self, method: str, metrics: RouterMetrics, tracing: Tracing) -> None:
        summary = self.summary
        summary.total_seconds = time.monotonic() - self.arrival_time
        if summary.status == CLIENT_LEFT:
            summary.finish_reasons = [*summary.finish_reasons, "abort"]
        elif self.error and summary.status == 200:
            summary.finish_reasons = [*summary.finish_reasons, "error"]
        metrics.observe_request(summary)

        fields: dict[str, str | float | None] = {
            "status": summary.status,
            "finish": ",".join(sorted(set(summary.finish_reasons))) or None,
            "error": self.error,
            "prompt_tokens": summary.prompt_tokens,
            "cached_tokens": summary.cached_tokens,
            "output_tokens": summary.output_tokens,
            "queue_ms": _milliseconds(summary.queue_seconds),
            "first_token_ms": _milliseconds(summary.first_token_seconds),
            "total_ms": _milliseconds(summary.total_seconds),
            **_describe_choices(summary.timelines),
            "tenant": summary.tenant or None,
            "adapter": quote(summary.adapter) or None,  # a name may have spaces
            "system_fingerprint": summary.fingerprint,
        }
        known = {name: value for name, value in fields.items() if value is not None}
        attributes = {SPAN_ATTRIBUTES.get(name, f"disagg.{name}"): value for name, value in known.items()}
        traceparent = self.trace_headers.get("traceparent", "")
        trace_id = tracing.export(
            f"{method} {summary.route}",
            self.arrival_time,
            traceparent,
            attributes | {"gen_ai.request.id": self.request_id},
            summary.timelines[0] if summary.timelines else None,
            has_failed=summary.status >= 500 or "error" in summary.finish_reasons,
        )
        if traceparent and not trace_id:
            trace_id = traceparent.split("-")[1]
        if trace_id:
            known["trace_id"] = trace_id
        line = " ".join(f"{name}={value}" for name, value in known.items())
        log.info("request %s: %s %s %s", self.request_id, method, summary.route, line)


def _describe_choices(timelines: list[Timeline]) -> dict[str, str | float | None]:
    attempts = [attempt for timeline in timelines for attempt in timeline.attempts]
    if not attempts:
        return {}
    instances = list(dict.fromkeys(attempt.instances for attempt in attempts))
    gaps = [timeline.worst_gap for timeline in timelines if timeline.worst_gap is not None]
    transfers = [timeline.stage_durations()["transfer_ms"] for timeline in timelines if timeline.kv_received]
    return {
        "transfer_ms": round(max(transfers), 1) if transfers else None,
        "worst_gap_ms": _milliseconds(max(gaps, default=None)),
        "instances": ",".join(instances[:MAX_INSTANCES_LOGGED]),
        "retries": sum(attempt.cause is not None for attempt in attempts),
    }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 1)
