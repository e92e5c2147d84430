"""Prometheus metrics: what the router measures itself, and the numbers of /status.

Those with a `model_name` label have vLLM's names, with `disagg_` for `vllm:`, wherever vLLM has such a metric.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from disagg.router.timeline import Timeline

MODEL_LABEL = "model_name"
TENANT_LABEL = "tenant"
SECONDS_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.05, 0.06, 0.08),
    *(0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 3.5, 5, 7.5, 10, 15, 20, 30, 45, 60, 120, 300, 600),
)
TOKEN_BUCKETS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
# These series start at 0, since rate() cannot see the event that creates a series.
GENERATION_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
COMMON_STATUSES = ("200", "400", "401", "429", "499", "500", "503")
FINISH_REASONS = ("stop", "length", "tool_calls", "abort", "error")
RETRY_CAUSES = ("crash", "transfer")
# The keys are fields of an instance in /status.
INSTANCE_GAUGES = {
    "total_blocks": "KV blocks.",
    "free_blocks": "KV blocks that are empty or can be evicted.",
    "running": "Sequences that have been admitted.",
    "waiting": "Sequences in the queue.",
    "queued_tokens": "Prompt tokens that it has yet to compute or to receive.",
    "staging_in_use": "Staging slots that hold a frame.",
    "ready": "1 if serving.",
}
INSTANCE_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache.",
    "preemptions": "Sequences that lost their KV blocks to others.",
    "prompt_tokens_from_host": "Cached prompt tokens that came back from host memory.",
    "draft_tokens": "Tokens that speculative decoding drafted.",
    "draft_tokens_accepted": "Drafted tokens that were right.",
    "tokens_recomputed": "Tokens computed again after preemption.",
    "kv_tokens_received": "Tokens whose KV came from another instance.",
    "kv_bytes_sent": "Bytes of KV frames sent.",
    "kv_bytes_received": "Bytes of KV frames received.",
    "non_finite_logits": "Sequences that ended because their logits were NaN or infinite.",
    "restarts": "Restarts of the instance.",
}


@dataclass
class RequestSummary:
    """One request that has ended, over all its choices. None is a figure that is not known."""

    route: str  # one of the router's own paths, never the client's text: each value makes a time series
    status: int
    finish_reasons: Sequence[str] = ()  # one for each choice
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None
    tenant: str = ""  # empty if the deployment has no keys, or the request had none of them
    fingerprint: str | None = None
    timelines: list[Timeline] = field(default_factory=list)  # one for each choice


class BucketCounts:
    """A histogram of plain counts, as prometheus_client's takes two locks and a linear search for every token."""

    def __init__(self, description: str, bounds: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        self._description = description
        self._bounds = bounds
        self._created = time.time()

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def family(self, name: str, labels: dict[str, str]) -> Metric:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        family = HistogramMetricFamily(name, self._description, labels=list(labels))
        family.add_metric(list(labels.values()), list(zip(bounds, accumulate(self.counts), strict=True)), self.sum)
        family.add_sample(f"{name}_created", labels, self._created)
        return family


class RouterMetrics(Collector):
    def __init__(self, get_status: Callable[[], dict[str, Any]]) -> None:
        self._get_status = get_status
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        self.requests = Counter("disagg_requests", "Requests, by HTTP status.", ["status"], registry=self.registry)
        self.retries = Counter("disagg_retries", "Requests moved, by cause.", ["cause"], registry=self.registry)
        for cause in RETRY_CAUSES:
            self.retries.labels(cause)
        self.request_seconds = BucketCounts("From a request to its last token.")
        self.transfer_seconds = BucketCounts("How long KV was still on its way after the first token.")
        self._first_token_seconds = BucketCounts("From a request to its first token.")
        self._token_gap_seconds = BucketCounts("Between a request's tokens.")
        self._queue_seconds = BucketCounts("From a request to the step that starts on its prompt.")
        self._prompt_tokens = BucketCounts("Prompt tokens of a request.", TOKEN_BUCKETS)
        self._output_tokens = BucketCounts("Generated tokens of a request.", TOKEN_BUCKETS)
        self._cached_tokens = 0
        self._responses = defaultdict(int, dict.fromkeys(product(GENERATION_ROUTES, COMMON_STATUSES), 0))
        self._finish_reasons = defaultdict(int, dict.fromkeys(FINISH_REASONS, 0))
        self._tenant_responses: defaultdict[tuple[str, str], int] = defaultdict(int)  # by tenant and status
        self._tenant_tokens: defaultdict[tuple[str, str], int] = defaultdict(int)  # by tenant and kind

    def observe_tokens(self, count: int, now: float, arrival_time: float, previous_token_time: float | None) -> None:
        """Takes tokens of one request that have come together."""
        gaps = self._token_gap_seconds
        if previous_token_time is None:
            self._first_token_seconds.observe(now - arrival_time)
        else:  # gaps.observe, without the call
            gaps.counts[bisect_left(SECONDS_BUCKETS, now - previous_token_time)] += 1
            gaps.sum += now - previous_token_time
        gaps.counts[0] += count - 1

    def observe_request(self, summary: RequestSummary) -> None:
        """The times to the first and the last token are not taken from here: each choice reports its own."""
        self._responses[summary.route, str(summary.status)] += 1
        for reason in summary.finish_reasons:
            self._finish_reasons[reason] += 1
        self._cached_tokens += summary.cached_tokens or 0
        if summary.prompt_tokens is not None:
            self._prompt_tokens.observe(summary.prompt_tokens)
        if summary.output_tokens is not None:
            self._output_tokens.observe(summary.output_tokens)
        if summary.queue_seconds is not None:
            self._queue_seconds.observe(summary.queue_seconds)
        if summary.tenant:
            self._tenant_responses[summary.tenant, str(summary.status)] += 1
            tokens = dict(prompt=summary.prompt_tokens, cached=summary.cached_tokens, generation=summary.output_tokens)
            for kind, count in tokens.items():
                self._tenant_tokens[summary.tenant, kind] += count or 0

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        yield from self._collect_deployment(status)
        yield from self._collect_model(status)
        yield from _collect_load(status)

    def _collect_deployment(self, status: dict[str, Any]) -> Iterator[Metric]:
        yield GaugeMetricFamily("disagg_active_requests", "Requests in the router.", status["active_requests"])
        yield self._first_token_seconds.family("disagg_first_token_seconds", {})
        yield self._token_gap_seconds.family("disagg_token_gap_seconds", {})
        yield self.request_seconds.family("disagg_request_seconds", {})
        yield self.transfer_seconds.family("disagg_transfer_seconds", {})

        instances = [instance | {"ready": instance["state"] == "ready"} for instance in status["instances"]]
        yield from _per_instance(GaugeMetricFamily, INSTANCE_GAUGES, instances)
        yield from _per_instance(CounterMetricFamily, INSTANCE_COUNTERS, instances)

        links = GaugeMetricFamily("disagg_link_bytes_per_second", "As timed when linked.", labels=["source", "target"])
        for link in status["links"]:
            links.add_metric([link["source"], link["target"]], link["bytes_per_second"] or 0)
        yield links

    def _collect_model(self, status: dict[str, Any]) -> Iterator[Metric]:
        model = status["model"]
        histograms = {
            "time_to_first_token_seconds": self._first_token_seconds,
            "inter_token_latency_seconds": self._token_gap_seconds,
            "e2e_request_latency_seconds": self.request_seconds,
            "request_queue_time_seconds": self._queue_seconds,
            "request_prompt_tokens": self._prompt_tokens,
            "request_generation_tokens": self._output_tokens,
        }
        for name, histogram in histograms.items():
            yield histogram.family(f"disagg_{name}", {MODEL_LABEL: model})

        def counter(name: str, description: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
            family = CounterMetricFamily(f"disagg_{name}", description, labels=[MODEL_LABEL, *labels])
            for label_values, value in list(values.items()):  # a copy, as Ray's exporter collects from another thread
                family.add_metric([model, *label_values], value)
            return family

        reasons = {(reason,): count for reason, count in list(self._finish_reasons.items())}
        preemptions = {(each["name"],): each.get("preemptions") or 0 for each in status["instances"]}
        yield counter("prompt_tokens", "Prompt tokens of requests that have ended.", [], {(): self._prompt_tokens.sum})
        yield counter("generation_tokens", "Tokens that they generated.", [], {(): self._output_tokens.sum})
        yield counter("prefix_cache_queries", "Prompt tokens looked up in a cache.", [], {(): self._prompt_tokens.sum})
        yield counter("prefix_cache_hits", "Those that were found there.", [], {(): self._cached_tokens})
        yield counter("request_success", "Choices that have ended, by reason.", ["finished_reason"], reasons)
        yield counter("http_requests", "Requests, by route and HTTP status.", ["route", "status"], self._responses)
        yield counter("num_preemptions", INSTANCE_COUNTERS["preemptions"], ["name"], preemptions)
        yield counter("tenant_requests", "Requests, by API key.", [TENANT_LABEL, "status"], self._tenant_responses)
        yield counter("tenant_tokens", "Tokens, by API key.", [TENANT_LABEL, "kind"], self._tenant_tokens)


class TenantView(Collector):
    """The metrics without other tenants' series."""

    def __init__(self, registry: CollectorRegistry, tenant: str) -> None:
        self._registry = registry
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [each for each in family.samples if each.labels.get(TENANT_LABEL) in (None, self._tenant)]
            yield family


def _collect_load(status: dict[str, Any]) -> Iterator[Metric]:
    """The gauges by which gateways and cluster autoscalers judge a vLLM server."""
    labels = [MODEL_LABEL, "name", "role"]
    running = GaugeMetricFamily("disagg_num_requests_running", INSTANCE_GAUGES["running"], labels=labels)
    waiting = GaugeMetricFamily("disagg_num_requests_waiting", INSTANCE_GAUGES["waiting"], labels=labels)
    kv_usage = GaugeMetricFamily("disagg_kv_cache_usage_perc", "The share of KV blocks in use, 0 to 1.", labels=labels)
    for instance in status["instances"]:
        values = [status["model"], instance["name"], instance["role"]]
        running.add_metric(values, instance.get("running") or 0)
        waiting.add_metric(values, instance.get("waiting") or 0)
        if total_blocks := instance.get("total_blocks"):
            kv_usage.add_metric(values, 1 - instance["free_blocks"] / total_blocks)
    yield from (running, waiting, kv_usage)


def _per_instance(
    family_type: type[GaugeMetricFamily | CounterMetricFamily],
    descriptions: dict[str, str],
    instances: list[dict[str, Any]],
) -> Iterator[Metric]:
    for name, description in descriptions.items():
        family = family_type(f"disagg_{name}", description, labels=["name", "role"])
        for instance in instances:
            family.add_metric([instance["name"], instance["role"]], instance.get(name) or 0)
        yield family
