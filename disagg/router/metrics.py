"""Prometheus metrics: what the router measures itself, and the numbers of /status."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
GAUGES = {
    "total_blocks": "KV blocks.",
    "free_blocks": "KV blocks that are empty or can be evicted.",
    "running": "Sequences that hold a seat.",
    "waiting": "Sequences in the queue.",
    "staging_in_use": "Staging slots that hold a frame.",
}
COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache.",
    "tokens_recomputed": "Tokens computed again after preemption.",
    "kv_tokens_received": "Tokens whose KV came from another instance.",
    "kv_bytes_sent": "Bytes of KV frames sent.",
    "kv_bytes_received": "Bytes of KV frames received.",
    "restarts": "Restarts of the instance.",
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        self.requests = Counter("disagg_requests", "Requests, by HTTP status.", ["status"], registry=self.registry)
        self.retries = Counter("disagg_retries", "Requests moved, by cause.", ["cause"], registry=self.registry)
        self.first_token = self._seconds("first_token", "From a request to its first token.")
        self.token_gap = self._seconds("token_gap", "Between a request's tokens.")
        self.request = self._seconds("request", "From a request to its last token.")
        self.transfer = self._seconds("transfer", "How long KV was still on its way after the first token.")

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("disagg_active_requests", "Requests in the router.", status["active_requests"])
        instances = [each | {"ready": each["state"] == "ready"} for each in status["instances"]]
        for kind, names in ((GaugeMetricFamily, GAUGES | {"ready": "1 if serving."}), (CounterMetricFamily, COUNTERS)):
            for name, meaning in names.items():
                family = kind(f"disagg_{name}", meaning, labels=["name", "role"])
                for instance in instances:
                    family.add_metric([instance["name"], instance["role"]], instance.get(name) or 0)
                yield family
        links = GaugeMetricFamily("disagg_link_bytes_per_second", "As timed when linked.", labels=["source", "target"])
        for link in status["links"]:
            links.add_metric([link["source"], link["target"]], link["bytes_per_second"] or 0)
        yield links

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"disagg_{name}_seconds", meaning, buckets=SECONDS, registry=self.registry)
