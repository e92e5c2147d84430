"""Runs simulations on all of this host's cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_job: Callable[[int], Any]  # forked workers inherit it, so neither the function nor the items are pickled


def _run_job(index: int) -> Any:
    return _job(index)


def map_in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    global _job

    def job(index: int) -> Result:
        return function(items[index])

    _job = job
    if items:
        num_workers = min(len(items), len(os.sched_getaffinity(0)))
        ignore_ctrl_c = signal.signal, (signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
        with multiprocessing.get_context("fork").Pool(num_workers, *ignore_ctrl_c) as pool:
            yield from pool.imap(_run_job, range(len(items)))
