"""The launcher's hands on a node: an actor for what must be done there, and outlive any rank."""

import asyncio
import os
import signal
from collections.abc import Mapping
from pathlib import Path

from disagg.checkpoint.hub import download
from launcher.processes.identity import ProcessId
from topology.discovery import local_node
from topology.inventory import Node

READ_LIMIT = 64 << 10  # small enough to travel inside Ray's reply


class NodeAgent:
    """Asynchronous, so that any number of instances can wait for one download."""

    def __init__(self) -> None:
        self._downloading = {weights: asyncio.Lock() for weights in (True, False)}
        self._progress = (0, 0)

    def __repr__(self) -> str:
        return "node agent"

    def hardware(self) -> Node:
        return local_node()

    async def download(self, model: str, weights: bool, env: Mapping[str, str]) -> Path:
        os.environ.update(env)
        on_progress = self._note_progress if weights else None
        async with self._downloading[weights]:  # whoever comes second finds it in the cache
            return await asyncio.to_thread(download, model, weights=weights, on_progress=on_progress)

    def download_progress(self) -> tuple[int, int]:
        return self._progress

    def read(self, path: str, offset: int) -> bytes:
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                return file.read(READ_LIMIT)
        except FileNotFoundError:
            return b""

    async def end(self, processes: list[ProcessId], keepers: list[ProcessId]) -> None:
        """By signal, as a frozen actor would not hear Ray ask. Keepers end by themselves, after their trees."""
        for process in processes:
            process.signal(signal.SIGKILL)
        while any(process.alive for process in (*processes, *keepers)):
            await asyncio.sleep(0.02)

    def _note_progress(self, done: int, total: int) -> None:
        self._progress = (done, total)
