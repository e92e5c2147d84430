"""Gives every rank a GPU of its own, keeping each instance as close together as any packing allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from topology.inventory import Gpu
from topology.packing import Bin, pack
from topology.wishes import Section, Wish

Slot = tuple[str, Gpu]  # a node's name and one of its GPUs
Placement = dict[Section, list[list[Slot]]]  # for each instance, its ranks' slots


def place_disjoint(slots: Sequence[Slot], prefill: Wish, decode: Wish, node_size: int) -> Placement | None:
    """Only instances of more than `node_size` ranks span nodes."""
    if prefill.ranks + decode.ranks > len(slots):
        return None
    wide = [wish for wish in (prefill, decode) if wish.size > node_size and wish.instances]
    narrow = [replace(wish, instances=0) if wish in wide else wish for wish in (prefill, decode)]
    for spanning, rest in _span_nodes(slots, wide) if wide else [({}, slots)]:
        if (placement := _within_nodes(rest, *narrow)) is not None:
            return placement | spanning
    return None


def _span_nodes(slots: Sequence[Slot], wishes: list[Wish]) -> Iterator[tuple[Placement, Sequence[Slot]]]:
    """Ways to hand out whole nodes: the largest first, then sparing ever more of those for other instances."""
    for ceiling in sorted({len(node) for node in by_node(slots)}, reverse=True):
        nodes = sorted(by_node(slots), key=lambda node: (len(node) > ceiling, -len(node)))
        placement: Placement = {}
        for wish in wishes:
            placement[wish.section] = [_take_nodes(nodes, wish.size) for _ in range(wish.instances)]
        taken = {slot for instances in placement.values() for instance in instances for slot in instance}
        yield placement, [slot for slot in slots if slot not in taken]


def _take_nodes(nodes: list[list[Slot]], size: int) -> list[Slot]:
    taken: list[Slot] = []
    while missing := size - len(taken):
        node = nodes[0] if len(nodes[0]) <= missing else min((n for n in nodes if len(n) >= missing), key=len)
        nodes.remove(node)
        taken += node[:missing]
        if node[missing:]:
            nodes.append(node[missing:])
    return taken


def _within_nodes(slots: Sequence[Slot], prefill: Wish, decode: Wish) -> Placement | None:
    nodes = [_group(node, lambda slot: slot[1].island) for node in by_node(slots)]
    islands = [[island] for node in nodes for island in node]
    # Best first: every instance on one island; those of one section; neither.
    for groups, on_islands in ((islands, None), (nodes, decode), (nodes, prefill), (nodes, None)):
        bins = [_bin(group, prefill, decode, on_islands) for group in groups]
        packing = pack(bins, (prefill.size, decode.size), (prefill.instances, decode.instances))
        if packing is None:
            continue
        placement: Placement = {"prefill": [], "decode": []}
        for group, counts in zip(groups, packing, strict=True):
            shares = zip((prefill, decode), counts, strict=True)
            for wish, count in sorted(shares, key=lambda share: share[0] is not on_islands):
                placement[wish.section] += [_take_close(group, wish.size) for _ in range(count)]
        return placement
    return None


def _bin(islands: list[list[Slot]], prefill: Wish, decode: Wish, on_islands: Wish | None) -> Bin:
    def limit(wish: Wish) -> int:
        return sum(len(island) // wish.size for island in islands) if wish is on_islands else wish.instances

    return Bin(sum(map(len, islands)), (limit(prefill), limit(decode)))


def _take_close(islands: list[list[Slot]], size: int) -> list[Slot]:
    """From the first island with room, or else from as few as possible."""
    taken = list(chain.from_iterable(sorted(islands, key=lambda island: -min(len(island), size))))[:size]
    gone = set(taken)
    for island in islands:
        island[:] = [slot for slot in island if slot not in gone]
    return taken


def by_node(slots: Sequence[Slot]) -> list[list[Slot]]:
    return _group(slots, lambda slot: slot[0])


def _group(slots: Sequence[Slot], key: Callable[[Slot], object]) -> list[list[Slot]]:
    groups: dict[object, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(key(slot), []).append(slot)
    return list(groups.values())
