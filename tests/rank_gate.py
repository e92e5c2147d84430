"""Holds new ranks in their start, so that a test can act during it however fast the machine is."""

from contextlib import contextmanager

SITECUSTOMIZE = """
import os, sys, time

class RankGate:
    @staticmethod
    def find_spec(name, *_):
        while name == "disagg.worker.worker" and os.path.exists({flag!r}):
            time.sleep(0.05)

sys.meta_path.insert(0, RankGate)
"""


class RankGate:
    def __init__(self, folder):
        """Adds to the folder's sitecustomize.py. The launch needs `env`."""
        self.env = {"PYTHONPATH": str(folder)}
        self._flag = folder / "gate-is-closed"
        with (folder / "sitecustomize.py").open("a") as file:
            file.write(SITECUSTOMIZE.format(flag=str(self._flag)))

    @contextmanager
    def closed(self):
        """A rank that starts meanwhile waits in `RankActor.listen`."""
        self._flag.touch()
        try:
            yield
        finally:
            self._flag.unlink()
