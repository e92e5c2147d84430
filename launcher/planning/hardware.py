"""Decides which hardware a deployment may use."""

import os
from dataclasses import replace

from launcher.config.inventory_file import read_inventory
from launcher.config.schema import DeploymentConfig
from topology.discovery import local_node
from topology.errors import Refused
from topology.gpu_ids import format_gpu_ids, select_gpus
from topology.inventory import Gpu, GpuId, Inventory
from topology.mask import MASK, apply_mask, read_mask


def find_hardware(config: DeploymentConfig, trust: bool, cluster: Inventory | None) -> tuple[Inventory, list[str]]:
    """The inventory, with no GPU in it if the deployment runs on the CPU, and notes."""
    if config.inventory and not trust:
        raise Refused("--inventory is for `disagg plan` and --dry-run. To launch on several nodes, use --address.")
    given = cluster or (read_inventory(config.inventory) if config.inventory else None)
    if config.device == "cpu":
        nodes = given.nodes if given else (local_node(with_gpus=False),)
        notes = ["--device cpu: the GPU options are ignored."] if _named_gpus(config) or config.num_gpus else []
        return Inventory(tuple(replace(node, gpus=()) for node in nodes)), notes
    inventory, notes = (_narrow(given, config), []) if given else _this_host(config, trust)
    if not inventory.gpu_count and (config.device == "cuda" or _named_gpus(config)):
        raise Refused(
            f"GPUs were asked for, but there is none{'' if given else _mask_remark()}. "
            "Use --device cpu, or plan for other hardware with `disagg plan --num-gpus N`."
        )
    return inventory, notes


def _this_host(config: DeploymentConfig, trust: bool) -> tuple[Inventory, list[str]]:
    host = local_node()
    visible = Inventory((apply_mask(host, os.environ),))
    try:
        real = _narrow(visible, config, _mask_remark())
    except Refused:
        if not trust:
            raise
        real = Inventory((replace(host, gpus=()),))
    if real.gpu_count or not trust or not (assumed := _assumed_gpus(config)):
        return real, [f"{MASK} hides every GPU."] if host.gpus and not real.gpu_count else []
    gpus = tuple(Gpu(gpu_id, gpu_id if isinstance(gpu_id, str) else None) for gpu_id in assumed)
    note = f"Assuming GPUs {format_gpu_ids(assumed)}{_mask_remark()}: they are not all here, so memory is not checked."
    return Inventory((replace(host, gpus=gpus),)), [note]


def _narrow(inventory: Inventory, config: DeploymentConfig, remark: str = "") -> Inventory:
    if config.gpus:
        inventory = select_gpus(inventory, config.gpus, "--gpus" + remark)
    if config.num_gpus is None:
        return inventory
    if config.num_gpus > inventory.gpu_count:
        raise Refused(
            f"--num-gpus is {config.num_gpus}, but {inventory.gpu_count} are available{remark}. "
            "Lower it; only `disagg plan` and --dry-run assume GPUs that are not there."
        )
    slots = [(node.name, gpu) for node in inventory.nodes for gpu in node.gpus]
    kept = set(sorted(slots, key=lambda slot: slot[1].is_busy(config.gpu_memory_utilization))[: config.num_gpus])
    nodes = (
        replace(node, gpus=tuple(gpu for gpu in node.gpus if (node.name, gpu) in kept)) for node in inventory.nodes
    )
    return Inventory(tuple(nodes))


def _assumed_gpus(config: DeploymentConfig) -> tuple[GpuId, ...]:
    ids = config.gpus or read_mask(os.environ) or tuple(range(config.num_gpus or 0)) or _named_gpus(config)
    return ids[: config.num_gpus]


def _named_gpus(config: DeploymentConfig) -> tuple[GpuId, ...]:
    return config.gpus or tuple(dict.fromkeys((config.prefill.gpus or ()) + (config.decode.gpus or ())))


def _mask_remark() -> str:
    return f" (with {MASK}={os.environ[MASK]!r})" if MASK in os.environ else ""
