"""Reads a launch's logs as they grow: for `disagg logs`, and for the terminal of a launch in the foreground."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ECHO_SECONDS = 0.3
NOT_ECHOED = ("launcher", "ray")  # the launcher writes to the terminal itself


class LogReader:
    def __init__(self, folder: Path, is_wanted: Callable[[str], bool], with_names: bool) -> None:
        """`is_wanted` gets a log's name, such as decode-0. `with_names` puts that before each line."""
        self._folder = folder
        self._is_wanted = is_wanted
        self._with_names = with_names
        self._offsets: dict[Path, int] = {}

    def skip_to_end(self) -> None:
        self._offsets = {path: path.stat().st_size for path in self._paths()}

    def copy_to(self, output: TextIO) -> None:
        """Writes whatever is new."""
        for path in self._paths():
            prefix = f"{path.stem} | " if self._with_names else ""
            offset = self._offsets.get(path, 0)
            with suppress(FileNotFoundError), path.open("rb") as file:  # it is being rotated
                was_rotated = path.stat().st_size < offset
                file.seek(0 if was_rotated else offset)
                output.writelines(prefix + line.decode(errors="replace") for line in file)
                self._offsets[path] = file.tell()
        output.flush()

    def _paths(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*.log") if self._is_wanted(path.stem))


class LogEcho:
    """Copies the services' logs to stderr. It has its own thread, so that a slow terminal blocks nothing else."""

    def __init__(self, folder: Path) -> None:
        self._reader = LogReader(folder, lambda name: name not in NOT_ECHOED, with_names=True)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="log echo", daemon=True)

    def start(self) -> None:
        self._reader.skip_to_end()
        self._thread.start()

    def close(self) -> None:
        """Copies the last lines."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2)

    def _run(self) -> None:
        # Bypass sys.stderr, because a blocked write would hold its lock and keep Python from exiting.
        with (
            suppress(OSError),  # the terminal or pipe has closed
            open(sys.stderr.fileno(), "w", buffering=1, errors="backslashreplace", closefd=False) as terminal,
        ):
            is_last = False
            while not is_last:
                is_last = self._closing.wait(ECHO_SECONDS)
                self._reader.copy_to(terminal)
