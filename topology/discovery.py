"""What this host has, from NVML and the operating system. Creates no CUDA context."""

import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import psutil
import pynvml

from topology.errors import Refused
from topology.inventory import Gpu, GpuId, Node


def local_node(*, with_gpus: bool = True) -> Node:
    """Every GPU of the host: topology.mask narrows them to CUDA_VISIBLE_DEVICES."""
    cores = tuple(sorted(os.sched_getaffinity(0)))
    return Node(socket.gethostname(), _gpus() if with_gpus else (), cores, psutil.virtual_memory().available)


def _gpus() -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
        try:
            return tuple(_enumerate())
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return ()
    except pynvml.NVMLError as error:
        raise Refused(f"NVML cannot list the GPUs ({error}). Check nvidia-smi, or use --device cpu.") from None


def _enumerate() -> Iterator[Gpu]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    for index, (handle, island) in enumerate(zip(handles, _islands(handles), strict=True)):
        mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            yield _describe(handle, index, island)
            continue
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            if (part := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is not None:
                yield _describe(part, pynvml.nvmlDeviceGetUUID(part), island)


def _describe(handle: Any, gpu_id: GpuId, island: int) -> Gpu:
    gpu = Gpu(gpu_id, pynvml.nvmlDeviceGetUUID(handle), island=island, product=pynvml.nvmlDeviceGetName(handle))
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return gpu if memory is None else replace(gpu, memory_total=memory.total, memory_free=memory.free)


def _islands(handles: list[Any]) -> list[int]:
    """Asks about pairs, not links, so that a path through an NVSwitch counts like a bridge."""
    islands = list(range(len(handles)))
    for a, b in combinations(range(len(handles)), 2):
        status = _optional(pynvml.nvmlDeviceGetP2PStatus, handles[a], handles[b], pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            islands = [islands[a] if island == islands[b] else island for island in islands]
    # With no NVLink at all, any GPUs go together as well as any others.
    return islands if len(set(islands)) < len(islands) else [0] * len(islands)


def _optional(query: Any, *arguments: Any) -> Any:
    """None where the GPU lacks the feature, or a container may not ask."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
        return None
