"""What every supervised actor can do."""

import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.actors.network import choose_network
from launcher.processes.identity import ProcessId

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    """Where and how an actor's process runs."""

    label: str
    node_address: str | None  # None if the whole deployment is on one host
    env: dict[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()


@dataclass(frozen=True)
class Whereabouts:
    process: ProcessId
    log_path: str


@dataclass(frozen=True)
class Report:
    stage: str  # "ready", or what it is busy with
    error: str | None = None  # it will not recover
    pids: tuple[int, ...] = ()  # of the processes that do its work
    keepers: tuple[ProcessId, ...] = ()  # of the process trees that it has started


class SupervisedActor:
    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # one log, in order
        logging.basicConfig(format=LOG_FORMAT, force=True)
        for package in ("launcher", "disagg", "kv_transfer"):
            logging.getLogger(package).setLevel(logging.INFO)
        os.environ.update(seat.env)
        if seat.cores:
            for thread in os.listdir("/proc/self/task"):  # affinity belongs to threads, and Ray's are running
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), seat.cores)

    def __repr__(self) -> str:
        """Ray's dashboard shows this."""
        return self.seat.label

    def whereabouts(self) -> Whereabouts:
        return Whereabouts(ProcessId.of(os.getpid()), os.readlink("/proc/self/fd/2"))

    def join_network(self) -> str:
        """The address to listen on. Points UCX, NCCL and gloo at its interface, unless the user has chosen."""
        host, env = choose_network(self.seat.node_address, os.environ)
        os.environ.update(env)
        return host

    def announce(self, text: str) -> None:
        log.info(text)

    def report(self) -> Report:
        raise NotImplementedError
