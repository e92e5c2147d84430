"""The memory that a rank gives back while it sleeps: a pool for its weights, and one for its sequences' state."""

import itertools
import math
import mmap
from contextlib import suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kv_transfer.cuda_driver import pin
from kv_transfer.virtual_memory import GpuRegion, HostRegion

MIN_REGION_BYTES = {"cuda": 1 << 20, "cpu": mmap.PAGESIZE}  # a GPU maps 2 MiB pages, so smaller tensors stay resident


class SleepPool:
    def __init__(self, device: torch.device, is_enabled: bool) -> None:
        """If it is not enabled, every tensor comes from torch's allocator, and none is ever released."""
        self._device = device
        self._min_bytes = MIN_REGION_BYTES[device.type] if is_enabled else math.inf
        self._regions: WeakValueDictionary[int, GpuRegion | HostRegion] = WeakValueDictionary()
        self._serials = itertools.count()
        self._backup: Tensor | None = None  # uint8; it is kept, as pinning takes longer than copying
        self._is_released = self._is_backed_up = False

    @property
    def num_bytes(self) -> int:
        """torch's memory statistics do not count these."""
        return sum(map(len, self._regions.values()))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes < self._min_bytes:
            return torch.empty(shape, dtype=dtype, device=self._device)
        region = GpuRegion(num_bytes) if self._device.type == "cuda" else HostRegion(num_bytes)
        self._regions[next(self._serials)] = region
        return region.as_tensor().view(dtype).view(shape)

    def release(self, *, keep_contents: bool) -> None:
        """With `keep_contents`, they wait in host memory."""
        if keep_contents and self._device.type == "cpu":
            return
        if keep_contents and not self._is_released:
            for tensor, backup in self._with_backups():
                backup.copy_(tensor)
            self._is_backed_up = True
        self._is_released = True
        for region in self._regions.values():
            region.release()

    def restore(self) -> None:
        """Raises MemoryError if the GPU lacks the room. Then call `release` or `restore` again."""
        for region in self._regions.values():
            region.restore()
        if self._is_backed_up:
            for tensor, backup in self._with_backups():
                tensor.copy_(backup)
        self._is_released = self._is_backed_up = False

    def _with_backups(self) -> list[tuple[Tensor, Tensor]]:
        tensors = [region.as_tensor() for region in self._regions.values()]
        if not tensors:
            return []
        if self._backup is None:
            self._backup = torch.empty(self.num_bytes, dtype=torch.uint8)
            with suppress(MemoryError):  # copies are only slower without it
                pin(self._backup, owner=self)
        return list(zip(tensors, self._backup.split([len(each) for each in tensors]), strict=True))
