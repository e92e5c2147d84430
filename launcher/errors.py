"""The launcher's errors, beside topology.errors.Refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from topology.errors import Refused


class Failed(Exception):
    """The run or check failed after it had started. The message is shown as it is, and the exit status is 1."""


@contextmanager
def refusing_unwritable(folder: Path, variable: str = "XDG_STATE_HOME") -> Iterator[None]:
    """For a launch's writes to the folder that `variable` chooses. A deployment that serves must not depend on any."""
    try:
        yield
    except OSError as error:
        raise Refused(
            f"Cannot write to {folder}: {error.strerror}. Make room there, or set {variable} to another folder."
        ) from None
