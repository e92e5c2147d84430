"""Runs a `disagg` command in a fork of a process that has imported it, as the imports are most of a short command."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
# pytest is among them, as a fork imports __main__.
FORKS.set_forkserver_preload(["launcher.cli.changes", "requests", "rich.live", "pytest", __name__])


def run_forked(arguments, env, timeout):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as scratch:
        stdout, stderr, status = (Path(scratch, name) for name in ("stdout", "stderr", "status"))
        process = FORKS.Process(target=_run, args=(arguments, env, stdout, stderr, status))
        process.start()
        process.join(timeout)
        if not status.exists():  # `exitcode` would not do: threads that start forks race to read it
            process.kill()
            raise subprocess.SubprocessError(f"disagg {arguments} hung or was killed: {stderr.read_text()}")
        return subprocess.CompletedProcess(arguments, int(status.read_text()), stdout.read_text(), stderr.read_text())


def _run(arguments, env, stdout, stderr, status):
    from launcher.cli import main

    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["disagg", *arguments]
    for stream, path in ((sys.stdout, stdout), (sys.stderr, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    try:
        main()  # always raises SystemExit
    except SystemExit as stop:
        status.write_text(str(stop.code or 0))
    except Exception:
        traceback.print_exc()
        status.write_text("1")
