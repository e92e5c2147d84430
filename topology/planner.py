"""The planner's entry point, and placement on CPUs. Placement on GPUs is in gpu_planner.py."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from topology.errors import DoesNotFit, Refused
from topology.gpu_planner import GpuPlanner
from topology.inventory import Inventory, Node, format_size
from topology.plan import DeploymentPlan, InstancePlan, RankPlan, Requirements, Role, RoleRequirements, itemize_memory

MAX_RANKS = 16384


def plan_deployment(
    inventory: Inventory, requirements: Requirements, running: Sequence[InstancePlan] = (), names: Sequence[str] = ()
) -> DeploymentPlan:
    """Places new instances around the `running` ones, which keep their resources and are not part of the result.

    New instances are named from `names`, prefill first, and then by the lowest unused numbers.
    """
    prefill, decode = requirements.roles
    total = prefill.total_ranks + decode.total_ranks
    if total > MAX_RANKS:
        raise Refused(f"{prefill} + {decode} = {total} ranks; a deployment has at most {MAX_RANKS}.")
    if not inventory.nodes:
        raise Refused("The inventory has no node to run on.")

    running_ranks = [rank for instance in running for rank in instance.ranks]
    notes: list[str] = []
    if requirements.device == "cpu":
        placed = _plan_on_cpus(inventory, requirements, running_ranks)
    else:
        planner = GpuPlanner(inventory, requirements, running_ranks)
        placed = planner.plan()
        notes += planner.notes

    given_names = iter(names)
    taken = {*names, *(instance.name for instance in running)}
    new_names = {role: unused_names(role, taken) for role in ("prefill", "decode", "colocated")}
    instances = []
    for shape, ranks in zip(requirements.per_instance(), placed, strict=True):
        role: Role = "colocated" if requirements.colocated else shape.section
        name = next(given_names, None) or next(new_names[role])
        gpus = tuple(rank.gpu.id for rank in ranks if rank.gpu)
        instances.append(
            InstancePlan(name, role, ranks[0].node, gpus, shape.tp, shape.dp, shape.pp, tuple(ranks), shape.section)
        )
    return DeploymentPlan(tuple(instances), (*notes, *_interconnect_notes(instances)))


def unused_names(role: str, taken: set[str]) -> Iterator[str]:
    for number in count():
        name = f"{role}-{number}"
        if name not in taken:
            yield name


def _interconnect_notes(instances: Sequence[InstancePlan]) -> Iterator[str]:
    across_nodes = []
    across_islands = []
    for instance in instances:
        islands = {(rank.node, rank.gpu.island) for rank in instance.ranks if rank.gpu}
        if len(instance.nodes) > 1:
            across_nodes.append(instance.name)
        elif len(islands) > 1:
            across_islands.append(instance.name)
    if across_nodes:
        yield f"Larger than any node, so their ranks talk over the network: {', '.join(across_nodes)}."
    if across_islands:
        yield f"Not within one NVLink island, so some of their ranks talk over PCIe: {', '.join(across_islands)}."


def _plan_on_cpus(
    inventory: Inventory, requirements: Requirements, running: Sequence[RankPlan]
) -> list[list[RankPlan]]:
    """The ranks of each new instance, prefill first. An instance goes to the node with the most cores to spare."""
    loads = [_CpuLoad(node, running) for node in inventory.nodes]
    placed = []
    for role in requirements.per_instance():
        load = min(loads, key=lambda load: load.cost_of(role))
        load.add_instance(role)
        placed.append((role, load))
    for load in loads:
        load.check_memory()

    cores = {load: load.divide_cores() for load in loads}
    instances = []
    for role, load in placed:
        size = role.memory.total if role.memory else None
        instances.append(
            [RankPlan(load.node.name, None, next(cores[load]), memory_bytes=size) for _ in range(role.world_size)]
        )
    return instances


class _CpuLoad:
    def __init__(self, node: Node, running: Sequence[RankPlan]) -> None:
        self.node = node
        self.running = [rank for rank in running if rank.node == node.name]
        self.new: list[RoleRequirements] = []  # one entry for each rank
        self.memory_used = sum(rank.memory_bytes or 0 for rank in self.running)

    def cost_of(self, role: RoleRequirements) -> tuple[bool, float]:
        """A sort key for adding an instance to this node: whether memory would run out, then ranks per core."""
        ranks = len(self.running) + len(self.new) + role.world_size
        overflows = self.node.memory is not None and self.memory_used + _instance_bytes(role) > self.node.memory
        return overflows, ranks / max(1, len(self.node.cores))

    def add_instance(self, role: RoleRequirements) -> None:
        self.new += [role] * role.world_size
        self.memory_used += _instance_bytes(role)

    def check_memory(self) -> None:
        if self.new and self.node.memory is not None and self.memory_used > self.node.memory:
            beside = f"; {len(self.running)} running ranks" if self.running else ""
            raise DoesNotFit(
                f"The model does not fit: {self.node.name} has {format_size(self.node.memory)} of memory available, "
                f"and needs {format_size(self.memory_used)} ({itemize_memory(self.new)}{beside})."
            )

    def divide_cores(self) -> Iterator[tuple[int, ...]]:
        """Gives each new rank an even share of the least used cores, so ranks share a core only when they must."""
        users = Counter(core for rank in self.running for core in rank.cores)
        share, remainder = divmod(len(self.node.cores), len(self.running) + len(self.new))
        for index in range(len(self.new)):
            size = share + 1 if index < remainder else max(1, share)
            chosen = sorted(self.node.cores, key=lambda core: users[core])[:size]
            users.update(chosen)
            yield tuple(sorted(chosen))


def _instance_bytes(role: RoleRequirements) -> int:
    return role.memory.total * role.world_size if role.memory else 0
