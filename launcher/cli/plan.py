"""`disagg plan`: who gets which GPU."""

import json
import sys

from launcher.cli.options import ConfigFile, JsonFlag, deployment_options
from launcher.config.loading import Overrides, load_config
from launcher.config.schema import DeploymentConfig
from launcher.planning import Blueprint, resolve
from topology.gpu_ids import format_gpu_ids
from topology.plan import InstancePlan


@deployment_options
def plan(overrides: Overrides, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """Show who gets which GPU. Starts nothing and loads no weights."""
    print_plan(dry_run(load_config(config, overrides)), as_json=as_json)


def dry_run(config: DeploymentConfig) -> Blueprint:
    if config.address is None:
        return resolve(config, trust_hardware=True)
    from launcher.cluster.inventory import cluster_inventory

    return resolve(config, trust_hardware=True, inventory=cluster_inventory(config.address))


def print_plan(blueprint: Blueprint, *, as_json: bool = False, more: dict[str, object] | None = None) -> None:
    """The plan on stdout, and its notes on stderr. `more` is added to the JSON."""
    for note in blueprint.notes:
        print(f"note: {note}", file=sys.stderr)
    print(json.dumps(plan_json(blueprint) | (more or {})) if as_json else plan_table(blueprint))


def plan_json(blueprint: Blueprint) -> dict[str, object]:
    return {
        "instances": [instance.summary() for instance in blueprint.plan.instances],
        "engine": blueprint.engine,
        "engine_reason": blueprint.engine_reason,
        "device": blueprint.device,
        "model": blueprint.config.model,
        "max_model_len": blueprint.max_model_len or None,
    }


def plan_table(blueprint: Blueprint) -> str:
    rows = [_row(instance) for instance in blueprint.plan.instances]
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*table, f"Engine: {blueprint.engine} on {blueprint.device}, because {blueprint.engine_reason}."])


def _row(instance: InstancePlan) -> dict[str, str]:
    row = {"INSTANCE": instance.name, "ROLE": instance.role, "NODE": " + ".join(instance.nodes)}
    if instance.gpus:
        ids = [[rank.gpu.id for rank in instance.ranks if rank.gpu and rank.node == node] for node in instance.nodes]
        row["GPUS"] = " + ".join(map(format_gpu_ids, ids))
        row["MEMORY"] = "/".join(dict.fromkeys(f"{rank.memory_fraction:.0%}" for rank in instance.ranks))
    else:
        row["CPU CORES"] = format_gpu_ids(sorted({core for rank in instance.ranks for core in rank.cores})) or "any"
    return row | {"TP": str(instance.tp), "DP": str(instance.dp), "PP": str(instance.pp)}
