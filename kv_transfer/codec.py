"""Gathers frames from the cache and scatters them into it, with their checksums: the interface, and the CPU's."""

from typing import Protocol

import torch
import xxhash
from torch import Tensor

from kv_transfer.cache import KVTensor, slots_of
from kv_transfer.frame import Frame
from kv_transfer.staged_frame import StagedFrame


class Fence(Protocol):
    """A point in a device's work, as torch.cuda.Event is."""

    def query(self) -> bool: ...


class Passed:
    """The CPU's work is done when its call returns."""

    def query(self) -> bool:
        return True


class Codec(Protocol):
    def table(self, blocks: bytes) -> Tensor:
        """A hand-off's block ids (int32), where `pack` and `unpack` can read them."""

    def mark(self) -> Fence:
        """The model's work that has been launched so far."""

    def pack(self, staged: StagedFrame, table: Tensor) -> Fence: ...

    def unpack(self, staged: StagedFrame, table: Tensor, corrupt: Tensor) -> Fence:
        """By the time the fence passes, `corrupt[0]` has been set if a checksum was wrong."""

    def settle(self) -> None:
        """Orders the model's future work after the unpacking launched so far."""


class TorchCodec:
    def __init__(self, cache: KVTensor, block_size: int, first_head: int) -> None:
        self._cache, self._block_size, self._first_head = cache, block_size, first_head

    def table(self, blocks: bytes) -> Tensor:
        return torch.frombuffer(bytearray(blocks), dtype=torch.int32)

    def mark(self) -> Fence:
        return Passed()

    def pack(self, staged: StagedFrame, table: Tensor) -> Fence:
        region, slots = self._locate(staged.frame, table)
        rows = region.read(slots).to(staged.kv.values.dtype)
        staged.kv.values.copy_(rows.values)
        if staged.kv.scales is not None and rows.scales is not None:
            staged.kv.scales.copy_(rows.scales)
        staged.sums[:] = _checksum(staged)
        return Passed()

    def unpack(self, staged: StagedFrame, table: Tensor, corrupt: Tensor) -> Fence:
        region, slots = self._locate(staged.frame, table)
        region.write(slots, staged.kv)
        # Summed after the copy, so that a late write during the copy is caught too.
        corrupt[0] = (staged.sums != _checksum(staged)).any()
        return Passed()

    def settle(self) -> None:
        pass

    def _locate(self, frame: Frame, table: Tensor) -> tuple[KVTensor, Tensor]:
        heads = slice(frame.heads[0] - self._first_head, frame.heads[1] - self._first_head)
        return self._cache[slice(*frame.layers), slice(None), heads], slots_of(table, self._block_size, *frame.tokens)


def _checksum(staged: StagedFrame) -> int:
    return xxhash.xxh3_64_intdigest(staged.payload.numpy().data, seed=staged.frame.seed) >> 1
