"""The deployments that --sweep compares: every way to fill the GPUs that fits the model."""

from collections.abc import Iterator, Sequence
from itertools import product

from launcher.config.deployment import SECTIONS, DeploymentConfig, override
from launcher.config.parsing import Overrides
from launcher.planning import Planner
from launcher.text import first_sentence, note
from topology.errors import Refused
from topology.inventory import unique

COMMON_TPS = (1, 2, 4, 8)  # tried if the model's head counts are unknown


def deployment_name(config: DeploymentConfig) -> str:
    """A label such as "2 prefill + 1 decode TP 2"."""
    parts = []
    for section in SECTIONS:
        role = config.role(section)
        if role.instances:
            words = [str(role.instances), "colocated" if config.colocated else section]
            words += [
                f"{name} {size}" for name, size in (("TP", role.tp), ("DP", role.dp), ("PP", role.pp)) if size > 1
            ]
            parts.append(" ".join(words))
    return " + ".join(parts)


def sweep_configs(
    config: DeploymentConfig, flags: Overrides, longest_request: int, *, trust_hardware: bool
) -> list[DeploymentConfig]:
    """All runnable splits. A TP size or instance count is held fixed only if a flag, not the config file, sets it."""
    if config.prefill.gpus or config.decode.gpus:
        raise Refused("--sweep assigns the GPUs itself. Replace the roles' own GPU lists with one --gpus.")
    if config.autoscale:
        raise Refused("--sweep compares fixed splits, which --autoscale would change. Add --no-autoscale.")
    cluster = None
    if config.address:
        from launcher.ray.cluster import cluster_inventory  # imports Ray, which is slow

        cluster = cluster_inventory(config.address)
    planner = Planner(config, trust_hardware, cluster)
    inventory, model = planner.hardware, planner.model
    configured_ranks = sum(role.instances * role.world_size for role in (config.prefill, config.decode))
    if inventory.gpu_count:
        tps = model.valid_tps or COMMON_TPS
        ranks = max(inventory.gpu_count, configured_ranks) if config.share_gpus else inventory.gpu_count
        colocated_ranks = inventory.gpu_count
    else:
        tps = (1,)
        ranks = configured_ranks
        colocated_ranks = configured_ranks

    plans = []
    refusals = []
    for shape in (*_disaggregated_splits(config, flags, ranks, tps), *_colocated_splits(config, colocated_ranks, tps)):
        split = override(config, shape)
        try:
            plans.append(planner.plan(split))
        except Refused as reason:
            refusals.append(f"{deployment_name(split)}: {reason}")

    # Skip splits whose KV cache limits the context to less than the longest request. If all are too short, keep the
    # longest, and Workload.check_fits reports the error.
    needed_context = min(longest_request, max((plan.max_model_len for plan in plans), default=0))
    for plan in plans:
        if plan.max_model_len < needed_context:
            shortage = f"Its context holds {plan.max_model_len} tokens, and a request has {longest_request}."
            refusals.append(f"{deployment_name(plan.config)}: {shortage}")
    plans = [plan for plan in plans if plan.max_model_len >= needed_context]

    if all(plan.config.colocated for plan in plans):
        too_few = f"Prefill and decode need more than {ranks} GPU(s). Add --share-gpus or GPUs."
        raise Refused(f"No disaggregated split can run. {refusals[0] if refusals else too_few}")
    for refusal in refusals:
        note(f"note: skipping {first_sentence(refusal)}.")
    for text in unique(text for plan in plans for text in plan.notes if all(text in each.notes for each in plans)):
        note(f"note: {text}")
    return [plan.config for plan in plans]


def _disaggregated_splits(
    config: DeploymentConfig, flags: Overrides, ranks: int, tps: Sequence[int]
) -> Iterator[Overrides]:
    fixed = {(section, key) for section in SECTIONS for key in flags.get(section, ())}
    choices = []
    for section in SECTIONS:
        role = config.role(section)
        choices.append([role.tp] if (section, "tp") in fixed else tps)
        choices.append([role.instances] if (section, "instances") in fixed else range(1, ranks))
    for prefill_tp, prefills, decode_tp, decodes in product(*choices):
        prefill_ranks = prefill_tp * config.prefill.dp * config.prefill.pp
        world_size = {"prefill": prefill_ranks, "decode": decode_tp * config.decode.dp}
        spare = ranks - prefills * world_size["prefill"] - decodes * world_size["decode"]
        room_for_more = any(spare >= world_size[section] for section in SECTIONS if (section, "instances") not in fixed)
        if spare >= 0 and not room_for_more:
            yield {
                "colocated": False,
                "prefill": {"instances": prefills, "tp": prefill_tp},
                "decode": {"instances": decodes, "tp": decode_tp},
            }


def _colocated_splits(config: DeploymentConfig, ranks: int, tps: Sequence[int]) -> Iterator[Overrides]:
    for tp in tps:
        if instances := ranks // (tp * config.decode.dp):
            yield {"colocated": True, "prefill": {"instances": 0}, "decode": {"instances": instances, "tp": tp}}
