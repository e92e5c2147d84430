"""The launcher's own log, which goes to stderr and to a file."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import refusing_unwritable
from launcher.ray.actors import LOG_FORMAT

UPDATE_SECONDS = 3
log = logging.getLogger("launcher.supervisor")  # the parent of every logger in this package


class ElapsedTimeFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return f"[{time.monotonic() - self._start:5.1f} s] {prefix}{super().format(record)}"


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    terminal = logging.StreamHandler(sys.stderr)
    terminal.setFormatter(ElapsedTimeFormatter())
    terminal.setLevel(logging.INFO)
    with refusing_unwritable(path.parent):
        file = logging.FileHandler(path, errors="backslashreplace")
    file.setFormatter(logging.Formatter(LOG_FORMAT))
    logging.raiseExceptions = False  # on a full disk, drop each line instead of printing a traceback for it
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.handlers = [terminal, file]
    try:
        yield
    except Exception as error:
        log.debug("error: %s", error)  # for the file only: the command prints it on the terminal
        raise
    finally:
        log.handlers = []
        with suppress(OSError):
            file.close()


class StartupProgress:
    """Logs each new stage at once, but rate-limits changes in brackets, as in "downloading (40% of 2 GiB)"."""

    def __init__(self) -> None:
        self._last_shown: dict[str, tuple[str, float]] = {}

    def show(self, name: str, stage: str) -> None:
        shown, shown_at = self._last_shown.get(name, ("", 0))
        is_new_stage = stage.partition(" (")[0] != shown.partition(" (")[0]
        update_is_due = stage != shown and time.monotonic() - shown_at > UPDATE_SECONDS
        if is_new_stage or update_is_due:
            self._last_shown[name] = (stage, time.monotonic())
            log.info("%s: %s", name, stage)
