"""Chooses each rank's node and cores when there is no GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence

from topology.errors import Refused
from topology.inventory import Inventory, Node, format_size
from topology.plan import RankPlan
from topology.wishes import Wish, Wishes, itemize_needs


def plan_on_cpus(inventory: Inventory, wishes: Wishes, running: Sequence[RankPlan]) -> list[list[RankPlan]]:
    """The ranks of each new instance, prefill first. An instance goes to the node with the most cores to spare."""
    old = {node.name: [rank for rank in running if rank.node == node.name] for node in inventory.nodes}
    new: dict[str, list[Wish]] = {node.name: [] for node in inventory.nodes}
    ranks = Counter(rank.node for rank in running)
    memory = {name: sum(rank.memory_bytes or 0 for rank in held) for name, held in old.items()}

    def crowding(node: Node, wish: Wish) -> tuple[bool, float]:
        overflows = node.memory is not None and memory[node.name] + _bytes(wish) * wish.size > node.memory
        return overflows, (ranks[node.name] + wish.size) / max(1, len(node.cores))

    homes = []
    for wish in wishes.sections:
        for _ in range(wish.instances):
            name = min(inventory.nodes, key=lambda node: crowding(node, wish)).name
            homes.append((wish, name))
            new[name] += [wish] * wish.size
            ranks[name] += wish.size
            memory[name] += _bytes(wish) * wish.size

    for node in inventory.nodes:
        if new[node.name] and node.memory is not None and memory[node.name] > node.memory:
            beside = f"; {len(old[node.name])} running ranks" if old[node.name] else ""
            raise Refused(
                f"The model does not fit: {node.name} has {format_size(node.memory)} of memory available, and needs "
                f"{format_size(memory[node.name])} ({itemize_needs(new[node.name])}{beside}). "
                "Use fewer instances, --dtype bfloat16, a smaller --kv-cache-memory, or a smaller model."
            )
    cores = {node.name: _divide_cores(node.cores, old[node.name], len(new[node.name])) for node in inventory.nodes}
    return [
        [RankPlan(name, None, next(cores[name]), memory_bytes=_bytes(wish) or None) for _ in range(wish.size)]
        for wish, name in homes
    ]


def _bytes(wish: Wish) -> int:
    return wish.need.total if wish.need else 0


def _divide_cores(cores: tuple[int, ...], running: Sequence[RankPlan], ranks: int) -> Iterator[tuple[int, ...]]:
    """Even shares of the least used cores, so ranks share only when cores run out."""
    load = Counter(core for rank in running for core in rank.cores)
    share, extra = divmod(len(cores), len(running) + ranks)
    for rank in range(ranks):
        chosen = sorted(cores, key=load.__getitem__)[: max(1, share + (rank < extra))]
        load.update(chosen)
        yield tuple(sorted(chosen))
