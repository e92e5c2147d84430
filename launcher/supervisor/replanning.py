"""Places instances after scaling, or after the loss of a node. All of it is pure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.config.deployment import SECTIONS
from launcher.planning import ResolvedConfig
from launcher.supervisor.backends import backend_of
from topology.errors import Refused
from topology.inventory import Inventory, NodeGpu
from topology.plan import InstancePlan, Section
from topology.planner import unused_names


def plan_move(
    resolved: ResolvedConfig, instance: InstancePlan, others: Sequence[InstancePlan], inventory: Inventory
) -> InstancePlan:
    """Places an instance again, under the same name. Raises Refused if there is no room for it."""
    prefill, decode = (1, 0) if instance.section == "prefill" else (0, 1)
    plan = resolved.plan_more(others, prefill=prefill, decode=decode, names=[instance.name], inventory=inventory)
    return plan.instances[0]


def plan_scale(
    resolved: ResolvedConfig,
    running: Mapping[int, InstancePlan],
    counts: Mapping[Section, int],
    inventory: Inventory,
    new_uids: Iterator[int],
) -> dict[int, InstancePlan]:
    """The desired instances for these counts. Raises Refused if they do not fit.

    The instances that come first in `running` are kept. The rest change role if that helps, or else are dropped.
    """
    can_serve = any(counts.values()) if resolved.config.colocated else all(counts.values())
    if not can_serve:
        raise Refused("A deployment needs at least 1 prefill and 1 decode instance. To end it, use `disagg down`.")

    desired = {}
    surplus = []
    missing = dict(counts)
    for uid, plan in running.items():
        if missing[plan.section]:
            missing[plan.section] -= 1
            desired[uid] = plan
        else:
            surplus.append(uid)

    for uid in reversed(surplus):
        section = next((each for each in SECTIONS if missing[each]), None)
        if section is None or not can_change_role(resolved):
            break
        others = [plan for other, plan in {**running, **desired}.items() if other != uid]
        with suppress(Refused):  # it is then replaced, which may find more room elsewhere
            converted = _with_section(running[uid], section, [*running.values(), *desired.values()])
            desired[uid] = _with_own_memory(resolved, converted, others, inventory)
            missing[section] -= 1

    if any(missing.values()):
        kept = list(desired.values())
        added = resolved.plan_more(kept, prefill=missing["prefill"], decode=missing["decode"], inventory=inventory)
        for plan in added.instances:
            desired[next(new_uids)] = plan
    return desired


def can_change_role(resolved: ResolvedConfig) -> bool:
    """Whether an instance can switch roles without a restart. Both roles must shard the weights in the same way."""
    prefill, decode = map(resolved.config.role, SECTIONS)
    is_alike = all(getattr(prefill, name) == getattr(decode, name) for name in ("tp", "pp", "dp", "env", "collectives"))
    return backend_of(resolved).updates_in_place and is_alike


def _with_own_memory(
    resolved: ResolvedConfig, plan: InstancePlan, others: Sequence[InstancePlan], inventory: Inventory
) -> InstancePlan:
    """Sizes an instance's memory for its new role, on the same GPUs. Raises Refused if that role cannot run there."""
    prefill, decode = map(resolved.section_settings, SECTIONS)
    return plan if prefill == decode else plan_memory(resolved, plan, others, inventory)


def plan_memory(
    resolved: ResolvedConfig, plan: InstancePlan, others: Sequence[InstancePlan], inventory: Inventory
) -> InstancePlan:
    """Sizes an instance's memory again, on the same GPUs and cores. Raises Refused if it does not fit there."""
    own_nodes = tuple(
        replace(node, gpus=tuple(gpu for gpu in node.gpus if NodeGpu(node.name, gpu) in plan.node_gpus))
        for node in inventory.nodes
        if node.name in plan.nodes
    )
    sized = plan_move(resolved, plan, others, Inventory(own_nodes))
    if [(rank.node, rank.gpu) for rank in sized.ranks] != [(rank.node, rank.gpu) for rank in plan.ranks]:
        raise Refused(f"The ranks of {plan.name} would have to move.")
    ranks = tuple(replace(new, cores=old.cores) for old, new in zip(plan.ranks, sized.ranks, strict=True))
    return replace(plan, ranks=ranks)


def _with_section(plan: InstancePlan, section: Section, others: Sequence[InstancePlan]) -> InstancePlan:
    if plan.role == "colocated":
        return replace(plan, section=section)
    name = next(unused_names(section, taken={other.name for other in others}))
    return replace(plan, name=name, role=section, section=section)
