"""From traces to figures. Failed requests are counted, take up time, and add to no latency or throughput."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy

from launcher.bench.measurement import Measurement
from launcher.bench.options import BenchOptions
from launcher.bench.trace import Trace

STAGES = ("queue", "prefill", "transfer", "decode")


def latencies_ms(traces: Sequence[Trace]) -> dict[str, list[float]]:
    seconds = {
        "first_token": [trace.arrivals[0] for trace in traces],
        "second_token": [trace.arrivals[1] for trace in traces if len(trace.arrivals) > 1],
        "gap": [gap for trace in traces for gap in trace.gaps],
        "end_to_end": [trace.seconds for trace in traces],
    }
    return {name: [1e3 * each for each in values] for name, values in seconds.items()}


def summarize(result: Measurement, options: BenchOptions) -> dict[str, Any]:
    traces, succeeded = result.traces, result.succeeded
    start = min((trace.sent for trace in traces), default=0.0)
    seconds = max((trace.sent + trace.seconds for trace in traces), default=0.0) - start
    good = sum(_within_limits(trace, options) for trace in succeeded)
    stages = {stage: [trace.stages_ms[stage] for trace in succeeded if stage in trace.stages_ms] for stage in STAGES}

    def per_second(count: int) -> float:
        return round(count / seconds, 3) if seconds else 0.0

    return {
        "name": result.name,
        "error": result.error,
        "requests": len(traces),
        "succeeded": len(succeeded),
        "failed": len(traces) - len(succeeded),
        "errors": dict(Counter(trace.error for trace in traces if trace.error).most_common()),
        "warm_up_errors": dict(Counter(trace.error for trace in result.warm_up if trace.error)),
        "seconds": round(seconds, 3),
        "requests_per_s": per_second(len(succeeded)),
        "prompt_tokens_per_s": per_second(sum(trace.prompt_tokens for trace in succeeded)),
        "output_tokens_per_s": per_second(sum(trace.output_tokens for trace in succeeded)),
        "goodput": {"requests": good, "requests_per_s": per_second(good)} if options.has_limits else None,
        **{f"{name}_ms": _spread(values) for name, values in latencies_ms(succeeded).items()},
        "stages_ms": {stage: _spread(values) for stage, values in stages.items() if values},
        "counters": result.counters,
        "traces": [_row(trace, start) for trace in sorted(traces, key=lambda trace: trace.sent)],
    }


def _within_limits(trace: Trace, options: BenchOptions) -> bool:
    limits = (
        (trace.arrivals[0], options.max_first_token_ms),
        (trace.mean_gap, options.max_gap_ms),
        (trace.seconds, options.max_end_to_end_ms),
    )
    return all(limit is None or 1e3 * seconds <= limit for seconds, limit in limits)


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    figures = (numpy.mean(values), *numpy.percentile(values, (50, 90, 99, 100)))
    return {
        name: round(float(each), 3) for name, each in zip(("mean", "p50", "p90", "p99", "max"), figures, strict=True)
    }


def _row(trace: Trace, start: float) -> dict[str, Any]:
    return {
        "sent_s": round(trace.sent - start, 6),
        "prompt_tokens": trace.prompt_tokens,
        "output_tokens": trace.output_tokens,
        "first_token_ms": round(1e3 * trace.arrivals[0], 3) if trace.arrivals else None,
        "mean_gap_ms": round(1e3 * trace.mean_gap, 3) if trace.arrivals else None,
        "end_to_end_ms": round(1e3 * trace.seconds, 3),
        "stages_ms": trace.stages_ms,
        "error": trace.error,
    }
