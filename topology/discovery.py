"""Discovers this host's GPUs, cores and memory, and applies CUDA_VISIBLE_DEVICES. Never creates a CUDA context."""

import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, takewhile
from typing import Any

import psutil
import pynvml

from topology.cgroup import memory_headroom
from topology.errors import Refused
from topology.inventory import Gpu, GpuId, Inventory, Node, parse_gpu_ids

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
LIST_TERMINATORS = {"", "-1", "none", "void", "nodevfiles"}  # the usual ways to hide all GPUs, or all that follow


def local_node(*, with_gpus: bool = True) -> Node:
    """Lists every GPU of the host. `apply_visible_devices` drops the hidden ones."""
    gpus = _discover_gpus() if with_gpus else ()
    cores = tuple(sorted(os.sched_getaffinity(0)))
    available = psutil.virtual_memory().available
    headroom = memory_headroom()
    return Node(socket.gethostname(), gpus, cores, available if headroom is None else min(available, headroom))


def read_visible_devices(environ: Mapping[str, str]) -> tuple[GpuId, ...] | None:
    """Parses CUDA_VISIBLE_DEVICES as CUDA does. None if it is unset; empty if it hides every GPU."""
    if VISIBLE_DEVICES not in environ:
        return None
    entries = [entry.strip(" \"'") for entry in environ[VISIBLE_DEVICES].split(",")]
    visible = ",".join(takewhile(lambda entry: entry.lower() not in LIST_TERMINATORS, entries))
    try:
        return parse_gpu_ids(visible) if visible else ()
    except Refused as error:
        raise Refused(f"{VISIBLE_DEVICES}: {error}.") from None


def apply_visible_devices(node: Node, environ: Mapping[str, str]) -> Node:
    if not node.gpus:
        return node
    visible = read_visible_devices(environ)
    if visible is None:
        return node
    # By default, CUDA numbers GPUs fastest first and NVML by PCI bus. The orders agree only for identical GPUs.
    orders_agree = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.product for gpu in node.gpus}) == 1
    if not orders_agree and any(isinstance(gpu_id, int) for gpu_id in visible):
        raise Refused(
            f"{VISIBLE_DEVICES}={environ[VISIBLE_DEVICES]} is ambiguous: this host has GPUs of several kinds, which "
            "CUDA and nvidia-smi number differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs (nvidia-smi -L)."
        )
    return Inventory((node,)).select_gpus(visible, VISIBLE_DEVICES).nodes[0]


def _discover_gpus() -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
        try:
            return tuple(_gpus_and_mig_slices())
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return ()
    except pynvml.NVMLError as error:
        raise Refused(f"NVML cannot list the GPUs ({error}). Check nvidia-smi, or use --device cpu.") from None


def _gpus_and_mig_slices() -> Iterator[Gpu]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    islands = _nvlink_islands(handles)
    for index, handle in enumerate(handles):
        mig_mode = _query_optional(pynvml.nvmlDeviceGetMigMode, handle)
        capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
        if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            yield _describe_gpu(handle, index, islands[index], capability)
            continue
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            mig_slice = _query_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
            if mig_slice is not None:
                yield _describe_gpu(mig_slice, pynvml.nvmlDeviceGetUUID(mig_slice), islands[index], capability)


def _describe_gpu(handle: Any, gpu_id: GpuId, island: int, capability: tuple[int, ...]) -> Gpu:
    product = pynvml.nvmlDeviceGetName(handle)
    gpu = Gpu(gpu_id, pynvml.nvmlDeviceGetUUID(handle), island=island, product=product, capability=capability)
    memory = _query_optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return gpu if memory is None else replace(gpu, memory_total=memory.total, memory_free=memory.free)


def _nvlink_islands(handles: list[Any]) -> list[int]:
    """Labels each GPU with its NVLink island (connected component). Queries GPU pairs, so NVSwitch counts too."""
    islands = list(range(len(handles)))
    nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    for a, b in combinations(range(len(handles)), 2):
        if _query_optional(pynvml.nvmlDeviceGetP2PStatus, handles[a], handles[b], nvlink) == pynvml.NVML_P2P_STATUS_OK:
            islands = [islands[a] if island == islands[b] else island for island in islands]
    if len(set(islands)) == len(islands):
        return [0] * len(islands)  # with no NVLink at all, no group of GPUs is better than another
    return islands


def _query_optional(query: Any, *arguments: Any) -> Any:
    """Runs an NVML query. None if the GPU lacks the feature, or a container lacks the permission."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
        return None
