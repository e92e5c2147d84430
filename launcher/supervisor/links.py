"""The KV links, as the router reports them. A link ends at an instance, or at one of its data-parallel ranks."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from launcher.network import link_warning
from launcher.text import format_rate
from topology.plan import InstancePlan, RankPlan

LinkStatus = dict[str, Any]  # an entry of `links` in /status


def describe_links(links: Iterable[LinkStatus], instances: Iterable[InstancePlan]) -> list[LinkStatus]:
    """The links between these instances, each with a `warning` that is None unless it is slow."""
    plans = {plan.name: plan for plan in instances}
    described = []
    for link in links:
        if not _instances_of(link) <= plans.keys():
            continue
        source = link["source"]
        target = link["target"]
        rate = link["bytes_per_second"]
        warning = link_warning(_ranks_at(source, plans) + _ranks_at(target, plans), rate)
        if warning:
            warning = f"KV moves from {source} to {target} at {format_rate(rate)}, {warning}"
        described.append(link | {"warning": warning})
    return described


def links_of(names: Collection[str], links: Iterable[LinkStatus]) -> list[LinkStatus]:
    """Those with an end at one of these instances."""
    return [link for link in links if not _instances_of(link).isdisjoint(names)]


def link_failure(links: Iterable[LinkStatus]) -> str:
    """Why these links do not all work."""
    unusable = [link for link in links if link["error"] or not link["bytes_per_second"]]
    if not unusable:
        return "the router cannot connect to the engine"
    link = next((link for link in unusable if link["error"]), unusable[0])
    return f"{link['source']} cannot send KV to {link['target']}: {link['error'] or 'its test transfer does not end'}"


def _instances_of(link: LinkStatus) -> set[str]:
    return {link[end].partition("/")[0] for end in ("source", "target")}


def _ranks_at(end: str, plans: Mapping[str, InstancePlan]) -> tuple[RankPlan, ...]:
    """`end` is INSTANCE or INSTANCE/DP_RANK."""
    name, _, dp_rank = end.partition("/")
    plan = plans[name]
    if not dp_rank:
        return plan.ranks
    first = int(dp_rank) * plan.engine_ranks
    return plan.ranks[first : first + plan.engine_ranks]
