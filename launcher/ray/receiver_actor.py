"""The actor that receives a trainer's weights for one node. The launcher imports this, so torch is imported late."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from disagg.checkpoint.digests import hash_files
from disagg.checkpoint.sent_tensors import Broadcast
from disagg.settings import Address, Collectives, ReceivedFile
from launcher.ray.actors import SupervisedActor

if TYPE_CHECKING:
    from disagg.worker.trainer_group import TrainerGroup


class ReceiverActor(SupervisedActor):
    _group: "TrainerGroup"

    def join(self, backend: Collectives, master: Address | bytes, rank: int, size: int) -> None:
        from disagg.worker.trainer_group import TrainerGroup

        self._group = TrainerGroup(backend, master, rank, size)

    def receive(self, file: ReceivedFile, header: bytes, broadcasts: list[Broadcast], root: int) -> ReceivedFile:
        """Returns the file with its digest."""
        path = Path(file.path)
        if file.name not in os.readlink(path):
            raise ConnectionError("the node's agent has restarted")
        self._group.receive(path, header, broadcasts, root)
        return file._replace(digest=hash_files({file.name: path})[file.name])
