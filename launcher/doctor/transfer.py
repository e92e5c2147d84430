"""Makes a real hand-off between two new processes, on the first two GPUs if there are any."""

import multiprocessing
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from launcher.doctor.finding import Finding
from launcher.doctor.transfer_end import run_end
from launcher.links import link_warning
from launcher.text import format_rate
from topology.inventory import Gpu, format_size
from topology.plan import RankPlan

DEADLINE = 180.0


def try_transfer(gpus: Sequence[Gpu]) -> Finding:
    places = [RankPlan("here", gpus[end % len(gpus)] if gpus else None) for end in (0, 1)]
    path = " to ".join(f"GPU {place.gpu.id}" if place.gpu else "host memory" for place in places)
    try:
        size, rate = _hand_off([place.gpu.uuid or "" for place in places if place.gpu])
    except RuntimeError as error:
        return Finding("transfer", "fail", f"{path}: {error}. Run again with UCX_LOG_LEVEL=info, or without UCX_TLS.")
    detail = f"{format_size(size)} of KV arrived intact, {path}; the link moves {format_rate(rate)}"
    warning = link_warning(places, rate)
    return Finding("transfer", "warn", f"{detail}, {warning}") if warning else Finding("transfer", "ok", detail)


def _hand_off(uuids: list[str]) -> tuple[int, float]:
    context = multiprocessing.get_context("spawn")
    processes, waiting = [], []
    results: list[tuple[int, float]] = []
    try:
        for sending, peer in zip((True, False), context.Pipe(), strict=True):
            ours, theirs = context.Pipe()
            visible = ",".join(dict.fromkeys(uuids if sending else reversed(uuids)))
            process = context.Process(target=run_end, args=(sending, visible, peer, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            waiting.append(ours)
        deadline = time.monotonic() + DEADLINE
        while len(results) < len(waiting):
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RuntimeError(f"no result after {DEADLINE:g} s")
            results += map(_result, (each for each in waiting if each in ready))
        return max(results, key=lambda result: result[1])  # the sender's, as only it has timed the link
    finally:
        for process in processes:
            process.kill()
            process.join()


def _result(connection: Connection) -> tuple[int, float]:
    try:
        result: tuple[int, float] | str = connection.recv()
    except EOFError:
        raise RuntimeError("a process crashed") from None
    if isinstance(result, str):
        raise RuntimeError(result)
    return result
