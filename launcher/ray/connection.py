"""Starts a private Ray, and connects this process to a Ray cluster as its driver."""

import json
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import ray
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from launcher.config.access import ADMIN_KEY_VARIABLE, KEY_VARIABLE
from launcher.errors import Failed, refusing_unwritable
from launcher.processes import PRIVATE_UMASK, ProcessTree, make_own_logs_private
from launcher.ray.actors import count_threads
from topology.errors import Refused
from topology.inventory import Gpu

USER_UMASK_VARIABLE = "DISAGG_USER_UMASK"  # the user's umask, since the private Ray runs with 077
PRIVATE_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps every listener on loopback
    "RAY_memory_monitor_refresh_ms": "0",  # the monitor would kill our ranks when other programs use memory
    "RAY_worker_niceness": "0",  # by default, ranks would have a lower priority than any other process
    # Without these three, Ray keeps an idle worker for each core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
}


class PrivateRay:
    """A Ray for one deployment. It listens on loopback, needs a fresh token, and calls no outside address."""

    def __init__(self, gpus: Sequence[Gpu], dashboard: bool, log_path: Path) -> None:
        self.token = secrets.token_hex(32)
        self._log_path = log_path
        # Not under TMPDIR, which is often too long for the paths of Ray's sockets.
        parent = Path(os.environ.get("RAY_TMPDIR") or "/tmp").absolute()
        with refusing_unwritable(parent, "RAY_TMPDIR"):
            self._folder = Path(tempfile.mkdtemp(prefix="disagg-", dir=parent))
            # Unless its home holds this file, Ray's dashboard calls cloud metadata addresses.
            (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            **{name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, ADMIN_KEY_VARIABLE)},
            **PRIVATE_RAY_ENV,
            "HOME": str(self._folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN": self.token,
            USER_UMASK_VARIABLE: str(_current_umask()),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.id) for gpu in gpus),
        }
        script = Path(__file__).with_name("head.py")
        cpus = count_threads(os.sched_getaffinity(0))
        command = [sys.executable, "-P", *map(str, (script, self._folder, cpus, len(gpus), dashboard))]
        with log_path.open("ab") as output:
            self.process = ProcessTree(command, env, output, scratch=self._folder)

    def wait(self) -> str:
        """Waits until Ray has started, and returns its address."""
        address_file = self._folder / "address.json"
        while not address_file.exists():
            self.check()
            time.sleep(0.05)
        return str(json.loads(address_file.read_text())["address"])

    def check(self) -> None:
        """Raises Failed if Ray has ended."""
        status = self.process.exit_status
        if status is not None:
            try:
                tail = "\n".join(self._log_path.read_text(errors="replace").splitlines()[-5:])
            except OSError:
                raise Failed(f"Ray ended with status {status}.") from None
            raise Failed(f"Ray ended with status {status}. Its log is {self._log_path}, and ends:\n{tail}")


def _current_umask() -> int:
    umask = os.umask(PRIVATE_UMASK)  # it cannot be read without being set
    os.umask(umask)
    return umask


@contextmanager
def connected(address: str, token: str | None = None) -> Iterator[str | None]:
    """Yields the dashboard's URL, if there is a dashboard. Without `token`, Ray looks for the user's."""
    on_loopback = address != "auto" and _probe(address).startswith("127.")
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_IGNORE_UNHANDLED_ERRORS": "1"}
    env["RAY_task_events_shutdown_flush_timeout_ms"] = "100"  # else the driver waits 5 s for a Ray that has ended
    if token:
        env["RAY_AUTH_TOKEN"] = token
    with (
        patch.dict(os.environ, env),
        # Otherwise Ray replaces a loopback address with the host's external one.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", not on_loopback),
        # Otherwise Ray reports each actor's death on stdout, which must hold only the JSON.
        patch("ray._private.worker._worker_logs_enabled", False),
    ):
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold an earlier deployment's token
        try:
            yield _init_driver(address)
        finally:
            ray.shutdown()


def _init_driver(address: str) -> str | None:
    namespace = f"disagg-{secrets.token_hex(4)}"
    try:
        context = ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        raise Refused(
            f"The Ray cluster at {address} did not accept this host's token. Put the cluster's in RAY_AUTH_TOKEN "
            "(`ray get-auth-token` on its head prints it), or set RAY_AUTH_MODE=disabled if it has none."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        message = str(error.__cause__ or error).strip()
        reason = message.partition("\n")[0].rstrip(".")
        raise Refused(
            f"Cannot join the Ray cluster at {address}: {reason}. Run this on one of its nodes, with the same Ray."
        ) from None
    make_own_logs_private()
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


def _probe(address: str) -> str:
    """Returns the head's IP address if it answers. Ray itself would retry a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise Refused(f"--address {address!r} is not HOST:PORT. Give the address that `ray start --head` printed.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        raise Refused(
            f"No Ray cluster answers at {address} ({error}). Check --address, or leave it out for a private Ray."
        ) from None
