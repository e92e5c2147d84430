"""The only memory that peers write to. As no remote write touches the cache, a late one cannot corrupt it."""

import ctypes
import weakref

import torch

from kv_transfer.layout import KVLayout
from kv_transfer.staged_frame import slot_bytes_for

SLOTS = {"cuda": 6, "cpu": 16}
FRAME_BYTES = {"cuda": 128 << 20, "cpu": 2 << 20}


class StagingRing:
    def __init__(self, layout: KVLayout, device: torch.device) -> None:
        self.frame_bytes = max(FRAME_BYTES[device.type], layout.layers * layout.heads * layout.row_bytes("float32"))
        self.slot_bytes = slot_bytes_for(self.frame_bytes, layout)
        count, on_gpu = SLOTS[device.type], device.type == "cuda"
        size = count * self.slot_bytes
        self.memory = torch.as_tensor(_PlainCudaMemory(size)) if on_gpu else torch.zeros(size, dtype=torch.uint8)
        self.slots = self.memory.view(count, -1).unbind()
        # The GPU raises these flags in host memory, so that reading one takes no copy and no synchronization.
        self.corrupt = torch.zeros(count, 4, dtype=torch.int32, pin_memory=on_gpu).unbind()
        self.free = list(range(count))

    @property
    def in_use(self) -> int:
        return len(self.slots) - len(self.free)


class _PlainCudaMemory:
    """From the driver itself: CUDA IPC cannot share torch's expandable segments or its asynchronous pool."""

    def __init__(self, size: int) -> None:
        torch.cuda.synchronize()  # makes the device's context current on this thread
        driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        if status := driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)):
            raise MemoryError(f"no room on the GPU for {size >> 20} MiB of staging (CUDA error {status})")
        weakref.finalize(self, driver.cuMemFree_v2, pointer)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (pointer.value, False),
            "version": 3,
        }
