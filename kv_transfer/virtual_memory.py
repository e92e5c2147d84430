"""Memory that can be given back and taken again at the same address, so that CUDA graphs survive in between."""

import mmap
import weakref
from typing import Any

import torch
from torch import Tensor


class HostRegion(mmap.mmap):
    """Pages of host memory. After `release` they read as zeros."""

    def __new__(cls, num_bytes: int) -> "HostRegion":
        return super().__new__(cls, -1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def as_tensor(self) -> Tensor:
        """uint8 [bytes]. The tensor keeps the region alive."""
        return torch.frombuffer(self, dtype=torch.uint8)

    def release(self) -> None:
        self.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """The kernel provides each page when it is next touched."""


class GpuRegion:
    """A range of addresses on the current GPU, backed through CUDA's virtual memory API."""

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes = num_bytes
        self._range = _AddressRange(num_bytes, torch.cuda.current_device())
        weakref.finalize(self, self._range.free).atexit = False
        self._range.map()
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (int(self._range.address), False),
            "version": 3,
        }

    def __len__(self) -> int:
        return self._num_bytes

    def as_tensor(self) -> Tensor:
        """uint8 [bytes]. The tensor keeps the region alive."""
        return torch.as_tensor(self)

    def release(self) -> None:
        """Until `restore`, a kernel that touches the region faults."""
        self._range.unmap()

    def restore(self) -> None:
        """Raises MemoryError if the GPU is full. The contents are undefined."""
        self._range.map()


class _AddressRange:
    def __init__(self, num_bytes: int, device: int) -> None:
        from cuda.bindings import driver  # torch's CUDA builds bring it, and CPU installs lack it

        torch.cuda.synchronize()  # makes the device's context current on this thread
        self._driver = driver
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page_bytes = self._call("cuMemGetAllocationGranularity", self._properties, minimum)
        self._size = -(-num_bytes // page_bytes) * page_bytes
        self._is_mapped = False
        self.address = self._call("cuMemAddressReserve", self._size, 0, 0, 0)

    def map(self) -> None:
        if self._is_mapped:
            return
        memory = self._call("cuMemCreate", self._size, self._properties, 0)
        try:
            self._call("cuMemMap", self.address, self._size, 0, memory, 0)
        finally:
            self._call("cuMemRelease", memory)  # the mapping keeps it allocated
        self._is_mapped = True
        self._call("cuMemSetAccess", self.address, self._size, [self._access], 1)

    def unmap(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize()  # launched work may still use it
            self._call("cuMemUnmap", self.address, self._size)
            self._is_mapped = False

    def free(self) -> None:
        self.unmap()
        self._call("cuMemAddressFree", self.address, self._size)

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"the GPU has no room for another {self._size >> 20} MiB")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}. Leave out --enable-sleep-mode")
        return results[0] if results else None
