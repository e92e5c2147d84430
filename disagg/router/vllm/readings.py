"""vLLM's Prometheus metrics, under the names of /status."""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
CACHE, USAGE = "vllm:cache_config_info", "vllm:kv_cache_usage_perc"
GAUGES = {"vllm:num_requests_running": "running", "vllm:num_requests_waiting": "waiting"}
TOTALS = {
    (BY_SOURCE, "local_compute"): "prompt_tokens_computed",
    (BY_SOURCE, "local_cache_hit"): "prompt_tokens_cached",
    (BY_SOURCE, "external_kv_transfer"): "kv_tokens_received",
    ("vllm:nixl_bytes_transferred_sum", None): "kv_bytes_received",  # decode reads, so only decode counts
    ("vllm:num_preemptions_total", None): "preemptions",
}
WANTED = (CACHE, USAGE, *GAUGES, *(name for name, _ in TOTALS))


@dataclass
class Reading:
    """Of all of an instance's data-parallel ranks."""

    block_size: int | None = None
    kv_cache_dtype: str | None = None
    total_blocks: int = 0
    free_blocks: int = 0
    gauges: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)


def read_metrics(text: str) -> Reading:
    reading, usages = Reading(), []
    lines = (line for line in text.splitlines() if line.startswith(WANTED))  # parsing them all would stall the streams
    for family in text_string_to_metric_families("\n".join(lines)):
        for name, labels, value, *_ in family.samples:
            if name == CACHE and labels["num_gpu_blocks"].isdecimal():  # every rank's sample has the sum
                reading.block_size, reading.total_blocks = int(labels["block_size"]), int(labels["num_gpu_blocks"])
                reading.kv_cache_dtype = labels["cache_dtype"]
            elif name == USAGE:
                usages.append(value)
            elif name in GAUGES:
                reading.gauges[GAUGES[name]] += int(value)
            elif total := TOTALS.get((name, labels.get("source"))):
                reading.totals[total] += int(value)
    reading.free_blocks = round(reading.total_blocks * (1 - sum(usages) / max(len(usages), 1)))
    return reading
