"""A launch's owner-only folder: its state file and its logs. It stays for a while after the launch has ended."""

import os
import secrets
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.processes.identity import ProcessId
from topology.errors import Refused

ENDED_RECORDS_KEPT = 20


class Record(msgspec.Struct):
    folder: str
    port: int  # the API's; 0 until the router has picked one
    launcher: ProcessId
    drain_timeout: float
    token: str
    control_port: int | None = None
    keepers: list[ProcessId] = []

    @classmethod
    def create(cls, port: int, drain_timeout: float) -> "Record":
        try:
            _root().mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix=f"{time.time_ns()}-", dir=_root())
        except OSError as error:
            raise Refused(f"Cannot write to {_root()}: {error.strerror}. Set XDG_STATE_HOME to a folder.") from None
        for ended in [record for record in all_records() if not record.running][ENDED_RECORDS_KEPT:]:
            shutil.rmtree(ended.folder, ignore_errors=True)
        record = cls(folder, port, ProcessId.of(os.getpid()), drain_timeout, secrets.token_urlsafe(32))
        record.save()
        return record

    @property
    def running(self) -> bool:
        return not Path(self.folder, "ended").exists() and any(each.alive for each in (self.launcher, *self.keepers))

    def log(self, name: str) -> Path:
        return Path(self.folder, f"{name}.log")

    def save(self) -> None:
        self.write_private("state.draft", msgspec.json.encode(self)).rename(Path(self.folder, "state.json"))

    def write_private(self, name: str, content: bytes) -> Path:
        path = Path(self.folder, name)
        path.touch(mode=0o600)
        path.write_bytes(content)
        return path

    def end(self) -> None:
        """The launcher's process may live on, to launch again."""
        with suppress(FileNotFoundError):
            Path(self.folder, "ended").touch()


def all_records() -> list[Record]:
    """Newest first."""
    records = []
    for path in sorted(_root().glob("*/state.json"), reverse=True):
        with suppress(OSError, msgspec.DecodeError):
            records.append(msgspec.json.decode(path.read_bytes(), type=Record))
    return records


def find_running(port: int) -> Record | None:
    return next((record for record in all_records() if record.port == port and record.running), None)


def none_on(port: int) -> str:
    others = ", ".join(str(record.port) for record in all_records() if record.running)
    return f"No deployment is running on port {port}. " + (
        f"Give --port one of: {others}." if others else "Start one with `disagg launch`."
    )


def _root() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state.absolute() / "disagg" / socket.gethostname()  # hosts may share a home
