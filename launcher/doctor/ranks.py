"""A process for each GPU, which stands in for a rank. Each takes seconds to start, so all measurements share them."""

import multiprocessing
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from launcher.network import NCCL_DEFAULTS, choose_network
from launcher.planning.collectives import HOST_ID_VARIABLE, SOCKETS_ONLY

REPLY_SECONDS = 180.0


class ProbeFailed(Exception):
    pass


class Ranks:
    def __init__(self, uuids: Sequence[str]) -> None:
        """Each rank gets the GPU with that UUID, or the CPU for an empty one. Call `close` in any case."""
        context = multiprocessing.get_context("spawn")
        peers: list[dict[int, Connection]] = [{} for _ in uuids]
        for first, second in combinations(range(len(uuids)), 2):
            peers[first][second], peers[second][first] = context.Pipe()
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        for rank, uuid in enumerate(uuids):
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys([uuid, *uuids]))}
            if uuids.count(uuid) > 1:
                variables |= {HOST_ID_VARIABLE: f"disagg-rank-{rank}"} | SOCKETS_ONLY
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(variables, peers[rank], theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Calls a method of `Probes` on some ranks at once, each with its arguments. Returns their results."""
        pipes = [self._pipes[rank] for rank in arguments]
        results: dict[Any, Any] = {}
        deadline = time.monotonic() + REPLY_SECONDS
        try:
            for pipe, own in zip(pipes, arguments.values(), strict=True):
                pipe.send((method, own))
            while len(results) < len(pipes):
                readable = wait([pipe for pipe in pipes if pipe not in results], deadline - time.monotonic())
                if not readable:
                    raise ProbeFailed(f"no result after {REPLY_SECONDS:g} s")
                results |= {pipe: _receive(pipe) for pipe in pipes if pipe in readable}
        except (EOFError, OSError):
            raise ProbeFailed("a process crashed") from None
        return [results[pipe] for pipe in pipes]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _receive(pipe: Connection) -> Any:
    result = pipe.recv()
    if isinstance(result, ProbeFailed):
        raise result
    return result


def _serve(variables: dict[str, str], peers: dict[int, Connection], parent: Connection) -> None:
    os.dup2(2, 1)  # UCX and NCCL log to stdout, which must hold only the JSON
    _, network = choose_network(None, os.environ)
    os.environ.update(NCCL_DEFAULTS | dict(os.environ) | network | variables)
    probes = None
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            method, arguments = parent.recv()
            try:
                from launcher.doctor.probes import Probes  # torch must see the variables, and may be missing

                probes = probes or Probes("cuda" if variables["CUDA_VISIBLE_DEVICES"] else "cpu", peers)
                parent.send(getattr(probes, method)(*arguments))
            except Exception as error:
                parent.send(ProbeFailed(f"{type(error).__name__}: {error}".rstrip(".")))
