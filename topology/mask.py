"""An inherited CUDA_VISIBLE_DEVICES, read as CUDA reads it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from topology.errors import Refused
from topology.gpu_ids import parse_gpu_ids, select_gpus
from topology.inventory import GpuId, Inventory, Node

MASK = "CUDA_VISIBLE_DEVICES"
TERMINATORS = {"", "-1", "none", "void", "nodevfiles"}  # the usual ways to hide all GPUs, or all that follow


def read_mask(environ: Mapping[str, str]) -> tuple[GpuId, ...] | None:
    """None if there is no mask; empty if it hides every GPU."""
    if MASK not in environ:
        return None
    entries = (entry.strip(" \"'") for entry in environ[MASK].split(","))
    visible = ",".join(takewhile(lambda entry: entry.lower() not in TERMINATORS, entries))
    try:
        return parse_gpu_ids(visible) if visible else ()
    except Refused as error:
        raise Refused(f"{MASK}: {error}.") from None


def apply_mask(node: Node, environ: Mapping[str, str]) -> Node:
    if not node.gpus or (mask := read_mask(environ)) is None:
        return node
    if not mask:
        return replace(node, gpus=())
    # CUDA numbers GPUs fastest first, NVML by bus. The two agree only among GPUs of one kind.
    orders_agree = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.product for gpu in node.gpus}) == 1
    if not orders_agree and any(isinstance(gpu_id, int) for gpu_id in mask):
        raise Refused(
            f"{MASK}={environ[MASK]} is ambiguous: this host has GPUs of several kinds, which CUDA and nvidia-smi "
            "number differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs (nvidia-smi -L)."
        )
    return select_gpus(Inventory((node,)), mask, MASK).nodes[0]
