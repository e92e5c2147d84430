"""Inventory and wishes in, a plan out. A pure function."""

from collections.abc import Iterator, Sequence
from itertools import chain, count

from topology.cpu_planner import plan_on_cpus
from topology.errors import Refused
from topology.gpu_planner import GpuPlanner
from topology.inventory import Inventory
from topology.plan import DeploymentPlan, InstancePlan, Role
from topology.wishes import Wishes

MAX_RANKS = 16384


def plan_deployment(
    inventory: Inventory, wishes: Wishes, running: Sequence[InstancePlan] = (), names: Sequence[str] = ()
) -> DeploymentPlan:
    """Plans the wished instances beside the `running` ones, which keep what they have and are not in the result.

    New instances take `names`, prefill first, and then the lowest numbers that are unused.
    """
    if (total := wishes.prefill.ranks + wishes.decode.ranks) > MAX_RANKS:
        raise Refused(f"{wishes.prefill} + {wishes.decode} = {total} ranks; a deployment has at most {MAX_RANKS}.")
    if not inventory.nodes:
        raise Refused("The inventory has no node to run on.")
    held = [rank for instance in running for rank in instance.ranks]
    if wishes.device == "cpu":
        placed, notes = plan_on_cpus(inventory, wishes, held), []
    else:
        planner = GpuPlanner(inventory, wishes, held)
        placed, notes = planner.plan(), planner.notes

    given, used = iter(names), {*names, *(instance.name for instance in running)}
    fresh = {role: _unused_names(role, used) for role in ("prefill", "decode", "colocated")}
    instances = []
    for wish, ranks in zip(chain(*([wish] * wish.instances for wish in wishes.sections)), placed, strict=True):
        role: Role = "colocated" if wishes.colocated else wish.section
        name = next(given, None) or next(fresh[role])
        gpus = tuple(rank.gpu.id for rank in ranks if rank.gpu)
        instances.append(
            InstancePlan(name, role, ranks[0].node, gpus, wish.tp, wish.dp, wish.pp, tuple(ranks), wish.section)
        )
    return DeploymentPlan(tuple(instances), (*notes, *_distance_notes(instances)))


def _unused_names(role: str, used: set[str]) -> Iterator[str]:
    return (name for number in count() if (name := f"{role}-{number}") not in used)


def _distance_notes(instances: Sequence[InstancePlan]) -> Iterator[str]:
    apart = [i for i in instances if len({(rank.node, rank.gpu.island) for rank in i.ranks if rank.gpu}) > 1]
    if names := [instance.name for instance in apart if len(instance.nodes) > 1]:
        yield f"Larger than any node, so their ranks talk over the network: {', '.join(names)}."
    if names := [instance.name for instance in apart if len(instance.nodes) == 1]:
        yield f"Not within one NVLink island, so some of their ranks talk over PCIe: {', '.join(names)}."
