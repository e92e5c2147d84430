"""Sends one streamed request, and notes when its tokens came."""

import time
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise

from launcher.measuring.client import Client, Json, RequestFailed

TIMINGS = {"X-Disagg-Timings": "1"}


@dataclass
class Trace:
    sent: float  # on time.perf_counter's clock
    arrivals: list[float] = field(default_factory=list)  # of each chunk of tokens, in seconds after `sent`
    seconds: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    error: str | None = None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def mean_gap(self) -> float:
        """By token, since a chunk may hold several."""
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.output_tokens - 1)


async def send(client: Client, body: Json) -> Trace:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    trace, finish = Trace(time.perf_counter()), None
    try:
        async with aclosing(client.stream(path, body, TIMINGS)) as chunks:
            async for chunk in chunks:
                finish = _record(trace, chunk) or finish
        if finish in (None, "abort", "error"):
            trace.error = f"the stream ended with finish_reason {finish}" if finish else "the stream ended unfinished"
    except RequestFailed as error:
        trace.error = str(error)
    except (TypeError, ValueError, AttributeError):
        trace.error = "a chunk is not in OpenAI's format"
    trace.seconds = time.perf_counter() - trace.sent
    trace.output_tokens = trace.output_tokens or len(trace.arrivals)  # not every server reports usage
    if not (trace.arrivals or trace.error):
        trace.arrivals.append(trace.seconds)  # its tokens had no text
    return trace


def _record(trace: Trace, chunk: Json) -> str | None:
    """Returns the finish reason, if the chunk has it."""
    if usage := chunk.get("usage"):
        trace.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        trace.output_tokens = int(usage.get("completion_tokens") or 0)
    timings = chunk.get("timings") or {}
    if "transfer_ms" in timings:  # other servers have other timings
        trace.stages_ms = {name.removesuffix("_ms"): float(ms) for name, ms in timings.items() if ms is not None}
    for choice in chunk.get("choices") or ():
        delta, ids = choice.get("delta") or {}, choice.get("token_ids") or []
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if text or ids:
            trace.arrivals.append(time.perf_counter() - trace.sent)
            trace.text += text or ""
            trace.token_ids += ids
        if reason := choice.get("finish_reason"):
            return str(reason)
    return None
