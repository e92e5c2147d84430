"""The owner's side of a keeper."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from launcher.processes.identity import ProcessId


class KeptProcess:
    """A command whose whole process tree ends at `close`, when the command exits, or when this process dies."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        output: IO[bytes] | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`output` takes stdout and stderr, which are otherwise ours. The folder `scratch` is removed at the end."""
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("keeper.py")), str(scratch or ""), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,  # Ctrl-C is for the owner, who drains first
        )
        self.keeper = ProcessId.of(self._keeper.pid)  # the last of the tree to end

    @property
    def exit_status(self) -> int | None:
        """The command's, as a shell would give it. None while it runs."""
        return self._keeper.poll()

    def close(self) -> None:
        """Returns once the whole tree has ended."""
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.terminate()  # a fork of ours may hold the pipe open
        self._keeper.wait()
