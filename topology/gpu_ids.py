"""Lists of GPUs as people write them: 0,1,4-7, or UUIDs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from topology.errors import Refused
from topology.inventory import Gpu, GpuId, Inventory


def parse_gpu_ids(text: str) -> tuple[GpuId, ...]:
    ids: list[GpuId] = []
    for item in re.findall(r"[^,\s]+", re.sub(r"\s*-\s*", "-", text)):
        if span := re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item):
            first, last = int(span[1]), int(span[2] or span[1])
            if last < first:
                raise Refused(f"the range {item} runs backwards; write {last}-{first}")
            ids += range(first, last + 1)
        elif re.fullmatch(r"(GPU|MIG)-[\w/-]+", item, re.IGNORECASE):
            ids.append(item[:3].upper() + item[3:])
        else:
            raise Refused(f"{item!r} is not a GPU; give indices, ranges or UUIDs, such as 0,1,4-7 or GPU-5e1f")
    if not ids:
        raise Refused("no GPU is listed; give indices, ranges or UUIDs, such as 0,1,4-7")
    if repeated := [gpu_id for gpu_id, count in Counter(ids).items() if count > 1]:
        raise Refused(f"GPU {format_gpu_ids(repeated)} is repeated; list each once (--share-gpus lets ranks share)")
    return tuple(ids)


def format_gpu_ids(ids: Iterable[GpuId]) -> str:
    """The inverse of parse_gpu_ids."""
    parts = []
    for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0] if isinstance(pair[1], int) else pair):
        names = [str(gpu_id) for _, gpu_id in run]
        parts += [f"{names[0]}-{names[-1]}"] if len(names) > 2 else names
    return ",".join(parts)


def select_gpus(inventory: Inventory, ids: Sequence[GpuId], source: str) -> Inventory:
    """Keeps the GPUs that `source` names, in its order. An index names that GPU on every node."""
    chosen: dict[str, dict[Gpu, None]] = {node.name: {} for node in inventory.nodes}
    for gpu_id in ids:
        found = [(node.name, gpu) for node in inventory.nodes for gpu in node.gpus if _answers_to(gpu, gpu_id)]
        if not found:
            present = format_gpu_ids(dict.fromkeys(gpu.id for node in inventory.nodes for gpu in node.gpus))
            remedy = f"choose from {present}" if present else "there is no GPU to choose from (try --device cpu)"
            raise Refused(f"{source} names GPU {gpu_id}, which is not available; {remedy}.")
        if isinstance(gpu_id, str) and len(found) > 1:
            raise Refused(f"{source} names {gpu_id}, which {len(found)} UUIDs start with; give more of it.")
        for name, gpu in found:
            if gpu in chosen[name]:
                raise Refused(f"{source} names GPU {gpu.id} twice, the second time as {gpu_id}; list each once.")
            chosen[name][gpu] = None
    return Inventory(tuple(replace(node, gpus=tuple(chosen[node.name])) for node in inventory.nodes))


def _answers_to(gpu: Gpu, gpu_id: GpuId) -> bool:
    if gpu.id == gpu_id:
        return True
    return isinstance(gpu_id, str) and gpu.uuid is not None and gpu.uuid.lower().startswith(gpu_id.lower())
