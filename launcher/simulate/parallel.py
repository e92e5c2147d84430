"""Runs simulations on all of this host's cores."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from launcher.errors import Failed
from launcher.processes import signals_raise

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[], object]
) -> list[Result]:
    """Forks a process for each item, so only results are pickled. A `Pool` would hang if one were killed."""

    def work(item: Item, pipe: Connection) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        pipe.send(function(item))

    results: dict[int, Result] = {}
    waiting = deque(enumerate(items))
    running: dict[Any, tuple[int, BaseProcess]] = {}  # by the pipe that the result comes from
    with signals_raise():
        try:
            while waiting or running:
                while waiting and len(running) < len(os.sched_getaffinity(0)):
                    index, item = waiting.popleft()
                    reader, writer = multiprocessing.Pipe(duplex=False)
                    process = multiprocessing.get_context("fork").Process(target=work, args=(item, writer))
                    with writer:
                        process.start()
                    running[reader] = index, process
                for pipe in wait(running):
                    results[running[pipe][0]] = _receive(pipe, running[pipe][1])
                    del running[pipe]
                    on_done()
        finally:
            for _, unfinished in running.values():
                unfinished.kill()
                unfinished.join()
    return [results[index] for index in range(len(items))]


def _receive(pipe: Any, process: BaseProcess) -> Any:
    with pipe:
        try:
            result = pipe.recv()
        except EOFError:
            process.join()
            raise Failed(f"A simulation's process ended with status {process.exitcode}.") from None
    process.join()
    return result
