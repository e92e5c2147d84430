"""Divides one GPU's memory among the ranks on it."""

from collections.abc import Sequence

from topology.errors import Refused
from topology.inventory import Gpu, format_size
from topology.plan import RankPlan
from topology.wishes import Wish, itemize_needs

SMALLEST_SHARE = 0.01


def held_fraction(rank: RankPlan) -> float:
    """What a running rank keeps from newcomers."""
    if rank.memory_bytes and rank.gpu and rank.gpu.memory_total:
        return rank.memory_bytes / rank.gpu.memory_total
    return rank.memory_fraction


def divide_memory(
    label: str, gpu: Gpu, tenants: Sequence[Wish], utilization: float, held: float
) -> tuple[list[float], list[str]]:
    """Each tenant's fraction of the GPU, and any notes. Running ranks already hold the fraction `held`."""
    share = utilization - held
    if held and share < SMALLEST_SHARE:
        raise Refused(
            f"{label} has no memory for another rank: running instances hold {held:.0%} of it, and "
            f"--gpu-memory-utilization allows {utilization:.0%}. Remove an instance first, or launch with "
            "--prefill-kv-cache-memory and --decode-kv-cache-memory, so that the caches leave room."
        )
    needs = [wish.need for wish in tenants if wish.need]
    if len(needs) < len(tenants):
        return [share / len(tenants)] * len(tenants), []
    if gpu.memory_total is None:
        return _in_proportion([need.total for need in needs], share), []

    budget = share * gpu.memory_total
    exact, overhead = sum(need.weights + need.kv for need in needs), sum(need.overhead for need in needs)
    growing = sum(need.kv for need in needs if need.kv_grows)
    sums = f"{format_size(exact + overhead)} ({itemize_needs(tenants)})"
    allowed = f"--gpu-memory-utilization {utilization:g} allows {format_size(budget)} of its "
    allowed += format_size(gpu.memory_total) + (" beside the running instances" if held else "")
    # The overhead is a rough figure: it may overstep the budget of fixed caches, or a small one, but never the GPU.
    counted = min(overhead, budget / 4) if growing else 0
    free = (1 - held) * gpu.memory_total if held or gpu.memory_free is None else gpu.memory_free
    if exact + counted > budget or exact + overhead > free:
        raise Refused(
            f"The model does not fit: {label} needs {sums}, and {allowed}. Use a larger TP over more GPUs, a smaller "
            "--max-model-len or KV cache, a higher --gpu-memory-utilization, or a smaller model."
        )
    spare = budget - exact - overhead
    # Growing caches share what is spare by their minimums, so that each holds as many tokens as the others.
    sizes = [need.total + (spare * need.kv / growing if need.kv_grows and spare > 0 else 0) for need in needs]
    return _in_proportion(sizes, share), [f"{label} may need {sums}, while {allowed}."] if spare < 0 else []


def _in_proportion(sizes: Sequence[float], share: float) -> list[float]:
    return [share * (size / sum(sizes)) for size in sizes]
