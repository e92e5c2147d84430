"""Says why the GPUs are too few, and what would fit on them."""

from collections.abc import Sequence
from dataclasses import replace

from topology.disjoint import Slot, by_node, place_disjoint
from topology.gpu_ids import format_gpu_ids
from topology.wishes import Wish


def explain_shortage(free: Sequence[Slot], prefill: Wish, decode: Wish, node_size: int, in_use: int) -> str:
    asked = [wish for wish in (prefill, decode) if wish.instances]
    needed = prefill.ranks + decode.ranks
    nodes = by_node(free)
    listing = [
        (f"{node[0][0]}: " if len(nodes) > 1 else "") + format_gpu_ids(gpu.id for _, gpu in node) for node in nodes
    ]
    text = f"Not enough GPUs: {' + '.join(map(str, asked))} = {needed} needed, {len(free)} available"
    if free:
        text += f" ({'; '.join(listing[:8])}{'; ...' if len(listing) > 8 else ''})"
    if any(wish.gpus for wish in (prefill, decode)):
        text += " given " + " and ".join(f"--{wish.section}-gpus" for wish in (prefill, decode) if wish.gpus)
    if needed <= len(free):
        text += ", but no packing keeps each instance within a node"
    if in_use:
        return f"{text}; running instances hold {in_use} more. Ask for fewer instances, or remove one first."
    if not free:
        return f"{text}. Provide more GPUs, or use --device cpu."
    remedies = ["add --share-gpus to put several ranks on one GPU"]
    if smaller := _largest_fit(free, [prefill, decode], node_size):
        remedies.insert(0, f"use {' '.join(map(_changed_flags, (prefill, decode), smaller)).strip()}, which fits")
    return f"{text}. Provide more GPUs, or {', or '.join(remedies)}."


def _largest_fit(free: Sequence[Slot], wishes: list[Wish], node_size: int) -> list[Wish] | None:
    while place_disjoint(free, wishes[0], wishes[1], node_size) is None:
        shrinkable = [wish for wish in wishes if wish.ranks > 1]
        if not shrinkable:
            return None
        # Fewer instances is the milder change: smaller ones may not hold the model.
        largest = max(shrinkable, key=lambda wish: (wish.instances > 1, wish.ranks))
        wishes[wishes.index(largest)] = _shrink(largest)
    return wishes


def _shrink(wish: Wish) -> Wish:
    if wish.instances > 1:
        return replace(wish, instances=wish.instances - max(1, wish.instances // 16))
    if wish.dp > 1 or wish.pp > 1:
        return replace(wish, dp=max(1, wish.dp // 2), pp=max(1, wish.pp // 2))
    return replace(wish, tp=max((tp for tp in wish.valid_tps if tp < wish.tp), default=wish.tp // 2))


def _changed_flags(old: Wish, new: Wish) -> str:
    changed = [name for name in ("instances", "tp", "dp", "pp") if getattr(old, name) != getattr(new, name)]
    return " ".join(f"--{new.section}-{name} {getattr(new, name)}" for name in changed)
