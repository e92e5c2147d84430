"""What is left of a request when it has ended: one line in the log, and its share of the metrics."""

import logging
import time
import traceback
from dataclasses import dataclass

from disagg.router.errors import ApiError
from disagg.router.metrics import RequestSummary, RouterMetrics

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx logs it


def private_logger(name: str) -> logging.Logger:
    """A logger that gives an exception's type and place, but not its message, which may quote a key or a prompt."""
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
    """What the log says of a request. It never has any of the client's text."""

    request_id: str
    arrival_time: float
    summary: RequestSummary
    error: str | None = None
    trace_id: str | None = None

    def set_error(self, error: ApiError) -> None:
        self.error = error.code or error.type

    def close(self, method: str, metrics: RouterMetrics) -> None:
        summary = self.summary
        summary.total_seconds = time.monotonic() - self.arrival_time
        if summary.status == CLIENT_LEFT:
            summary.finish_reasons = [*summary.finish_reasons, "abort"]
        elif self.error and summary.status == 200:
            summary.finish_reasons = [*summary.finish_reasons, "error"]
        metrics.observe_request(summary)

        fields = {
            "status": summary.status,
            "finish": ",".join(sorted(set(summary.finish_reasons))) or None,
            "error": self.error,
            "prompt_tokens": summary.prompt_tokens,
            "cached_tokens": summary.cached_tokens,
            "output_tokens": summary.output_tokens,
            "queue_ms": _milliseconds(summary.queue_seconds),
            "first_token_ms": _milliseconds(summary.first_token_seconds),
            "total_ms": _milliseconds(summary.total_seconds),
            "tenant": summary.tenant or None,
            "system_fingerprint": summary.fingerprint,
            "trace_id": self.trace_id,
        }
        known = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        log.info("request %s: %s %s %s", self.request_id, method, summary.route, known)


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 1)
