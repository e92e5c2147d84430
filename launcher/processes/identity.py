"""A process's name for life: unlike a bare pid, it is never given to another."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessId:
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _birth(pid) or "unknown")

    @property
    def alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)

    def wait(self, seconds: float) -> bool:
        """Whether it ended in time."""
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.alive


def _birth(pid: int) -> str | None:
    """The boot and its tick at which the process began, which no change of the clock moves. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, threads, tick = fields[0], int(fields[17]), int(fields[19])
    if state in (b"Z", b"X") and threads <= 1:  # a zombie's other threads may still hold a GPU
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{tick}"
