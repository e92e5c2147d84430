"""Chooses each rank's GPU and its share of the memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from topology.disjoint import Placement, Slot, by_node, place_disjoint
from topology.errors import Refused
from topology.gpu_ids import format_gpu_ids, select_gpus
from topology.gpu_memory import SMALLEST_SHARE, divide_memory, held_fraction
from topology.inventory import Inventory, format_size
from topology.plan import RankPlan
from topology.shortage import explain_shortage
from topology.wishes import Section, Wish, Wishes


class GpuPlanner:
    def __init__(self, inventory: Inventory, wishes: Wishes, running: Sequence[RankPlan]) -> None:
        self.inventory = inventory
        self.wishes = wishes
        self.node_size = max(len(node.gpus) for node in inventory.nodes)
        self.load: Counter[Slot] = Counter()
        self.held: dict[Slot, float] = defaultdict(float)
        slots = {(node, gpu.id): (node, gpu) for node, gpu in _slots(inventory)}
        for rank in running:
            if rank.gpu and (slot := slots.get((rank.node, rank.gpu.id))):
                self.load[slot] += 1
                self.held[slot] += held_fraction(rank)
        self.busy = [slot for slot in slots.values() if not self.load[slot] and slot[1].is_busy(wishes.utilization)]
        self.notes = [
            f"Passed over {self._label((node, gpu))}: other processes leave {format_size(gpu.memory_free or 0)} of "
            f"{format_size(gpu.memory_total or 0)}, less than --gpu-memory-utilization {wishes.utilization:g}."
            for node, gpu in self.busy
        ]

    def plan(self) -> list[list[RankPlan]]:
        """The ranks of each new instance, prefill first."""
        pools = self._pools()
        placement: Placement = {}
        if pools["prefill"] == pools["decode"]:
            placement = self._place(pools["prefill"], *self.wishes.sections)
        else:
            for wish in self.wishes.sections:
                alone = [each if each is wish else replace(each, instances=0) for each in self.wishes.sections]
                placement[wish.section] = self._place(pools[wish.section], *alone)[wish.section]
        return self._with_memory([(wish, slots) for wish in self.wishes.sections for slots in placement[wish.section]])

    def _pools(self) -> dict[Section, list[Slot]]:
        """A section uses the GPUs named for it, or else those not named for the other."""
        named = {
            wish.section: _slots(select_gpus(self.inventory, wish.gpus, f"--{wish.section}-gpus"))
            for wish in self.wishes.sections
            if wish.gpus
        }
        claims = Counter(slot for slots in named.values() for slot in slots)
        if not self.wishes.share_gpus and (both := [gpu.id for (_, gpu), count in claims.items() if count > 1]):
            raise Refused(
                f"--prefill-gpus and --decode-gpus both name GPU {format_gpu_ids(dict.fromkeys(both))}. "
                "Give each role its own, or add --share-gpus."
            )
        rest = [slot for slot in _slots(self.inventory) if slot not in claims]
        if self.wishes.share_gpus and set(rest) <= set(self.busy):
            rest = _slots(self.inventory)
        busy = set(self.busy)
        return {
            w.section: [slot for slot in named.get(w.section, rest) if slot not in busy] for w in self.wishes.sections
        }

    def _place(self, pool: list[Slot], prefill: Wish, decode: Wish) -> Placement:
        free = [slot for slot in pool if not self.load[slot]]
        placement = place_disjoint(free, prefill, decode, self.node_size)
        if placement is not None:
            self.load.update(slot for instances in placement.values() for slots in instances for slot in slots)
            return placement
        if not (self.wishes.share_gpus and pool):
            shortage = explain_shortage(free, prefill, decode, self.node_size, in_use=len(pool) - len(free))
            raise Refused("\n".join([shortage, *self.notes]))
        return {wish.section: list(self._share(pool, wish)) for wish in (prefill, decode)}

    def _share(self, pool: list[Slot], wish: Wish) -> Iterator[list[Slot]]:
        """Each instance on the least loaded node, repeating a GPU only once it is on all of the node's."""
        nodes = by_node([slot for slot in pool if self._has_room(slot, wish)] or pool)
        loads = [sum(self.load[slot] for slot in node) for node in nodes]
        for _ in range(wish.instances):
            index = min(range(len(nodes)), key=lambda index: (loads[index] + wish.size) / len(nodes[index]))
            slots = list(islice(cycle(sorted(nodes[index], key=self.load.__getitem__)), wish.size))
            loads[index] += wish.size
            self.load.update(slots)
            yield slots

    def _has_room(self, slot: Slot, wish: Wish) -> bool:
        total = slot[1].memory_total
        return self.wishes.utilization - self.held[slot] >= (
            wish.need.total / total if wish.need and total else SMALLEST_SHARE
        )

    def _with_memory(self, instances: list[tuple[Wish, list[Slot]]]) -> list[list[RankPlan]]:
        tenants: dict[Slot, list[Wish]] = defaultdict(list)
        for wish, slots in instances:
            for slot in slots:
                tenants[slot].append(wish)
        fractions = {}
        for slot, wishes in tenants.items():
            shares, notes = divide_memory(self._label(slot), slot[1], wishes, self.wishes.utilization, self.held[slot])
            fractions[slot] = iter(shares)
            self.notes += notes
        return [
            [RankPlan(*slot, (), next(fractions[slot]), wish.need.fixed_total if wish.need else None) for slot in slots]
            for wish, slots in instances
        ]

    def _label(self, slot: Slot) -> str:
        return f"GPU {slot[1].id}" + (f" of {slot[0]}" if len(self.inventory.nodes) > 1 else "")


def _slots(inventory: Inventory) -> list[Slot]:
    return [(node.name, gpu) for node in inventory.nodes for gpu in node.gpus]
