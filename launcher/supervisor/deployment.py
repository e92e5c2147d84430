"""Launches a deployment. However it ends, everything that was started is shut down in reverse order."""

import errno
import logging
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ray._raylet import setproctitle  # type: ignore[attr-defined]

from disagg.checkpoint.hub import download
from launcher.config.deployment import DeploymentConfig
from launcher.network import listen
from launcher.planning import ResolvedConfig, plan_table, resolve
from launcher.processes import signals_raise
from launcher.ray.actors import FLUSH_SECONDS
from launcher.ray.cluster import GpuReservation, cluster_nodes, reserve_inventory
from launcher.ray.connection import PrivateRay, connected
from launcher.supervisor.actor_group import DeploymentContext
from launcher.supervisor.admin import AdminRoutes
from launcher.supervisor.autoscaler import Autoscaler
from launcher.supervisor.backends import backend_of
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.control import ControlServer
from launcher.supervisor.logs import LogEcho
from launcher.supervisor.progress import logging_to
from launcher.supervisor.reconciler import DesiredState
from launcher.supervisor.record import LaunchRecord, find_running
from launcher.supervisor.status import status_json
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.target import Target, pin_revision
from launcher.supervisor.tasks import BackgroundLoop
from topology.errors import Refused

CLOSE_SECONDS = 8
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    url: str  # without /v1
    resolved: ResolvedConfig  # as it was launched
    context: DeploymentContext
    dashboard_token: Path | None  # the file that holds the token; None on a cluster that we joined
    supervisor: Supervisor
    private_ray: PrivateRay | None
    log_echo: LogEcho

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
    _hide_from_command_line([*config.api_key, *filter(None, [config.admin_key])])
    with ExitStack() as stack:
        stack.enter_context(signals_raise())
        config = pin_revision(config)
        # On one host, plan before Ray starts, so that a refusal comes quickly. A cluster must be joined first.
        local = None if config.address else resolve(config, trust_hardware=False)
        _check_port(config)
        if local:
            _check_weights(local)
        record = LaunchRecord.create(config.port, config.drain_timeout)
        stack.callback(record.mark_ended)
        record.remember_keys("in-force", config.api_key)
        record.remember_keys("in-file", keys_in_file)
        stack.enter_context(logging_to(record.write_private("launcher.log", b"")))

        private_ray = None
        if local:
            private_ray = stack.enter_context(_private_ray(local, record))
            dashboard = stack.enter_context(connected(private_ray.wait(), private_ray.token))
        else:
            assert config.address
            dashboard = stack.enter_context(connected(config.address))
        stack.enter_context(signals_raise())  # again, because Ray has installed its own handler
        context = _reserve_gpus(config, local, record, dashboard)
        resolved = context.desired.target.resolved
        log_echo = stack.enter_context(closing(LogEcho(Path(record.folder))))
        supervisor = stack.enter_context(_supervised(context, private_ray))

        token_file = None
        if private_ray and dashboard:
            token_file = record.write_private("dashboard-token", private_ray.token.encode())
        yield Deployment(supervisor.routers.url, resolved, context, token_file, supervisor, private_ray, log_echo)


def _hide_from_command_line(keys: Sequence[str]) -> None:
    """Masks API keys in this process's command line, which other users can read and which Ray stores."""
    shown = ["***" if {word.strip(), word.partition("=")[2].strip()} & set(keys) else word for word in sys.orig_argv]
    if shown != sys.orig_argv:
        setproctitle(" ".join(shown))


def _check_port(config: DeploymentConfig) -> None:
    """Fails early on a port that is taken. The supervisor binds the port later."""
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
    if backend_of(resolved).needs_download and Path(resolved.model_location).is_dir():
        download(resolved.model_location, weights=True)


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


def _reserve_gpus(
    config: DeploymentConfig, local: ResolvedConfig | None, record: LaunchRecord, dashboard: str | None
) -> DeploymentContext:
    """`local` is the plan for a private Ray. A cluster is planned here, while all its free GPUs are reserved."""
    nodes = cluster_nodes()
    if local:
        nodes = {local.inventory.nodes[0].name: next(iter(nodes.values()))}
    reservation = GpuReservation(nodes)
    if resolved := local:
        reservation.reserve_free()
    else:
        resolved = resolve(config, trust_hardware=False, inventory=reserve_inventory(nodes, reservation))
        _log_plan(resolved)
    reservation.keep_only(resolved.plan.instances)
    return DeploymentContext(DesiredState.at_launch(Target.at_launch(resolved)), nodes, reservation, record, dashboard)


def _log_plan(resolved: ResolvedConfig) -> None:
    notes = [f"note: {note}" for note in resolved.notes]
    log.info("The plan:\n%s", "\n".join([plan_table(resolved), *notes]))


@contextmanager
def _supervised(context: DeploymentContext, private_ray: PrivateRay | None) -> Iterator[Supervisor]:
    """Yields once the deployment serves. On the way out, it drains and then stops the actors."""
    with ExitStack() as stack:
        loop = stack.enter_context(closing(BackgroundLoop()))

        def stop_step(step: Callable[[], Coroutine[Any, Any, None]], seconds: float = CLOSE_SECONDS) -> None:
            ray_has_ended = private_ray is not None and private_ray.process.exit_status is not None
            with suppress(TimeoutError):  # any actor that is left ends with Ray, or with our Ray job
                loop.run(step(), 0.1 if ray_has_ended else seconds)

        supervisor = Supervisor(context)
        stack.callback(stop_step, supervisor.close)
        queue = ChangeQueue(supervisor)
        autoscaler = Autoscaler(supervisor, queue)
        stack.callback(stop_step, queue.close)
        stack.callback(log.info, "Stopping")

        admin = AdminRoutes(supervisor, queue)
        control = ControlServer(context.record.token, queue, admin, lambda: status_json(supervisor, queue, autoscaler))
        context.record.control_port = loop.run(control.start())  # first, as the routers are told this port
        stack.callback(stop_step, control.close)
        loop.run(supervisor.start(autoscaler.run))

        loop.run(supervisor.wait_until_launched())
        log.info("Ready")
        stack.callback(stop_step, supervisor.flush_disk_caches, FLUSH_SECONDS + 1)
        stack.callback(stop_step, supervisor.routers.end_requests)
        stack.callback(lambda: stop_step(supervisor.routers.drain, context.record.drain_timeout))
        yield supervisor
