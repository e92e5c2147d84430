"""Chooses the few splits that `disagg bench --sweep` launches, by simulating all of them."""

from launcher.bench.config import BenchOptions
from launcher.bench.report import score, summarize
from launcher.bench.workload import Workload
from launcher.harness import progress_bar
from launcher.planning import ResolvedConfig
from launcher.simulate.config import check_simulable, given_rates
from launcher.simulate.parallel import map_in_parallel
from launcher.simulate.runner import Simulator, choose_stride
from launcher.text import note
from topology.errors import Refused


def shortlist(plans: list[ResolvedConfig], workload: Workload, options: BenchOptions) -> list[ResolvedConfig]:
    """The best --top, and the best split and the best colocated layout if those are not among them."""
    rates = given_rates(options)
    if len(plans) <= options.top + 1:
        return plans
    try:
        for resolved in plans:
            check_simulable(resolved, rates)
    except Refused as reason:
        note(f"note: all {len(plans)} splits will be launched. {reason}")
        return plans
    workload.check_fits(max(resolved.max_model_len for resolved in plans))
    simulator = Simulator(workload, options, rates, choose_stride(workload, options))

    def best_score(resolved: ResolvedConfig) -> tuple[float, float]:
        results = (simulator.predict(resolved, load) for load in workload.loads)
        return max(score(summarize(result, options, with_traces=False)) for result in results)

    with progress_bar(f"Simulating on {rates.name}", len(plans), unit="split") as advance:
        scores = map_in_parallel(best_score, plans, advance)
    ranked = sorted(range(len(plans)), key=scores.__getitem__, reverse=True)
    best_of_kind = {plans[index].config.colocated: index for index in reversed(ranked)}
    chosen = {*ranked[: options.top], *best_of_kind.values()}
    note(f"note: launching the {len(chosen)} most promising of {len(plans)} splits. --top raises that.")
    return [plans[index] for index in ranked if index in chosen]
