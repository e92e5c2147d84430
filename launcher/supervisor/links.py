"""Questions about the KV links that the router reports."""

from collections.abc import Collection, Iterable, Mapping

from disagg.router.status import LinkReport
from launcher.network import link_warning
from launcher.text import format_rate
from topology.plan import InstancePlan, RankPlan


def instances_of(link: LinkReport) -> set[str]:
    return {end.partition("/")[0] for end in (link.source, link.target)}


def links_of(names: Collection[str], links: Iterable[LinkReport]) -> list[LinkReport]:
    """The links that have an end at one of these instances."""
    return [link for link in links if not instances_of(link).isdisjoint(names)]


def link_failure(links: Collection[LinkReport]) -> str:
    """Explains why these links do not all work."""
    unusable = [link for link in links if link.error] or [link for link in links if not link.bytes_per_second]
    if not unusable:
        return "the router cannot connect to the engine"
    link = unusable[0]
    return f"{link.source} cannot send KV to {link.target}: {link.error or 'its test transfer does not end'}"


def slow_link_warning(link: LinkReport, plans: Mapping[str, InstancePlan]) -> str | None:
    rate = link.bytes_per_second
    if rate and (warning := link_warning(_ranks_at(link.source, plans) + _ranks_at(link.target, plans), rate)):
        return f"KV moves from {link.source} to {link.target} at {format_rate(rate)}, {warning}"
    return None


def _ranks_at(end: str, plans: Mapping[str, InstancePlan]) -> tuple[RankPlan, ...]:
    name, _, dp_rank = end.partition("/")
    plan = plans[name]
    if not dp_rank:
        return plan.ranks
    first = int(dp_rank) * plan.engine_ranks
    return plan.ranks[first : first + plan.engine_ranks]
