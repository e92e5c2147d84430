"""The supervised actors: their base class, a rank of the built-in engine, and the router.

The launcher imports this module too, so torch and the router's server are imported only inside methods.
"""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client import CollectorRegistry
from ray.util.metrics import Gauge

from disagg.checkpoint.digests import LoadedFiles
from disagg.models.base import ModelConfig
from disagg.router.pool import InstanceInfo, VersionInfo
from disagg.router.shared import SharedPort
from disagg.settings import EngineSettings, WorkerAddresses
from launcher.network import NCCL_DEFAULTS, choose_network
from launcher.processes import PRIVATE_UMASK, ProcessId, make_own_logs_private
from topology.cgroup import cpu_quota
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.router.server import RouterServer

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
HUNG_SECONDS = 120
METRICS_PERIOD_SECONDS = 5.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActorConfig:
    label: str
    node_address: str | None  # None if the whole deployment is on one host
    env: dict[str, str]
    cores: tuple[int, ...]  # empty: not pinned


@dataclass(frozen=True)
class ActorHealth:
    stage: str  # "ready", or what the actor is busy with
    error: str | None = None  # once this is set, the actor will not recover
    pids: tuple[int, ...] = ()  # of the processes that do its work
    subreapers: tuple[ProcessId, ...] = ()  # of the process trees that it has started
    progress: Hashable = None  # while it starts, this changes whenever it gets further
    loaded: LoadedFiles | None = None  # once it holds a model


class RouterReport(NamedTuple):
    status: dict[str, Any]
    blamed_on_requests: set[str]  # the incarnations of instances whose crash a request has caused, or may have


class GapTotals(NamedTuple):
    """Over all the gaps between a request's tokens, since the launch."""

    num_gaps: float
    seconds: float


def count_threads(cores: Collection[int]) -> int:
    """A thread for each of these cores, or their share of a cgroup's quota. More would only be throttled together."""
    num_allowed = len(os.sched_getaffinity(0))
    return max(1, int(len(cores) * min(cpu_quota() or num_allowed, num_allowed) / num_allowed))


class SupervisedActor:
    def __init__(self, config: ActorConfig) -> None:
        self.config = config
        os.umask(PRIVATE_UMASK)
        make_own_logs_private()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # one log file, in order
        logging.basicConfig(format=LOG_FORMAT, force=True)
        for package in ("launcher", "disagg", "kv_transfer"):
            logging.getLogger(package).setLevel(logging.INFO)
        os.environ["OMP_NUM_THREADS"] = str(count_threads(config.cores))
        os.environ.update(config.env)
        if config.cores:
            for thread in os.listdir("/proc/self/task"):  # affinity is per thread, and Ray's are already running
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), config.cores)

    def __repr__(self) -> str:
        """Ray's dashboard shows this."""
        return self.config.label

    def identify(self) -> tuple[ProcessId, str]:
        """This actor's process, and the path of its log on its node."""
        return ProcessId.of(os.getpid()), os.readlink("/proc/self/fd/2")

    def announce(self, text: str) -> None:
        log.info(text)

    def health(self) -> ActorHealth:
        raise NotImplementedError


class RankActor(SupervisedActor):
    """One rank of the built-in engine. The engine has its own thread, so health checks are answered during a step."""

    _error: str | None = None

    def __init__(self, config: ActorConfig) -> None:
        super().__init__(config)
        for name, value in NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)

    def listen(self, settings: EngineSettings, rank: int, secret: str) -> WorkerAddresses:
        host, network = choose_network(self.config.node_address, os.environ)
        os.environ.update(network)

        import torch

        from disagg.worker.worker import Worker

        if settings.device == "cuda" and not torch.cuda.is_available():
            raise Refused(
                f"torch {torch.__version__} finds no GPU where Ray has one. Check the driver with `disagg doctor`, "
                "install a CUDA build of torch, or use --device cpu."
            )
        self._rank = rank
        self._worker = Worker(settings, rank, host, secret)
        return self._worker.addresses

    def run(self, model: ModelConfig, folder: Path, device: str, all_addresses: list[WorkerAddresses]) -> None:
        arguments = (model, folder, device, all_addresses)
        threading.Thread(target=self._run_engine, args=arguments, name="engine", daemon=True).start()

    def wait_until_idle(self) -> None:
        self._wait_for(lambda: self._worker.is_idle)

    def pause(self) -> None:
        self._worker.pause()
        self._wait_for(lambda: self._worker.stage == "paused")

    def reconfigure(self, settings_by_rank: list[EngineSettings]) -> None:
        self._worker.reconfigure(settings_by_rank[self._rank])

    def health(self) -> ActorHealth:
        worker = self._worker
        stage = worker.stage
        error = self._error
        if not error and stage == "ready" and time.monotonic() - worker.last_heartbeat > HUNG_SECONDS:
            error = f"it is hung: no layer has finished for {HUNG_SECONDS} s"
        return ActorHealth(stage, error, (os.getpid(),), progress=worker.last_heartbeat, loaded=worker.loaded)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition() and not self._error:  # the next health check reports the error
            time.sleep(0.02)

    def _run_engine(self, model: ModelConfig, folder: Path, device: str, all_addresses: list[WorkerAddresses]) -> None:
        import torch

        try:
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            self._worker.run(model, folder, torch.device(device), all_addresses)
            self._error = "its engine stopped"
        except Refused as error:
            log.error("%s", error)
            self._error = str(error)
        except BaseException as error:
            log.exception("the engine failed")
            self._error = f"{type(error).__name__}: {error}"


class RouterActor(SupervisedActor):
    """The supervisor calls `take_port`, `configure` and `start`, in that order."""

    _server: "RouterServer"
    _is_loaded = False
    _has_started = False

    def take_port(self, launcher_address: bytes, token: bytes) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(launcher_address)
            connection.sendall(token)
            self._port = SharedPort.receive(connection)

    def configure(self, versions: dict[int, VersionInfo]) -> None:
        from disagg.router.server import RouterServer

        if not self._is_loaded:
            version, info = next(iter(versions.items()))
            self._server = RouterServer(info.settings, info.tokenizer_folder, info.vocab_size, version, self._port)
            self._is_loaded = True
        self._server.configure(versions)

    def start(self, instances: list[InstanceInfo], restarts: int, is_draining: bool) -> None:
        if is_draining:
            self._server.drain()
        port = self._server.start(instances, restarts)
        self._has_started = True
        if self._port.table.index == 0:  # the metrics are the whole deployment's, so one router exports them
            arguments = (self._server.registry, port)
            threading.Thread(target=_export_to_ray, args=arguments, name="metrics", daemon=True).start()

    def gap_totals(self) -> GapTotals:
        _, totals = self._server.observe()
        gaps = totals.histograms["token_gap_seconds"]
        return GapTotals(sum(gaps.counts), gaps.sum)

    def sync(self, instances: list[InstanceInfo]) -> RouterReport:
        """Tells the router which instances exist."""
        self._server.update(instances)
        return RouterReport(self._server.status(), self._server.crashes_blamed_on_requests())

    def drain(self) -> None:
        self._server.drain()

    def end_requests(self) -> int:
        return self._server.end_requests()

    def health(self) -> ActorHealth:
        error = "its server stopped" if self._has_started and not self._server.alive else None
        return ActorHealth("ready", error, (os.getpid(),))


def _export_to_ray(registry: CollectorRegistry, port: int) -> None:
    """Copies the router's metrics to Ray's, which adds the prefix `ray_`.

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
