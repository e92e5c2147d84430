"""What `disagg plan` prints: a table, or JSON."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from disagg.settings import Collectives
from launcher.planning.resolution import ResolvedConfig
from launcher.planning.sizing import is_memory_known
from launcher.planning.tiers import is_host_cache_off, pool_sizes
from launcher.text import table
from topology.inventory import format_gpu_ids, format_size, unique
from topology.plan import InstancePlan, RankPlan

# The table's size columns: title -> (key in a rank's JSON, formatter).
SIZE_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "WEIGHTS": ("weights_bytes", format_size),
    "KV CACHE": ("kv_cache_bytes", format_size),
    "KV TOKENS": ("kv_tokens", "{:,}".format),
    "SEQUENCES": ("full_length_sequences", "{:.1f}".format),
}


def plan_json(resolved: ResolvedConfig) -> dict[str, object]:
    instances = resolved.plan.instances
    all_sized = all(instance.section in resolved.footprints for instance in instances)
    return {
        "instances": [
            instance.summary()
            | resolved.batch_limits[instance.section]._asdict()
            | {"collectives": _collectives(resolved, instance)}
            | {"ranks": [_rank_json(resolved, instance, rank) for rank in instance.ranks]}
            for instance in instances
        ],
        "engine": resolved.engine,
        "engine_reason": resolved.engine_reason,
        "device": resolved.device,
        "routers": resolved.config.routers,
        "model": resolved.config.model,
        "dummy_weights": resolved.config.has_dummy_weights,
        "max_model_len": resolved.max_model_len or None,
        "memory_checked": all_sized and is_memory_known(resolved.inventory, resolved.plan),
        "notes": list(resolved.notes),
    }


def _collectives(resolved: ResolvedConfig, instance: InstancePlan) -> Collectives | None:
    """None if the instance has one rank, or if vLLM chooses."""
    has_choice = resolved.engine == "native" and len(instance.ranks) > 1
    return resolved.engine_settings(instance, 0).collectives if has_choice else None


def _rank_json(resolved: ResolvedConfig, instance: InstancePlan, rank: RankPlan) -> dict[str, Any]:
    footprint = resolved.footprints.get(instance.section)
    kv_tokens = footprint.kv_tokens(rank) if footprint else None
    context = resolved.max_model_len
    return {
        "node": rank.node,
        "gpu": rank.gpu.id if rank.gpu else None,
        "weights_bytes": footprint.weights if footprint else None,
        "kv_cache_bytes": footprint.kv_bytes(rank) if footprint else None,
        "kv_tokens": kv_tokens,
        "host_cache_bytes": resolved.section_settings(instance.section).host_cache_bytes,
        "full_length_sequences": round(kv_tokens / context, 2) if context and kv_tokens is not None else None,
    }


def plan_table(resolved: ResolvedConfig) -> str:
    rows = [_placement_cells(instance) | _size_cells(resolved, instance) for instance in resolved.plan.instances]
    lines = table(rows)
    lines.append(f"Engine: {resolved.engine} on {resolved.device}, because {resolved.engine_reason}.")
    if resolved.config.routers > 1:
        lines.append(f"Routers: {resolved.config.routers} processes on one port, on the launcher's node.")
    if resolved.footprints and resolved.max_model_len:
        lines.append(f"Sizes are each rank's. A full-length sequence has {resolved.max_model_len:,} tokens.")
    return "\n".join(lines + _collectives_lines(resolved) + _tier_lines(resolved))


def _collectives_lines(resolved: ResolvedConfig) -> list[str]:
    names = defaultdict(list)
    for instance in resolved.plan.instances:
        if library := _collectives(resolved, instance):
            names[library].append(instance.name)
    lines = []
    for library, instances in names.items():
        remark = ", which rules out CUDA graphs" if library == "gloo" and resolved.device == "cuda" else ""
        lines.append(f"Collectives of {', '.join(instances)}: {library}{remark}.")
    return lines


def _tier_lines(resolved: ResolvedConfig) -> list[str]:
    lines = []
    if pools := pool_sizes(map(resolved.host_pool_shares, resolved.plan.instances)):
        sizes = " or ".join(unique(format_size(each.total()) for each in pools.values()))
        lines.append(f"Host cache: {sizes} on each node. --host-cache-memory sets a rank's share, and 0 turns it off.")
    roles = [resolved.section_settings(instance.section) for instance in resolved.plan.instances]
    if (
        not pools
        and resolved.engine == "native"
        and resolved.device == "cuda"
        and not is_host_cache_off(resolved.config)
    ):
        lines.append(
            "Host cache: left out, as the host's memory is not known. A launch takes a quarter of what is free."
        )
    on_disk = [f"up to {format_size(each.disk_cache_bytes)} in {each.disk_cache}" for each in roles if each.disk_cache]
    return lines + [f"Disk cache: {each}." for each in unique(on_disk)]


def _placement_cells(instance: InstancePlan) -> dict[str, str]:
    row = {"INSTANCE": instance.name, "ROLE": instance.role, "NODE": " + ".join(instance.nodes)}
    if instance.gpus:
        row["GPUS"] = " + ".join(
            format_gpu_ids(rank.gpu.id for rank in instance.ranks if rank.gpu and rank.node == node)
            for node in instance.nodes
        )
        row["MEMORY"] = "/".join(unique(f"{rank.memory_fraction:.0%}" for rank in instance.ranks))
    else:
        cores = sorted({core for rank in instance.ranks for core in rank.cores})
        row["CPU CORES"] = format_gpu_ids(cores) or "any"
    return row | {"TP": str(instance.tp), "DP": str(instance.dp), "PP": str(instance.pp)}


def _size_cells(resolved: ResolvedConfig, instance: InstancePlan) -> dict[str, str]:
    if not resolved.footprints:
        return {}
    ranks = [_rank_json(resolved, instance, rank) for rank in instance.ranks]
    return {
        title: "/".join(unique("?" if rank[key] is None else show(rank[key]) for rank in ranks))
        for title, (key, show) in SIZE_COLUMNS.items()
    }
