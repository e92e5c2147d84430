"""Turns the signals that ask a process to end into an exception, so that `with` blocks unwind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(SystemExit):
    """Its code is the status that a shell gives a process killed by the signal."""


@contextmanager
def signals_raise() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        raise Stopped(128 + number)

    numbers = list(ENDING) if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
