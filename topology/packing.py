"""Gives every rank its own GPU, and packs each instance onto the best-connected GPUs possible.

One NVLink island is best, then one node. An instance spans nodes only if it is larger than every node.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from topology.inventory import NodeGpu
from topology.plan import RoleRequirements, Section

GpuAssignment = dict[Section, list[list[NodeGpu]]]  # for each instance, its ranks' GPUs
Islands = list[list[NodeGpu]]


class InstanceCounts(NamedTuple):
    prefill: int
    decode: int


def pack_instances(
    gpus: Sequence[NodeGpu], prefill: RoleRequirements, decode: RoleRequirements, largest_node: int
) -> GpuAssignment | None:
    """Returns None if the instances do not fit. `largest_node` is the most GPUs on any node, free or not."""
    if prefill.total_ranks + decode.total_ranks > len(gpus):
        return None
    multi_node = [role for role in (prefill, decode) if role.instances and role.world_size > largest_node]
    if not multi_node:
        return _pack_within_nodes(gpus, prefill, decode)

    single_node = [role.with_instances(0) if role in multi_node else role for role in (prefill, decode)]
    for spanning in _ways_to_span_nodes(gpus, multi_node):
        taken = {gpu for instances in spanning.values() for instance in instances for gpu in instance}
        others = _pack_within_nodes([gpu for gpu in gpus if gpu not in taken], *single_node)
        if others is not None:
            return others | spanning
    return None


def group_by_node(gpus: Sequence[NodeGpu]) -> list[list[NodeGpu]]:
    return _group_by(gpus, lambda each: each.node)


def _group_by(gpus: Sequence[NodeGpu], key: Callable[[NodeGpu], object]) -> list[list[NodeGpu]]:
    groups: dict[object, list[NodeGpu]] = {}
    for gpu in gpus:
        groups.setdefault(key(gpu), []).append(gpu)
    return list(groups.values())


def _ways_to_span_nodes(gpus: Sequence[NodeGpu], roles: list[RoleRequirements]) -> Iterator[GpuAssignment]:
    """Yields placements of multi-node instances: on the largest nodes first, then sparing those for the other role."""
    node_sizes = {len(node) for node in group_by_node(gpus)}
    for preferred_size in sorted(node_sizes, reverse=True):
        nodes = sorted(group_by_node(gpus), key=lambda node: (len(node) > preferred_size, -len(node)))
        yield {role.section: [_take_nodes(nodes, role.world_size) for _ in range(role.instances)] for role in roles}


def _take_nodes(nodes: list[list[NodeGpu]], count: int) -> list[NodeGpu]:
    """Removes `count` GPUs from `nodes`: whole nodes in order, then the rest from the smallest node that has enough."""
    taken: list[NodeGpu] = []
    while len(taken) < count:
        missing = count - len(taken)
        node = nodes[0]
        if len(node) > missing:
            node = min((each for each in nodes if len(each) >= missing), key=len)
        nodes.remove(node)
        taken += node[:missing]
        if len(node) > missing:
            nodes.append(node[missing:])
    return taken


def _pack_within_nodes(
    gpus: Sequence[NodeGpu], prefill: RoleRequirements, decode: RoleRequirements
) -> GpuAssignment | None:
    nodes = [_group_by(node, lambda each: each.gpu.island) for node in group_by_node(gpus)]
    single_islands = [[island] for node in nodes for island in node]
    # From best to worst: every instance is within an island; only decode's are; only prefill's are; none need be.
    for groups, island_role in ((single_islands, None), (nodes, decode), (nodes, prefill), (nodes, None)):
        choices = [_decodes_beside_prefills(group, prefill, decode, island_role) for group in groups]
        packing = _solve_packing(choices, InstanceCounts(prefill.instances, decode.instances))
        if packing is None:
            continue
        assignment: GpuAssignment = {"prefill": [], "decode": []}
        for group, counts in zip(groups, packing, strict=True):
            turns = [(prefill, counts.prefill), (decode, counts.decode)]
            if island_role is decode:
                turns.reverse()  # the role that needs whole islands chooses first
            for role, count in turns:
                assignment[role.section] += [_take_closest(group, role.world_size) for _ in range(count)]
        return assignment
    return None


def _decodes_beside_prefills(
    group: Islands, prefill: RoleRequirements, decode: RoleRequirements, island_role: RoleRequirements | None
) -> list[int]:
    """Returns a list whose entry n is how many decode instances fit in the group alongside n prefill instances."""
    capacity = sum(len(island) for island in group)

    def most_instances(role: RoleRequirements) -> int:
        if role is island_role:
            return min(role.instances, sum(len(island) // role.world_size for island in group))
        return min(role.instances, capacity // role.world_size)

    most_decodes = most_instances(decode)
    return [
        min(most_decodes, (capacity - prefills * prefill.world_size) // decode.world_size)
        for prefills in range(most_instances(prefill) + 1)
    ]


def _solve_packing(choices: list[list[int]], wanted: InstanceCounts) -> list[InstanceCounts] | None:
    """How many instances go into each group, or None if no packing exists. Earlier groups fill first.

    This is bin packing with two item sizes, which dynamic programming solves exactly. `choices` has an entry from
    _decodes_beside_prefills for each group.
    """
    # room[k][n] is the number of decode instances that fit in groups k and later, alongside n prefill instances. A row
    # ends at the largest n that fits.
    room = [[0]]
    for group in reversed(choices):
        later = room[-1]
        best = [-1] * min(len(group) + len(later) - 1, wanted.prefill + 1)
        for prefills, decodes in enumerate(group):
            span = slice(prefills, prefills + len(later))
            pairs = zip(best[span], later, strict=False)
            best[span] = [old if old > decodes + rest else decodes + rest for old, rest in pairs]  # faster than max()
        room.append(best)
    room.reverse()
    if wanted.prefill >= len(room[0]) or room[0][wanted.prefill] < wanted.decode:
        return None

    packing = []
    left = wanted
    for group, later in zip(choices, room[1:], strict=True):
        # Put as many prefill instances here as possible, provided that the remainder fits in the later groups.
        prefills = max(
            n
            for n, decodes in enumerate(group)
            if 0 <= left.prefill - n < len(later) and decodes + later[left.prefill - n] >= left.decode
        )
        decodes = min(group[prefills], left.decode)
        packing.append(InstanceCounts(prefills, decodes))
        left = InstanceCounts(left.prefill - prefills, left.decode - decodes)
    return packing


def _take_closest(islands: Islands, count: int) -> list[NodeGpu]:
    """Removes `count` GPUs from the first island that has enough, or else from as few islands as possible."""
    taken: list[NodeGpu] = []
    for island in sorted(islands, key=lambda island: -min(len(island), count)):
        missing = count - len(taken)
        taken += island[:missing]
        del island[:missing]
    return taken
