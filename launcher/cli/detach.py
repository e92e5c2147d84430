"""Moves a launch into the background, but only once it is ready: until then it shows its progress and errors."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def detach() -> Callable[[str], None]:
    """Returns only in the background process, with the function that releases the terminal and the command."""
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
        status = 0 if os.read(waiting, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.close(waiting)
    os.setsid()

    def let_go(folder: str) -> None:
        with open(os.devnull) as nothing, Path(folder, "launcher.stderr").open("a") as rest:
            for stream, replacement in ((0, nothing), (1, rest), (2, rest)):
                os.dup2(replacement.fileno(), stream)
        try:
            os.write(ready, b"!")
        except BrokenPipeError:
            sys.exit("The command that launched this was killed before it was ready.")
        os.close(ready)

    return let_go
