"""The router's Prometheus metrics."""

import re
from pathlib import Path

from prometheus_client import CollectorRegistry

from disagg.router.metrics import DeploymentCollector, RequestSummary, RouterMetrics
from disagg.router.status import InstanceStats, InstanceStatus, RouterStatus

MODEL = {"model_name": 'a "quoted" model'}
DECODE = InstanceStats(total_blocks=8, free_blocks=6, counters={"preemptions": 3})
INSTANCES = [
    InstanceStatus("decode-0", "decode", "ready", 1, stats=DECODE),
    InstanceStatus("prefill-0", "prefill", "starting", 1),
]
STATUS = RouterStatus(MODEL["model_name"], instances=INSTANCES)


def registry_of(metrics):
    registry = CollectorRegistry()
    registry.register(DeploymentCollector(lambda: (STATUS, metrics.totals)))
    return registry


def test_requests_add_up_under_the_models_name():
    metrics = RouterMetrics()
    route = "/v1/completions"
    metrics.observe_request(RequestSummary(route, 200, ["stop", "length"], 100, 64, 30, queue_seconds=0.3))
    metrics.observe_request(RequestSummary(route, 200, ["stop"], 7, 0, 5, queue_seconds=0.001))
    metrics.observe_request(RequestSummary(route, 429))

    def value(name, /, **labels):
        return registry_of(metrics).get_sample_value(f"disagg_{name}", MODEL | labels)

    assert value("prompt_tokens_total") == 107
    assert value("generation_tokens_total") == 35
    assert value("prefix_cache_hits_total") == 64
    assert value("request_success_total", finished_reason="stop") == 2
    assert value("http_requests_total", route=route, status="429") == 1
    assert value("http_requests_total", route=route, status="503") == 0  # so that an alert sees the first
    assert value("num_preemptions_total", name="decode-0") == 3
    assert value("kv_cache_usage_perc", name="decode-0", role="decode") == 0.25
    assert value("kv_cache_usage_perc", name="prefill-0", role="prefill") is None
    assert value("request_prompt_tokens_bucket", le="10.0") == 1
    assert value("request_queue_time_seconds_count") == 2  # the refused request has no queue time


def test_gaps_on_either_side_of_40_ms_are_told_apart_under_both_names():
    metrics = RouterMetrics()
    metrics.observe_tokens(1, 1.0, 0.0, None)
    metrics.observe_tokens(1, 1.039, 0.0, 1.0)
    metrics.observe_tokens(1, 1.08, 0.0, 1.039)

    for name, labels in (("disagg_token_gap_seconds", {}), ("disagg_inter_token_latency_seconds", MODEL)):
        counts = [
            registry_of(metrics).get_sample_value(f"{name}_bucket", labels | {"le": le}) for le in ("0.04", "0.05")
        ]
        assert counts == [1, 2]


def test_the_manual_lists_every_metric_and_the_examples_use_no_other():
    root = Path(__file__).parents[3]
    metrics = RouterMetrics()
    families = {family.name for family in registry_of(metrics).collect()}

    def family_names(names):
        return {re.sub(r"_(total|bucket|count)$", "", name) for name in names}

    documented = re.findall(r"`(\w+)`", (root / "docs/monitoring.md").read_text())
    assert families <= family_names(f"disagg_{name}" for name in documented)

    for name in ("grafana.json", "alerts.yml"):
        text = (root / "examples/monitoring" / name).read_text()
        assert set() < family_names(re.findall(r"disagg_\w+", text)) <= families
