"""Tracks the processes that we start, so that we can kill all of them and never a stranger's.

`ProcessTree` runs this file as a script, the subreaper, so it must not import anything from this project.
"""

import ctypes
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PRIVATE_UMASK = 0o077
LIBC = ctypes.CDLL(None)
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


class Stopped(SystemExit):
    """A signal asked this process to end. The code is the status that a shell would report."""


@contextmanager
def signals_raise() -> Iterator[None]:
    """Turns SIGINT, SIGTERM and SIGHUP into `Stopped`, so that `with` blocks unwind."""

    def stop(number: int, _frame: object) -> None:
        raise Stopped(128 + number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                previous[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def shell_status(wait_status: int) -> int:
    """A child's exit status as a shell reports it: 128 + N if signal N killed it."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def make_own_logs_private() -> None:
    """A shared Ray cluster writes each process's logs to world-readable files, which are named after its pid."""
    for file in psutil.Process().open_files():
        if re.search(rf"[-_]{os.getpid()}\.(out|err|log)$", file.path):
            with suppress(OSError):  # it has been rotated
                os.chmod(file.path, 0o600)


@dataclass(frozen=True)
class ProcessActivity:
    """The kernel's view of a process. Unlike a health check, this needs no answer from the process."""

    stopped: bool = False  # it, or one of its workers, is stopped by a signal
    runnable: bool = False  # one of its threads is on a core, or waits for one
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class ProcessId:
    """A pid with its start time. Unlike a bare pid, it cannot refer to a later process that reuses the pid."""

    pid: int
    birth: str  # see _start_time

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _start_time(pid) or "unknown")

    @property
    def alive(self) -> bool:
        return _start_time(self.pid) == self.birth

    def activity(self, worker_pids: Sequence[int] = ()) -> ProcessActivity:
        with suppress(psutil.Error, OSError):  # it has ended
            times = psutil.Process(self.pid).cpu_times()
            stopped = any(_stat_fields(f"/proc/{pid}")[:1] == [b"T"] for pid in (self.pid, *worker_pids))
            runnable = any(_stat_fields(thread)[:1] == [b"R"] for thread in Path(f"/proc/{self.pid}/task").iterdir())
            return ProcessActivity(stopped, runnable, times.user + times.system)
        return ProcessActivity()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)

    def wait(self, seconds: float) -> bool:
        """Returns whether the process ended in time."""
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.alive


def _stat_fields(folder: Path | str) -> list[bytes]:
    """The fields after the command's name in a process's or thread's `stat`; see proc(5). Empty if it has ended."""
    try:
        return Path(folder, "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _start_time(pid: int) -> str | None:
    """The boot id and the start time in ticks, which changing the clock does not affect. None once it has ended."""
    fields = _stat_fields(f"/proc/{pid}")
    # A zombie has ended only once its thread count is 1, since its other threads may still hold a GPU.
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id}/{int(fields[19])}"


class ProcessTree:
    """A command whose descendants all end at `close`, when the command exits, or when this process dies.

    The command runs under a Linux subreaper, which inherits every orphan below it, so none can escape. We hold the
    other end of the subreaper's stdin. The kernel closes that however we end, even by SIGKILL. The subreaper's parent
    is a second subreaper, its guard. If either of the two is killed, the other cleans up.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        output: IO[bytes] | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`output` takes stdout and stderr, which are otherwise ours. The folder `scratch` is removed at the end."""
        read_end, write_end = os.pipe()  # carries the subreaper's pid, and closes once it and its guard have ended
        self._pipe = os.fdopen(read_end, "rb")
        self._popen = subprocess.Popen(
            # -P keeps this folder off the import path, where its modules would hide real packages.
            [sys.executable, "-P", __file__, str(scratch or ""), str(write_end), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,  # Ctrl-C must reach only us, so that we can drain first
            umask=PRIVATE_UMASK,
            pass_fds=[write_end],
        )
        os.close(write_end)
        self.subreaper = ProcessId.of(int(self._pipe.readline() or self._popen.pid))  # it exits last

    @property
    def exit_status(self) -> int | None:
        """The command's status, as a shell would report it. None while it runs."""
        return self._popen.poll()

    def close(self) -> None:
        """Returns once the whole tree has ended."""
        assert self._popen.stdin
        self._popen.stdin.close()
        self.subreaper.signal(signal.SIGTERM)  # a fork of this process may still hold its stdin open
        self._popen.wait()
        if not self._pipe.closed:
            with self._pipe:
                self._pipe.read()


def _run_guard(scratch: str, pid_pipe: int, command: list[str]) -> int:
    """Forks the subreaper, and waits for it."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    guard_gone, held_by_guard = os.pipe()
    subreaper = os.fork()
    if subreaper == 0:
        os.close(held_by_guard)
        os.setpgid(0, 0)  # so that a signal to one process group cannot kill both
        return _run_subreaper(scratch, pid_pipe, guard_gone, command)
    _, wait_status = os.waitpid(subreaper, 0)
    _clean_up(scratch)
    return shell_status(wait_status)


def _run_subreaper(scratch: str, pid_pipe: int, guard_gone: int, command: list[str]) -> int:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)

    # A signal only writes to this pipe. So it ends the loop below, but cannot interrupt the clean-up.
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    try:
        os.write(pid_pipe, b"%d\n" % os.getpid())
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ray signals its whole process group as it ends
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        while True:
            told_to_stop, _, _ = select.select([sys.stdin.fileno(), signal_reader, guard_gone], [], [], 0.2)
            if told_to_stop:
                return 0
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == child.pid:
                return shell_status(wait_status)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    finally:
        _clean_up(scratch)


def _prctl(option: int, value: int) -> None:
    LIBC.prctl(option, value, 0, 0, 0)


def _clean_up(scratch: str) -> None:
    with suppress(ChildProcessError):  # os.wait raises it when no child is left
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            os.wait()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_run_guard(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
