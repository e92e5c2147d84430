"""The actor that runs one `vllm serve`, follows its output and checks its health."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from typing import IO

import psutil
import requests

from disagg.checkpoint.digests import LoadedFiles
from disagg.router.backends.vllm import base_url
from disagg.settings import Address
from launcher.errors import Failed
from launcher.network import choose_network
from launcher.planning.vllm_planner import find_vllm
from launcher.processes import ProcessTree
from launcher.ray.actors import ActorHealth, SupervisedActor
from launcher.vllm.command import VllmCommand, VllmInvocation, claimed_ports
from launcher.vllm.weights import LoadWatcher, VllmFiles
from topology.errors import Refused

MAX_PORT_COLLISIONS = 5
START_POLL_SECONDS = 0.25
HUNG_CHECKS = 60  # under load, vLLM's API may be slow to answer
FIRST_STAGE = "starting vLLM"
STAGE_BY_LOG_TEXT = {
    "Starting to load model": "loading the model",
    "Loading weights took": "warming up",
    "Capturing CUDA graphs": "capturing CUDA graphs",
}
PORT_COLLISION = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
ERROR = re.compile(r"\b(\w*Error|Exception|error): .+")
NOT_THE_CAUSE = re.compile(r"WARNING|root cause|initialization failed")
STILL_WAITING = re.compile(r"waiting for|No available shared memory broadcast block", re.IGNORECASE)
PROGRESS_BYTES = 16 << 20  # more than an idle vLLM reads and writes in minutes
log = logging.getLogger(__name__)


class VllmOutput:
    """Copies vLLM's output into our log, and parses it to follow vLLM's start-up."""

    def __init__(self) -> None:
        self.stage = FIRST_STAGE
        self.port_taken = False  # vLLM may not exit then: if its side channel's port is taken, it waits forever
        self.last_error: str | None = None
        self.progress_lines = 0  # all lines but those that only say that it is still waiting

    def follow(self, stream: IO[bytes]) -> None:
        """Returns when vLLM's last process has ended."""
        with stream:
            for raw in stream:
                line = raw.decode(errors="replace")
                print(line, end="", file=sys.stderr, flush=True)
                self._parse(line)

    def _parse(self, line: str) -> None:
        if not STILL_WAITING.search(line):
            self.progress_lines += 1
        for text, stage in STAGE_BY_LOG_TEXT.items():
            if text in line:
                self.stage = stage
        if PORT_COLLISION.search(line):
            self.port_taken = True
        error = ERROR.search(line)
        if error and not NOT_THE_CAUSE.search(line):
            self.last_error = error[0].strip()


class VllmProcess:
    """A running `vllm serve`, with all the processes below it."""

    def __init__(self, command: VllmCommand, address: Address) -> None:
        self._address = address
        self._unanswered_checks = 0
        self._http = requests.Session()
        self._http.trust_env = False  # no proxy
        self._http.headers["Authorization"] = f"Bearer {command.env['VLLM_API_KEY']}"

        # Ray's token and settings are not for vLLM, which may bring a Ray of its own.
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | command.env
        # As if vLLM's virtual environment were active: its compilers need the tools there.
        env["PATH"] = os.pathsep.join([os.path.dirname(command.words[0]), *os.get_exec_path(env)])
        read_end, write_end = os.pipe()
        with open(write_end, "wb") as sink:
            self.tree = ProcessTree(command.words, env, sink)
        self.output = VllmOutput()
        self._reader = threading.Thread(target=self.output.follow, args=(os.fdopen(read_end, "rb"),), daemon=True)
        self._reader.start()

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(process.pid for process in self._processes())

    @property
    def progress(self) -> Hashable:
        """vLLM prints nothing while it downloads or compiles, so I/O and new processes count as progress too.

        CPU time does not count, because a rank spins while it waits for a peer that may never come.
        """
        io_by_pid = []
        for process in self._processes():
            with suppress(psutil.Error):
                io = process.io_counters()
                io_by_pid.append((process.pid, (io.read_bytes + io.read_chars + io.write_chars) // PROGRESS_BYTES))
        return self.output.progress_lines, frozenset(io_by_pid)

    def is_ready(self) -> bool:
        """Raises Failed if vLLM has ended, unless that is because a port was taken."""
        if self.tree.exit_status is not None:
            self._reader.join()
            if not self.output.port_taken:
                cause = f": {self.output.last_error}" if self.output.last_error else ""
                raise Failed(f"vLLM ended with status {self.tree.exit_status}{cause}")
        return not self.output.port_taken and self._owns_its_port() and self._health_status() == 200

    def wait_until_ready(self, on_poll: Callable[[], None]) -> bool:
        """Returns False if a port was taken. The supervisor ends a start that makes no progress."""
        while not self.is_ready():
            if self.output.port_taken:
                return False
            on_poll()
            time.sleep(START_POLL_SECONDS)
        return True

    def check(self) -> None:
        """Raises Failed if vLLM no longer serves. Call it once a second. The supervisor detects frozen processes."""
        if self.tree.exit_status is not None:
            raise Failed(f"vLLM ended with status {self.tree.exit_status}")

        status = self._health_status()
        if status is None:
            self._unanswered_checks += 1
            if self._unanswered_checks == HUNG_CHECKS:
                raise Failed(f"it is hung: vLLM has left {HUNG_CHECKS} health checks in a row unanswered")
            return
        self._unanswered_checks = 0
        if status != 200:  # its API can outlive its engine
            raise Failed(f"vLLM's engine has died: /health answers {status}")

    def close(self) -> None:
        self.tree.close()

    def _health_status(self) -> int | None:
        try:
            return self._http.get(f"{base_url(self._address)}/health", timeout=1).status_code
        except requests.RequestException:
            return None

    def _owns_its_port(self) -> bool:
        """If another program has the port, we must neither send it our key nor mistake it for vLLM."""
        _, port = self._address
        for process in self._processes():
            with suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                        return True
        return False

    def _processes(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.tree.subreaper.pid).children(recursive=True)
        except psutil.Error:
            return []


class VllmActor(SupervisedActor):
    _process: VllmProcess | None = None
    _address: Address | None = None
    _loaded: LoadedFiles | None = None
    _pieces_hashed = 0  # since vLLM became ready

    def run(self, invocation: VllmInvocation, secret: str) -> None:
        if not find_vllm(invocation.program):
            raise Refused("vLLM is not installed on its node. Install it there, or point --vllm-command at it.")
        self._run_in_thread(lambda: self._serve(invocation, secret))

    def address(self) -> Address | None:
        """None until vLLM is ready."""
        return self._address

    def health(self) -> ActorHealth:
        process = self._process
        if process is None:
            return ActorHealth(FIRST_STAGE, self._error)
        subreapers = (process.tree.subreaper,)
        if self._address:
            return ActorHealth("ready", self._error, process.pids, subreapers, loaded=self._loaded)
        progress = (process.progress, self._pieces_hashed)
        return ActorHealth(process.output.stage, self._error, process.pids, subreapers, progress=progress)

    def _serve(self, invocation: VllmInvocation, secret: str) -> None:
        host, network = choose_network(self.config.node_address, os.environ | invocation.env)
        last_tried = 0
        for _ in range(MAX_PORT_COLLISIONS):
            with claimed_ports(host, after=last_tried) as ports:
                self._serve_on(invocation, invocation.command(host, network, ports, secret), (host, ports.http))
            log.warning("one of vLLM's ports was taken; trying others")
            last_tried = ports.first
        raise Failed(f"vLLM found a port taken {MAX_PORT_COLLISIONS} times. Look for a fixed port in vllm_args and env")

    def _serve_on(self, invocation: VllmInvocation, command: VllmCommand, address: Address) -> None:
        """Returns if a port was taken. Otherwise it serves until vLLM fails, and raises Failed."""
        log.info("running\n%s", command)
        with (
            closing(LoadWatcher(VllmFiles.of(invocation))) as watcher,
            closing(VllmProcess(command, address)) as process,
        ):
            self._process = process
            if not process.wait_until_ready(watcher.poll):
                return
            self._loaded = watcher.finish(self._count_piece)
            self._address = address
            while True:
                time.sleep(1)
                process.check()

    def _count_piece(self) -> None:
        self._pieces_hashed += 1
