"""What the launcher says: on stderr, and in its log."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.actors.base import LOG_FORMAT

REPEAT_SECONDS = 3
log = logging.getLogger("launcher.deployment")


@contextmanager
def narrated(path: Path) -> Iterator[None]:
    terminal, file = logging.StreamHandler(sys.stderr), logging.FileHandler(path, errors="backslashreplace")
    terminal.setFormatter(_Stopwatch())
    terminal.addFilter(lambda record: record.levelno >= logging.INFO)
    file.setFormatter(logging.Formatter(LOG_FORMAT))
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.handlers = [terminal, file]
    try:
        yield
    except Exception as error:
        log.debug("error: %s", error)  # the command prints it
        raise
    finally:
        log.handlers = []
        file.close()


class Progress:
    """Says each new stage at once, and a stage's changing figure, which is in brackets, now and then."""

    def __init__(self) -> None:
        self._said: dict[str, tuple[str, float]] = {}

    def show(self, name: str, stage: str) -> None:
        last, when = self._said.get(name, ("", 0))
        is_new = stage.partition(" (")[0] != last.partition(" (")[0]
        if is_new or (stage != last and time.monotonic() - when > REPEAT_SECONDS):
            self._said[name] = stage, time.monotonic()
            log.info("%s: %s", name, stage)


class _Stopwatch(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def format(self, record: logging.LogRecord) -> str:
        warning = "warning: " if record.levelno >= logging.WARNING else ""
        return f"[{time.monotonic() - self._start:5.1f} s] {warning}{super().format(record)}"
