"""A script: `keeper.py SCRATCH COMMAND...` runs the command, and lets none of its descendants outlive their owner.

The owner holds the other end of stdin, which the kernel closes however the owner ends. As a subreaper, the keeper
inherits every orphan below it, so its descendants are exactly the processes to end.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def keep(scratch: str, command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)  # a signal ends the loop below, and cannot interrupt the clean-up
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ray signals its whole group as it ends
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
        )
        while not select.select([sys.stdin.fileno(), signalled], [], [], 0.2)[0]:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child.pid:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
        return 0
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    finally:
        _end_descendants()
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def _end_descendants() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            os.wait()


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2:]))
