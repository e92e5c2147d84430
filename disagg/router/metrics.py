"""Prometheus metrics: the router's own measurements, and the figures in /status.

Metrics with a `model_name` label use vLLM's names where it has them, with the prefix `disagg_` instead of `vllm:`.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from disagg.router.status import InstanceState, RouterStatus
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
HISTOGRAMS = {
    "first_token_seconds": "Time to first token.",
    "token_gap_seconds": "Inter-token latency.",
    "request_seconds": "End-to-end request latency.",
    "transfer_seconds": "How long the KV transfer continued after the first token.",
    "queue_seconds": "Time from a request's arrival until its prefill is scheduled.",
    "prompt_tokens": "Prompt tokens of a request.",
    "output_tokens": "Generated tokens of a request.",
}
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
EXPERT_GAUGES = {  # only instances with sharded experts have these
    "expert_imbalance": "Recent tokens of a layer's busiest expert, over the mean.",
    "expert_rank_imbalance": "Recent tokens of the experts on a layer's busiest rank, over the mean.",
}
INSTANCE_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache.",
    "preemptions": "Sequences that were preempted.",
    "prompt_tokens_from_host": "Cached prompt tokens that came back from host memory.",
    "prompt_tokens_from_disk": "Cached prompt tokens that came back from the disk cache.",
    "prompt_tokens_from_peer": "Cached prompt tokens that were fetched from another engine.",
    "image_tokens_encoded": "Image tokens that the vision tower computed.",
    "draft_tokens": "Tokens that speculative decoding drafted.",
    "draft_tokens_accepted": "Draft tokens that were accepted.",
    "tokens_recomputed": "Tokens computed again after preemption.",
    "kv_tokens_received": "Tokens whose KV came from another instance.",
    "kv_bytes_sent": "Bytes of KV frames sent.",
    "kv_bytes_received": "Bytes of KV frames received.",
    "non_finite_logits": "Sequences that ended because their logits were NaN or infinite.",
    "restarts": "Restarts of the instance.",
}


@dataclass
class RequestSummary:
    """One request that has ended, over all its choices. None means that a value is unknown."""

    route: str  # one of the router's own paths, never the client's text: each value creates a time series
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
    adapter: str = ""  # its name
    timelines: list[Timeline] = field(default_factory=list)  # one for each choice


@dataclass(slots=True)
class BucketCounts:
    """A minimal histogram. prometheus_client's takes two locks and a linear search for every token."""

    bounds: tuple[float, ...]
    counts: list[int]
    sum: float = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


def _empty_histograms() -> dict[str, BucketCounts]:
    bounds = {name: SECONDS_BUCKETS if name.endswith("_seconds") else TOKEN_BUCKETS for name in HISTOGRAMS}
    return {name: BucketCounts(each, [0] * (len(each) + 1)) for name, each in bounds.items()}


@dataclass
class Totals:
    """One router's counters and histograms. The deployment's metrics are the sum of its routers' totals."""

    counters: dict[tuple[str, ...], int] = field(default_factory=dict)  # keyed by (name, *label values)
    histograms: dict[str, BucketCounts] = field(default_factory=_empty_histograms)

    def count(self, *key: str, amount: int = 1) -> None:
        self.counters[key] = self.counters.get(key, 0) + amount

    def add(self, other: "Totals") -> None:
        for key, amount in other.counters.items():
            self.count(*key, amount=amount)
        for name, added in other.histograms.items():
            own = self.histograms[name]
            own.counts = [sum(pair) for pair in zip(own.counts, added.counts, strict=True)]
            own.sum += added.sum

    def series(self, name: str) -> dict[tuple[str, ...], int]:
        """One counter's values, keyed by its label values."""
        return {key[1:]: amount for key, amount in sorted(self.counters.items()) if key[0] == name}

    def family(self, histogram: str, name: str, labels: dict[str, str]) -> Metric:
        buckets = self.histograms[histogram]
        bounds = [*map(floatToGoString, buckets.bounds), "+Inf"]
        cumulative = list(zip(bounds, accumulate(buckets.counts), strict=True))
        family = HistogramMetricFamily(f"disagg_{name}", HISTOGRAMS[histogram], labels=list(labels))
        family.add_metric(list(labels.values()), cumulative, buckets.sum)
        return family


class RouterMetrics:
    """Records what one router measures."""

    def __init__(self) -> None:
        self.totals = Totals()
        histograms = self.totals.histograms
        self.request_seconds = histograms["request_seconds"]
        self.transfer_seconds = histograms["transfer_seconds"]
        self._first_token_seconds = histograms["first_token_seconds"]
        self._token_gap_seconds = histograms["token_gap_seconds"]
        for key in (
            *product(["http_requests"], GENERATION_ROUTES, COMMON_STATUSES),
            *product(["request_success"], FINISH_REASONS),
            *product(["retries"], RETRY_CAUSES),
            ("prefix_cache_hits",),
            ("router_restarts",),
        ):
            self.totals.count(*key, amount=0)

    def observe_tokens(self, count: int, now: float, arrival_time: float, previous_token_time: float | None) -> None:
        """Records TTFT or inter-token latency for `count` tokens of one request that arrived together."""
        gaps = self._token_gap_seconds
        if previous_token_time is None:
            self._first_token_seconds.observe(now - arrival_time)
        else:  # gaps.observe, inlined as it runs for every token
            gaps.counts[bisect_left(SECONDS_BUCKETS, now - previous_token_time)] += 1
            gaps.sum += now - previous_token_time
        gaps.counts[0] += count - 1

    def observe_request(self, summary: RequestSummary) -> None:
        """Records everything except TTFT and end-to-end latency, which each choice reports itself."""
        totals = self.totals
        totals.count("http_requests", summary.route, str(summary.status))
        for reason in summary.finish_reasons:
            totals.count("request_success", reason)
        totals.count("prefix_cache_hits", amount=summary.cached_tokens or 0)
        for name in ("prompt_tokens", "output_tokens", "queue_seconds"):
            if (value := getattr(summary, name)) is not None:
                totals.histograms[name].observe(value)
        if summary.tenant:
            totals.count("tenant_requests", summary.tenant, str(summary.status))
            tokens = dict(prompt=summary.prompt_tokens, cached=summary.cached_tokens, generation=summary.output_tokens)
            for kind, count in tokens.items():
                totals.count("tenant_tokens", summary.tenant, kind, amount=count or 0)


class DeploymentCollector(Collector):
    def __init__(self, observe: Callable[[], tuple[RouterStatus, Totals]]) -> None:
        """`observe` returns /status, and the sum of all routers' totals."""
        self._observe = observe

    def collect(self) -> Iterator[Metric]:
        status, totals = self._observe()
        yield from self._collect_deployment(status, totals)
        yield from self._collect_model(status, totals)
        yield from _collect_load(status)

    def _collect_deployment(self, status: RouterStatus, totals: Totals) -> Iterator[Metric]:
        yield GaugeMetricFamily("disagg_active_requests", "Requests in the routers.", status.active_requests)
        for name in ("first_token_seconds", "token_gap_seconds", "request_seconds", "transfer_seconds"):
            yield totals.family(name, name, {})
        yield _counter("requests", "Requests, by HTTP status.", ["status"], totals.series("requests"))
        yield _counter("retries", "Retried attempts, by cause.", ["cause"], totals.series("retries"))
        yield _counter("router_restarts", "Restarts of any router.", [], totals.series("router_restarts"))

        instances = [each.to_json() | {"ready": each.state == InstanceState.READY} for each in status.instances]
        yield from _per_instance(GaugeMetricFamily, INSTANCE_GAUGES, instances)
        yield from _per_instance(CounterMetricFamily, INSTANCE_COUNTERS, instances)
        if sharded := [each for each in instances if each["expert_imbalance"]]:
            yield from _per_instance(GaugeMetricFamily, EXPERT_GAUGES, sharded)

        links = GaugeMetricFamily(
            "disagg_link_bytes_per_second", "Measured at link setup.", labels=["source", "target"]
        )
        for link in status.links:
            links.add_metric([link.source, link.target], link.bytes_per_second or 0)
        yield links

    def _collect_model(self, status: RouterStatus, totals: Totals) -> Iterator[Metric]:
        model = status.model
        histograms = {
            "time_to_first_token_seconds": "first_token_seconds",
            "inter_token_latency_seconds": "token_gap_seconds",
            "e2e_request_latency_seconds": "request_seconds",
            "request_queue_time_seconds": "queue_seconds",
            "request_prompt_tokens": "prompt_tokens",
            "request_generation_tokens": "output_tokens",
        }
        for name, histogram in histograms.items():
            yield totals.family(histogram, name, {MODEL_LABEL: model})

        def counter(
            name: str, description: str, labels: list[str], values: Mapping[Any, float] | None = None
        ) -> Metric:
            series = totals.series(name) if values is None else values
            return _counter(name, description, [MODEL_LABEL, *labels], {(model, *key): series[key] for key in series})

        prompt_tokens, output_tokens = (
            {(): totals.histograms[each].sum} for each in ("prompt_tokens", "output_tokens")
        )
        preemptions = {(each.name,): each.stats.counters.get("preemptions") or 0 for each in status.instances}
        yield counter("prompt_tokens", "Prompt tokens of requests that have ended.", [], prompt_tokens)
        yield counter("generation_tokens", "Generated tokens of requests that have ended.", [], output_tokens)
        yield counter("prefix_cache_queries", "Prompt tokens looked up in a cache.", [], prompt_tokens)
        yield counter("prefix_cache_hits", "Prompt tokens found in a cache.", [])
        yield counter("request_success", "Choices that have ended, by reason.", ["finished_reason"])
        yield counter("http_requests", "Requests, by route and HTTP status.", ["route", "status"])
        yield counter("num_preemptions", INSTANCE_COUNTERS["preemptions"], ["name"], preemptions)
        yield counter("tenant_requests", "Requests, by API key.", [TENANT_LABEL, "status"])
        yield counter("tenant_tokens", "Tokens, by API key.", [TENANT_LABEL, "kind"])


class TenantView(Collector):
    """The metrics without other tenants' series."""

    def __init__(self, registry: CollectorRegistry, tenant: str) -> None:
        self._registry = registry
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [each for each in family.samples if each.labels.get(TENANT_LABEL) in (None, self._tenant)]
            yield family


def _counter(name: str, description: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = CounterMetricFamily(f"disagg_{name}", description, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def _collect_load(status: RouterStatus) -> Iterator[Metric]:
    """The gauges that gateways and cluster autoscalers read from a vLLM server."""
    labels = [MODEL_LABEL, "name", "role"]
    running = GaugeMetricFamily("disagg_num_requests_running", INSTANCE_GAUGES["running"], labels=labels)
    waiting = GaugeMetricFamily("disagg_num_requests_waiting", INSTANCE_GAUGES["waiting"], labels=labels)
    kv_usage = GaugeMetricFamily("disagg_kv_cache_usage_perc", "The share of KV blocks in use, 0 to 1.", labels=labels)
    for instance in status.instances:
        values = [status.model, instance.name, instance.role]
        running.add_metric(values, instance.stats.running)
        waiting.add_metric(values, instance.stats.waiting)
        if instance.stats.total_blocks:
            kv_usage.add_metric(values, instance.stats.kv_usage)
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
