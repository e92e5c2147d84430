"""A deployment from start to end. On any exit, whatever has started is undone in reverse order."""

import asyncio
import errno
import logging
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ray._raylet import setproctitle  # type: ignore[attr-defined]

from disagg.checkpoint.hub import download
from launcher.config.deployment import DeploymentConfig
from launcher.network import listen
from launcher.planning import ResolvedConfig, plan_table, resolve
from launcher.processes import signals_raise
from launcher.ray.cluster import GpuReservation, cluster_nodes, reserve_inventory
from launcher.ray.connection import PrivateRay, connected
from launcher.supervisor.actor_group import DeploymentContext
from launcher.supervisor.autoscaler import Autoscaler
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.control import ControlServer
from launcher.supervisor.key_history import remember_keys
from launcher.supervisor.logs import LogEcho
from launcher.supervisor.progress import logging_to
from launcher.supervisor.record import LaunchRecord, find_running
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.target import pin_revision
from topology.errors import Refused

T = TypeVar("T")
CLOSE_SECONDS = 8
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    url: str  # without /v1
    resolved: ResolvedConfig
    dashboard: str | None
    dashboard_token: Path | None  # the file that holds it; None on a cluster of the user's
    record: LaunchRecord
    supervisor: Supervisor
    private_ray: PrivateRay | None
    log_echo: LogEcho

    def show_logs(self) -> None:
        """From now until the end, what the router and the instances log also goes to stderr."""
        self.log_echo.start()

    def wait(self) -> NoReturn:
        """Blocks until a signal raises Stopped. Raises Failed if the deployment can never serve again."""
        while True:
            time.sleep(0.5)
            self.supervisor.check()
            if self.private_ray:
                self.private_ray.check()


@contextmanager
def launched(config: DeploymentConfig, keys_in_file: Sequence[str] = ()) -> Iterator[Deployment]:
    """Yields a deployment that is ready to serve. A process can have one at a time."""
    _hide_from_command_line(config.api_key)
    with ExitStack() as stack:
        stack.enter_context(signals_raise())
        config = pin_revision(config)
        # On this host, we plan before Ray starts, so a refusal is quick. A cluster must be joined to see its GPUs.
        local = None if config.address else resolve(config, trust_hardware=False)
        _check_port(config)
        if local:
            _check_weights(local)
        record = LaunchRecord.create(config.port, config.drain_timeout)
        stack.callback(record.mark_ended)
        remember_keys(record, "in-force", config.api_key)
        remember_keys(record, "in-file", keys_in_file)
        stack.enter_context(logging_to(record.write_private("launcher.log", b"")))

        private_ray = None
        if local:
            private_ray = stack.enter_context(_private_ray(local, record))
            dashboard = stack.enter_context(connected(private_ray.wait(), private_ray.token))
        else:
            assert config.address
            dashboard = stack.enter_context(connected(config.address))
        stack.enter_context(signals_raise())  # again, because Ray has installed its own handler
        context = _reserve_local(local, record) if local else _reserve_in_cluster(config, record)
        log_echo = stack.enter_context(closing(LogEcho(Path(record.folder))))
        supervisor = stack.enter_context(_supervised(context, dashboard, private_ray))

        token_file = None
        if private_ray and dashboard:
            token_file = record.write_private("dashboard-token", private_ray.token.encode())
        resolved = context.resolved
        yield Deployment(supervisor.url, resolved, dashboard, token_file, record, supervisor, private_ray, log_echo)


def _hide_from_command_line(keys: Sequence[str]) -> None:
    """Every user of the host can read a command line, and Ray stores its driver's."""
    shown = ["***" if {word.strip(), word.partition("=")[2].strip()} & set(keys) else word for word in sys.orig_argv]
    if shown != sys.orig_argv:
        setproctitle(" ".join(shown))


def _check_port(config: DeploymentConfig) -> None:
    """Only to refuse early: the supervisor's own bind is what counts."""
    port = config.port
    if port and find_running(port):
        raise Refused(f"Port {port} is in use by a deployment. End it with `disagg down --port {port}`, or use --port.")
    try:
        listen(config.host, port).close()
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise Refused(f"Port {port} is in use. Choose another with --port; 0 takes any that is free.") from None
        raise Refused(f"Cannot listen on {config.host}, port {port}: {error}. Check --host and --port.") from None


def _check_weights(resolved: ResolvedConfig) -> None:
    """Refuses a local folder that lacks weights. A hub model's are checked as they are downloaded."""
    config = resolved.config
    needs_weights = resolved.engine == "native" and config.load_format != "dummy"
    if needs_weights and config.model and Path(config.model).expanduser().is_dir():
        download(config.model, weights=True)


@contextmanager
def _private_ray(resolved: ResolvedConfig, record: LaunchRecord) -> Iterator[PrivateRay]:
    _log_plan(resolved)
    log.info("Starting Ray")
    log_path = record.write_private("ray.log", b"")
    private_ray = PrivateRay(resolved.inventory.nodes[0].gpus, resolved.config.dashboard, log_path)
    with closing(private_ray.process):
        record.subreapers.append(private_ray.process.subreaper)
        record.save()
        yield private_ray


def _reserve_local(resolved: ResolvedConfig, record: LaunchRecord) -> DeploymentContext:
    only_node = next(iter(cluster_nodes().values()))
    nodes = {resolved.inventory.nodes[0].name: only_node}
    reservation = GpuReservation(nodes)
    reservation.reserve_free()
    reservation.keep_only(resolved.plan.instances)
    return DeploymentContext(resolved, nodes, reservation, record)


def _reserve_in_cluster(config: DeploymentConfig, record: LaunchRecord) -> DeploymentContext:
    nodes = cluster_nodes()
    reservation = GpuReservation(nodes)
    resolved = resolve(config, trust_hardware=False, inventory=reserve_inventory(nodes, reservation))
    _log_plan(resolved)
    reservation.keep_only(resolved.plan.instances)
    return DeploymentContext(resolved, nodes, reservation, record)


def _log_plan(resolved: ResolvedConfig) -> None:
    notes = [f"note: {note}" for note in resolved.notes]
    log.info("The plan:\n%s", "\n".join([plan_table(resolved), *notes]))


@contextmanager
def _supervised(
    context: DeploymentContext, dashboard: str | None, private_ray: PrivateRay | None
) -> Iterator[Supervisor]:
    """Yields once the deployment serves. On the way out, it drains and then stops the actors."""
    with ExitStack() as stack:
        loop = stack.enter_context(closing(BackgroundLoop()))

        def stop_step(step: Callable[[], Coroutine[Any, Any, None]], seconds: float = CLOSE_SECONDS) -> None:
            ray_has_ended = private_ray is not None and private_ray.process.exit_status is not None
            loop.run_at_most(step, 0.1 if ray_has_ended else seconds)  # no actor is left to answer

        supervisor = Supervisor(context)
        stack.callback(stop_step, supervisor.close)
        queue = ChangeQueue(supervisor)
        autoscaler = Autoscaler(supervisor, queue)
        stack.callback(stop_step, queue.close)
        stack.callback(log.info, "Stopping")
        loop.run(supervisor.start(autoscaler.run))

        control = ControlServer(supervisor, queue, autoscaler, dashboard)
        context.record.control_port = loop.run(control.start())
        stack.callback(loop.run_at_most, control.close, CLOSE_SECONDS)
        context.record.save()

        loop.run(supervisor.wait_until_launched())
        log.info("Ready")
        stack.callback(stop_step, supervisor.end_requests)
        stack.callback(lambda: stop_step(supervisor.routers.drain, supervisor.context.resolved.config.drain_timeout))
        yield supervisor


class BackgroundLoop:
    """An event loop on its own thread, so that supervision goes on while the caller does other work."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="supervisor", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def run_at_most(self, shutdown_step: Callable[[], Coroutine[Any, Any, None]], seconds: float) -> None:
        with suppress(TimeoutError):  # whatever is left ends with Ray, or with our job in it
            self.run(shutdown_step(), seconds)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)
