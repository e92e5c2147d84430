"""A launch's state file, which `status`, `down` and the other commands use to find the launcher and call it.

Each launch has an owner-only folder with the state file and the logs, which is kept for a while after it has ended.
This module imports no Ray, so that those commands start quickly.
"""

import hmac
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from launcher.errors import Failed, refusing_unwritable
from launcher.processes import ProcessId
from topology.errors import Refused

KeySource = Literal["in-force", "in-file", "admin-in-file"]
MAX_ENDED_RECORDS = 20
TEARDOWN_SECONDS = 30
ROUTER_PROCESS_NAME = "ray::RouterAct"  # Ray names a process after its actor, and the kernel truncates the name


class LaunchRecord(msgspec.Struct):
    """The contents of state.json."""

    folder: str
    port: int  # of the API; 0 until the supervisor has picked one
    launcher: ProcessId
    drain_timeout: float
    token: str  # for the control endpoint
    control_port: int | None = None
    subreapers: list[ProcessId] = []
    requests_cut_off: int = 0  # how many requests its shutdown ended with an error

    @classmethod
    def create(cls, port: int, drain_timeout: float) -> "LaunchRecord":
        root = _state_root()
        ended = [record for record in all_records() if not record.running]
        for record in ended[MAX_ENDED_RECORDS:]:
            shutil.rmtree(record.folder, ignore_errors=True)
        with refusing_unwritable(root):
            for each in (root.parent, root):  # another user with write access to either could plant a fake record
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
                each.chmod(0o700)
            folder = tempfile.mkdtemp(prefix=f"{time.time_ns()}-", dir=root)
        created = cls(folder, port, ProcessId.of(os.getpid()), drain_timeout, secrets.token_urlsafe(32))
        try:
            created.save()
        except Refused:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return created

    @property
    def processes(self) -> list[ProcessId]:
        """Once these have ended, so has every process that the launcher started itself."""
        return [self.launcher, *self.subreapers]

    @property
    def running(self) -> bool:
        return not Path(self.folder, "ended").exists() and any(process.alive for process in self.processes)

    def log_path(self, name: str) -> Path:
        return Path(self.folder, f"{name}.log")

    def save(self) -> None:
        draft = self.write_private("state.draft", msgspec.json.encode(self))
        with refusing_unwritable(draft.parent):
            draft.rename(Path(self.folder, "state.json"))

    def write_private(self, name: str, content: bytes) -> Path:
        path = Path(self.folder, name)
        with refusing_unwritable(path.parent):
            path.touch(mode=0o600)
            path.write_bytes(content)
        return path

    def remember_keys(self, source: KeySource, keys: Sequence[str]) -> None:
        """Stores a digest of the API keys that are in force, or that the config file had when it was last used.

        A flag or DISAGG_API_KEY may have replaced the file's keys because they leaked. `apply` uses these digests to
        avoid bringing them back when the same file is applied for another setting.
        """
        path = Path(self.folder, f"keys-{source}")
        with refusing_unwritable(path.parent):
            path.touch(mode=0o600)
            # Overwrite in place, which needs no free space. A truncated digest would make the file's keys look edited.
            with path.open("r+b") as file:
                file.write(self._digest(keys))

    def has_keys(self, source: KeySource, keys: Sequence[str]) -> bool:
        path = Path(self.folder, f"keys-{source}")
        return path.exists() and path.read_bytes() == self._digest(keys)

    def _digest(self, keys: Sequence[str]) -> bytes:
        return hmac.digest(self.token.encode(), msgspec.json.encode(keys), "sha256").hex().encode()

    def describe_cut_off(self) -> str:
        count = "1 request" if self.requests_cut_off == 1 else f"{self.requests_cut_off} requests"
        return f"{count} outlasted the drain (--drain-timeout {self.drain_timeout:g}) and got an error."

    def mark_ended(self) -> None:
        """The launcher's process can outlive a launch, as in `bench --sweep`, so its pid alone does not tell."""
        with suppress(OSError):
            Path(self.folder, "ended").touch()


def _state_root() -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state_home.absolute() / "disagg" / socket.gethostname()  # several hosts may share a home folder


def all_records() -> list[LaunchRecord]:
    """Newest first."""
    records = []
    for path in sorted(_state_root().glob("*/state.json"), reverse=True):
        with suppress(OSError, msgspec.DecodeError):
            if path.stat().st_uid == os.geteuid():  # a record directs signals and keys, so trust only our own
                records.append(msgspec.json.decode(path.read_bytes(), type=LaunchRecord))
    return records


def find_running(port: int) -> LaunchRecord | None:
    return next((record for record in all_records() if record.port == port and record.running), None)


def find_latest(port: int) -> LaunchRecord | None:
    """The launch that is running on the port, or else the last one that did.

    Port 0 matches any launch, because one that failed early has no port yet.
    """
    return find_running(port) or next((record for record in all_records() if port in (0, record.port)), None)


def check_no_unrecorded(port: int) -> None:
    """Raises Failed if a router serves the port. Call it when no record of a running launch has that port."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has ended, or is another user's
            if not process.name().startswith(ROUTER_PROCESS_NAME):
                continue
            listeners = [each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
            if any(each.laddr.port == port for each in listeners):
                raise Failed(
                    f"A deployment still serves port {port}, but its state file is not in {_state_root()}. "
                    f"If it was launched with another XDG_STATE_HOME, set that. Otherwise, {_how_to_end(process)}."
                )


def _how_to_end(router: psutil.Process) -> str:
    """On a private Ray, the launcher is an ancestor of the router, so we can find its pid. On a cluster, we cannot."""
    for parent, child in pairwise(reversed(router.parents())):
        if {"processes.py", "head.py"} <= {Path(word).name for word in child.cmdline()}:
            return f"end its launcher with `kill {parent.pid}`"
    return "end its `disagg launch` with Ctrl-C or SIGTERM"


def not_running_message(port: int) -> str:
    other_ports = ", ".join(str(record.port) for record in all_records() if record.running)
    advice = f"Give --port one of: {other_ports}." if other_ports else "Start one with `disagg launch`."
    return f"No deployment is running on port {port}. {advice}"


def running_record(port: int) -> LaunchRecord:
    """Raises Failed if no deployment is running on the port."""
    record = find_running(port)
    if record is None:
        check_no_unrecorded(port)
        raise Failed(not_running_message(port))
    return record


def call_launcher(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Calls the control endpoint. With a `body`, the call is a POST with no timeout."""
    import requests  # slow to import, and most commands do not need it

    record = running_record(port)
    if record.control_port is None:
        raise Failed(f"The deployment on port {port} is still starting Ray. Try again in a moment.")

    url = f"http://127.0.0.1:{record.control_port}{path}"
    with requests.Session() as session:
        session.trust_env = False  # the token must not go to a proxy
        session.headers["Authorization"] = f"Bearer {record.token}"
        try:
            if body is None:
                reply = session.get(url, timeout=(5, 10))
            else:
                reply = session.post(url, json=body, timeout=(5, None))
        except requests.RequestException:
            raise Failed(
                f"The launcher of port {port} (pid {record.launcher.pid}) does not answer. "
                f"See `disagg logs --port {port}`; `disagg down --port {port}` ends it."
            ) from None

    answer: dict[str, Any] = reply.json()
    if reply.status_code == 400:
        raise Refused(answer["error"])
    if not reply.ok:
        raise Failed(answer["error"])
    return answer


def stop_launcher(record: LaunchRecord) -> None:
    """Uses signals rather than HTTP, because they also work on a launcher that no longer answers."""
    record.launcher.signal(signal.SIGTERM)
    record.launcher.signal(signal.SIGCONT)  # in case it is suspended
    if not record.launcher.wait(record.drain_timeout + TEARDOWN_SECONDS):
        record.launcher.signal(signal.SIGKILL)
    for subreaper in record.subreapers:
        subreaper.signal(signal.SIGCONT)
    survivors = [process.pid for process in record.processes if not process.wait(60)]
    if survivors:
        raise Failed(f"Process {survivors[0]} or one below it survives SIGKILL. Look for a stuck GPU driver in dmesg.")
