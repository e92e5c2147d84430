"""The base class of all supervised actors, and the actor for one rank of the built-in engine.

The launcher imports this module too, so torch is imported only inside methods.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from disagg.checkpoint.adapter import Adapter
from disagg.checkpoint.digests import LoadedFiles
from disagg.models.base import Checkpoint, ModelConfig
from disagg.settings import EngineSettings, ReceivedFile, Residency, WorkerAddresses
from launcher.errors import Failed, as_failure
from launcher.network import choose_network
from launcher.processes import PRIVATE_UMASK, ProcessId, make_own_logs_private
from topology.cgroup import cpu_quota
from topology.errors import Refused

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
HUNG_SECONDS = 120
FLUSH_SECONDS = 10  # for an engine that is about to stop to write its disk cache's backlog
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActorConfig:
    label: str
    node_address: str | None  # None if the whole deployment is on one host
    env: dict[str, str]
    cores: tuple[int, ...]  # the CPU cores to pin it to, if any
    default_env: dict[str, str] = field(default_factory=dict)  # each is set only if the user has not set it


@dataclass(frozen=True)
class ActorHealth:
    stage: str  # "ready", or what the actor is busy with
    error: str | None = None  # once this is set, the actor will not recover
    pids: tuple[int, ...] = ()  # of the processes that do its work
    subreapers: tuple[ProcessId, ...] = ()  # of the process trees that it has started
    progress: Hashable = None  # any value that changes while its start makes progress
    loaded: LoadedFiles | None = None  # set once it has loaded the model


def count_threads(cores: Collection[int]) -> int:
    """One thread for each of these cores, scaled down to fit a cgroup's CPU quota."""
    num_allowed = len(os.sched_getaffinity(0))
    return max(1, int(len(cores) * min(cpu_quota() or num_allowed, num_allowed) / num_allowed))


class SupervisedActor:
    _error: str | None = None

    def __init__(self, config: ActorConfig) -> None:
        self.config = config
        os.umask(PRIVATE_UMASK)
        make_own_logs_private()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep all output in one log file, in order
        logging.basicConfig(format=LOG_FORMAT, force=True)
        for package in ("launcher", "disagg", "kv_transfer"):
            logging.getLogger(package).setLevel(logging.INFO)
        os.environ["OMP_NUM_THREADS"] = str(count_threads(config.cores))
        os.environ.update(config.env)
        for name, value in config.default_env.items():
            os.environ.setdefault(name, value)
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

    def _run_in_thread(self, serve: Callable[[], None]) -> None:
        """Runs `serve` in the background, so that health checks are still answered. They report its error."""

        def run() -> None:
            try:
                serve()
            except BaseException as error:
                message = str(as_failure(error, log))
                log.error("%s", message)
                self._error = message

        threading.Thread(target=run, name="engine", daemon=True).start()


class RankActor(SupervisedActor):
    """One rank of the built-in engine. The supervisor calls `listen` on all ranks, and then `run`."""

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
        self._adapter_pieces: list[bytes] = []
        self._device = torch.device("cuda:0" if settings.device == "cuda" else "cpu")
        self._worker = Worker(settings, rank, host, secret)
        return self._worker.addresses

    def run(
        self, model: ModelConfig, folder: Path, all_addresses: list[WorkerAddresses], received: list[ReceivedFile]
    ) -> None:
        import torch

        def serve() -> None:
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            self._worker.run(model, folder, self._device, all_addresses, received=tuple(received))
            raise Failed("its engine stopped")

        self._run_in_thread(serve)

    def receive_adapter(self, piece: bytes) -> None:
        self._adapter_pieces.append(piece)

    def add_adapter(self, adapter: Adapter) -> None:
        """Its data has come in pieces."""
        assert self._worker.adapters
        data, self._adapter_pieces = b"".join(self._adapter_pieces), []
        self._worker.adapters.add(adapter._replace(data=data))

    def keep_adapters(self, digests: list[str]) -> None:
        assert self._worker.adapters
        self._worker.adapters.keep_only(digests)

    def flush_cache(self) -> None:
        """Returns once the engine has stored its prefix cache in its tiers, and is idle."""
        self._worker.flush_cache(FLUSH_SECONDS)
        self._wait_for(lambda: self._worker.is_idle)

    def pause(self) -> None:
        self._worker.pause()
        self._wait_for(lambda: self._worker.stage == "paused")

    def reconfigure(self, settings_by_rank: list[EngineSettings]) -> None:
        self._worker.reconfigure(settings_by_rank[self._rank])

    def stage_weights(
        self, by_rank: list[tuple[Path, Checkpoint | None, list[ReceivedFile]]], topic: str, is_new: bool
    ) -> None:
        """Each entry has the model's folder, the draft network's checkpoint, and a trainer's files."""
        from disagg.worker.loading import WeightSource

        folder, draft, received = by_rank[self._rank]
        assert self._worker.weights
        self._worker.weights.stage(WeightSource(folder, draft, tuple(received)), topic, is_new)

    def has_staged(self) -> bool:
        """Raises the error of the check at once, as the other ranks may be waiting for this one."""
        staged = self._worker.weights and self._worker.weights.staged
        if staged and not staged.done():
            return False
        self.staged_files()
        return True

    def staged_files(self) -> LoadedFiles | None:
        """None if only a restart can load them."""
        staged = self._worker.weights and self._worker.weights.staged
        files = staged.result() if staged else None
        return files.loaded if files else None

    def drop_staged(self) -> None:
        if self._worker.weights:
            self._worker.weights.staged = None

    def suspend(self) -> None:
        self._worker.suspend()
        self._wait_for(lambda: self._worker.is_quiescent)

    def maintain(self, residency: Residency, loads_staged: bool) -> None:
        self._worker.maintain(residency, loads_staged)

    def refusal(self) -> str | None:
        return self._worker.refusal

    def resume(self) -> None:
        self._worker.resume()

    def health(self) -> ActorHealth:
        worker = self._worker
        stage = worker.stage
        error = self._error
        if not error and stage == "ready" and time.monotonic() - worker.last_heartbeat > HUNG_SECONDS:
            error = f"it is hung: no layer has finished for {HUNG_SECONDS} s"
        return ActorHealth(stage, error, (os.getpid(),), progress=worker.last_heartbeat, loaded=worker.loaded)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition() and not self._error:  # the next health check reports the error
            time.sleep(0.005)
