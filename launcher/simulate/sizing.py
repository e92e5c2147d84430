"""Finds the fewest GPUs on which some split meets the SLOs under a given load."""

from bisect import bisect_left
from functools import cache

from launcher.config.deployment import DeploymentConfig
from launcher.harness import progress_bar
from launcher.planning import ResolvedConfig
from launcher.simulate.sweep import Ranked, Sweep
from topology.errors import Refused

NODE_GPUS = 8
MAX_INSTANCE_GPUS = 32
MAX_GPUS = 256


def fewest_gpus(sweep: Sweep) -> list[Ranked]:
    """The ranking for that number of GPUs. If no number is enough, it is for one node, or the fewest that fit."""
    largest: list[ResolvedConfig] = []
    counts = [*range(1, NODE_GPUS), *range(NODE_GPUS, MAX_INSTANCE_GPUS + 1, NODE_GPUS)]
    with progress_bar("Counting GPUs", 0, unit="run") as advance:
        for num_gpus in counts:
            splits = sweep.splits(num_gpus)
            plans = [resolved for resolved in splits.plans if _holds_context(resolved, sweep)]
            largest = plans or largest
            if (is_enough := sweep.any_meets_load(plans, advance)) or (largest and num_gpus >= NODE_GPUS):
                break
    if not largest:
        why = "Its KV cache is too small for the longest request; give a lower --max-model-len."
        raise Refused(f"The model does not fit {num_gpus} GPUs. {why if splits.plans else splits.refusals[-1]}")
    ranking = sweep.rank(largest)
    return ranking if is_enough or not ranking[0].capacity.met else _scale_up(sweep, ranking)


def _holds_context(resolved: ResolvedConfig, sweep: Sweep) -> bool:
    """Fewer GPUs must not win by leaving out the long requests."""
    assert resolved.spec
    context = resolved.config.max_model_len or resolved.spec.max_positions
    return resolved.max_model_len >= min(sweep.workload.longest_request, context)


def _scale_up(sweep: Sweep, ranking: list[Ranked]) -> list[Ranked]:
    """Beyond one node, only the best colocated and the best disaggregated layout are tried, with more instances."""
    models = {each.is_colocated: each.resolved.config for each in reversed(ranking)}.values()

    @cache
    def plans_for(num_gpus: int) -> list[ResolvedConfig]:
        return sweep.splits(num_gpus, lambda config: any(_is_scaled_from(config, model) for model in models)).plans

    best = ranking[0]
    estimate = best.num_gpus * sweep.load.level / best.capacity.met
    counts = range(best.num_gpus + 1, min(int(2 * estimate) + NODE_GPUS, MAX_GPUS) + 1)
    with progress_bar("Counting GPUs", 0, unit="run") as advance:
        index = bisect_left(counts, True, key=lambda count: sweep.any_meets_load(plans_for(count), advance))
    return sweep.rank(plans_for(counts[index])) if index < len(counts) else ranking


def _is_scaled_from(config: DeploymentConfig, model: DeploymentConfig) -> bool:
    """Whether it has the same kinds of instance, in the same ratio to within one instance."""
    pairs = (config.prefill, model.prefill), (config.decode, model.decode)
    if config.colocated != model.colocated or any((one.tp, one.dp) != (other.tp, other.dp) for one, other in pairs):
        return False
    share = model.prefill.instances / (model.prefill.instances + model.decode.instances)
    return abs(config.prefill.instances - share * (config.prefill.instances + config.decode.instances)) <= 1
