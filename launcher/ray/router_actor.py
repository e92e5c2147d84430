"""The actor that runs one router. The launcher imports this module too, so the server is imported inside a method."""

import os
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry
from ray.util.metrics import Gauge

from disagg.router.pool import InstanceInfo, VersionInfo
from disagg.router.shared import SharedPort
from disagg.router.status import RouterStatus
from launcher.ray.actors import ActorHealth, SupervisedActor

if TYPE_CHECKING:
    from disagg.router.server import RouterServer

METRICS_PERIOD_SECONDS = 5.0


@dataclass(frozen=True)
class RouterReport:
    status: RouterStatus = field(default_factory=RouterStatus)
    blamed_on_requests: set[str] = field(default_factory=set)  # incarnations that a request may have crashed
    itl_count: float = 0  # of all inter-token latencies since the launch, over all routers
    itl_seconds: float = 0  # their sum


class RouterActor(SupervisedActor):
    """The supervisor calls `take_port`, `configure` and `start`, in that order."""

    _server: "RouterServer"
    _has_started = False

    def take_port(self, launcher_address: str, token: bytes) -> None:
        """Fetches the API's listening sockets from the launcher."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(launcher_address)
            connection.sendall(token)
            self._port = SharedPort.receive(connection)

    def configure(self, versions: dict[int, VersionInfo]) -> None:
        from disagg.router.server import RouterServer

        if not hasattr(self, "_server"):
            version, info = next(iter(versions.items()))
            self._server = RouterServer(info.settings, info.tokenizer_folder, info.vocab_size, version, self._port)
        self._server.configure(versions)

    def start(self, instances: list[InstanceInfo], restarts: int, is_draining: bool) -> None:
        if is_draining:
            self._server.drain()
        port = self._server.start(instances, restarts)
        self._has_started = True
        if self._port.table.index == 0:  # every router has the whole deployment's metrics, so one is enough
            arguments = (self._server.registry, port)
            threading.Thread(target=_export_to_ray, args=arguments, name="metrics", daemon=True).start()

    def sync(self, instances: list[InstanceInfo]) -> RouterReport:
        """Tells the router which instances exist, and returns its view of the deployment."""
        self._server.update(instances)
        status, totals = self._server.observe()
        itl = totals.histograms["token_gap_seconds"]
        return RouterReport(status, self._server.crashes_blamed_on_requests(), sum(itl.counts), itl.sum)

    def adapters_in_use(self) -> set[str]:
        return self._server.adapters_in_use()

    def drain(self) -> None:
        self._server.drain()

    def end_requests(self) -> int:
        return self._server.end_requests()

    def health(self) -> ActorHealth:
        error = "its server stopped" if self._has_started and not self._server.alive else None
        return ActorHealth("ready", error, (os.getpid(),))


def _export_to_ray(registry: CollectorRegistry, port: int) -> None:
    """Mirrors the router's metrics into Ray's metrics system, which adds the prefix `ray_`.

    Each sample becomes a gauge with the same name and labels, so the same queries work, even on histograms.
    """
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for sample in family.samples:
                tags = sample.labels | {"deployment": str(port)}
                if sample.name not in gauges:
                    gauges[sample.name] = Gauge(sample.name, family.documentation, tuple(tags))
                gauges[sample.name].set(sample.value, tags)
        time.sleep(METRICS_PERIOD_SECONDS)
