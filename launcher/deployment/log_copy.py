"""Copies an actor's output from its node into the launch's folder, where it outlives the actor and Ray."""

import asyncio
from contextlib import suppress
from pathlib import Path

from ray.exceptions import RayError

from launcher.cluster.nodes import ClusterNode

ROTATE_BYTES = 64 << 20
RAY_MARKERS = (b":job_id:", b":actor_name:", b":task_name:", b":task_attempt")


class LogCopy:
    def __init__(self, node: ClusterNode, source: str, prefix: str) -> None:
        self._node, self._source, self._prefix = node, source, prefix.encode()
        self._offset = 0
        self._unfinished = b""
        self._turn = asyncio.Lock()

    async def catch_up(self, target: Path, *, last: bool = False) -> None:
        async with self._turn:
            with suppress(RayError, TimeoutError, OSError):  # a lost node or a full disk must not stop supervision
                while data := await asyncio.wait_for(self._node.agent.read.remote(self._source, self._offset), 5):
                    self._offset += len(data)
                    *lines, self._unfinished = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
                    self._append(target, lines)
                if last:
                    self._append(target, [self._unfinished])

    def _append(self, target: Path, lines: list[bytes]) -> None:
        if target.exists() and target.stat().st_size > ROTATE_BYTES:
            target.rename(target.with_suffix(".old"))
        with target.open("ab") as file:
            file.writelines(self._prefix + line + b"\n" for line in lines if line and not line.startswith(RAY_MARKERS))
