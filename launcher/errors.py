"""The launcher's errors. The other one that users see is topology.errors.Refused, for bad input."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from topology.errors import Refused


class Failed(Exception):
    """A run or a check failed after it had started. The user sees the message, and the exit status is 1."""


def as_failure(error: BaseException, log: logging.Logger) -> Refused | Failed:
    """Returns an error to show the user. Any other type than these two is unexpected, so its traceback is logged."""
    if isinstance(error, Refused | Failed):
        return error
    log.error("Unexpected error", exc_info=error)
    return Failed(f"{type(error).__name__}: {error}")


@contextmanager
def refusing_unwritable(folder: Path, variable: str = "XDG_STATE_HOME") -> Iterator[None]:
    """Turns a failed write to `folder` into Refused. `variable` is the environment variable that moves the folder."""
    try:
        yield
    except OSError as error:
        raise Refused(
            f"Cannot write to {folder}: {error.strerror}. Make room there, or set {variable} to another folder."
        ) from None
