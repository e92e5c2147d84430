"""Repeats a Prometheus registry through Ray's metrics, where the names gain the prefix `ray_`."""

import threading
import time

from prometheus_client import CollectorRegistry
from ray.util.metrics import Gauge

PERIOD = 5.0


def mirror_to_ray(registry: CollectorRegistry, port: int) -> None:
    threading.Thread(target=_mirror, args=(registry, str(port)), name="metrics", daemon=True).start()


def _mirror(registry: CollectorRegistry, port: str) -> None:
    """Every sample becomes a gauge with the same name and labels, so the same queries work, on histograms too."""
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for sample in family.samples:
                if sample.name.endswith("_created"):
                    continue
                tags = sample.labels | {"deployment": port}
                if sample.name not in gauges:
                    gauges[sample.name] = Gauge(sample.name, family.documentation, tuple(tags))
                gauges[sample.name].set(sample.value, tags)
        time.sleep(PERIOD)
