"""`disagg simulate --sweep`: ranks the splits of some GPUs by their capacity, or finds how many GPUs a load needs."""

from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import NamedTuple

from launcher.bench.config import Load
from launcher.bench.sweep import Splits, deployment_name, fitting_splits
from launcher.bench.workload import Workload
from launcher.config.deployment import DeploymentConfig, override
from launcher.config.parsing import Overrides
from launcher.harness import progress_bar
from launcher.planning import ResolvedConfig
from launcher.simulate.capacity import Capacity, CapacitySearch
from launcher.simulate.config import SimulateOptions, check_simulable
from launcher.simulate.parallel import map_in_parallel
from launcher.simulate.rates import DeviceRates
from launcher.simulate.runner import Simulator, choose_stride
from topology.errors import Refused

ROUGH_RATIO = 1.3  # how closely every split's capacity is found
FINE_RATIO = 1.04  # and those of the splits that could win
NODE_GPUS = 8
MAX_GPUS = 256


class Ranked(NamedTuple):
    resolved: ResolvedConfig
    capacity: Capacity

    @property
    def name(self) -> str:
        return deployment_name(self.resolved.config)

    @property
    def num_gpus(self) -> int:
        return len({gpu for instance in self.resolved.plan.instances for gpu in instance.node_gpus})


class Sweep:
    def __init__(
        self,
        config: DeploymentConfig,
        flags: Overrides,
        workload: Workload,
        options: SimulateOptions,
        rates: DeviceRates,
    ) -> None:
        self._config = config
        self._flags = flags
        self._workload = workload
        self.load = workload.loads[0]
        self.has_load = self.load.kind == "speedup" or bool(options.model_fields_set & {"rate", "concurrency"})
        if not self.has_load and not options.workload_file:
            self.load = Load(rate=10)  # where the search starts
        self.stride = choose_stride(workload, options)
        self._search = CapacitySearch(
            Simulator(workload, options, rates, self.stride), self.load, options.slo_attainment
        )

    def splits(self, num_gpus: int | None = None) -> Splits:
        config = override(self._config, {"num_gpus": num_gpus}) if num_gpus else self._config
        splits = fitting_splits(config, self._flags, self._workload.longest_request, trust_hardware=True)
        for resolved in splits.plans:
            check_simulable(resolved, self._search.simulator.rates)
        return splits

    def rank(self, plans: Sequence[ResolvedConfig]) -> list[Ranked]:
        """Best first."""
        search = self._search
        self._workload.check_fits(max(resolved.max_model_len for resolved in plans))
        with progress_bar("Simulating", len(plans) + 1, unit="split") as advance:
            colocated = [index for index, resolved in enumerate(plans) if resolved.config.colocated]
            first = colocated[len(colocated) // 2] if colocated else 0
            found = [Capacity()] * len(plans)
            found[first] = search.narrow(plans[first], found[first], self.load.level, ratio=2)
            guess = found[first].met * ROUGH_RATIO or self.load.level

            def narrow_all(indices: list[int], ratio: float, on_done: Callable[[], object]) -> None:
                results = map_in_parallel(
                    lambda index: search.narrow(plans[index], found[index], guess, ratio), indices
                )
                for index, capacity in zip(indices, results, strict=True):
                    found[index] = capacity
                    on_done()

            narrow_all(list(range(len(plans))), ROUGH_RATIO, advance)
            for ratio in (ROUGH_RATIO**0.5, FINE_RATIO):
                narrow_all(_contenders(found, colocated), ratio, lambda: None)
            advance()
        return sorted(map(Ranked, plans, found), key=lambda each: (-each.capacity.met, -each.capacity.missed))

    def fewest_gpus(self) -> list[Ranked]:
        """The ranking for the fewest GPUs on which some split meets the SLOs under the given load."""
        largest: list[ResolvedConfig] = []
        num_gpus = 0
        with progress_bar("Counting GPUs", NODE_GPUS, unit="GPU") as advance:
            while num_gpus < NODE_GPUS or not largest:
                num_gpus += 1 if num_gpus < NODE_GPUS else NODE_GPUS
                splits = self.splits(num_gpus)
                if not splits.plans and num_gpus >= 4 * NODE_GPUS:
                    raise Refused(f"The model does not fit {num_gpus} GPUs. {splits.refusals[-1]}")
                plans = self._holding_context(splits.plans)
                if self._any_meets_load([each for each in plans if _num_ranks(each) == num_gpus]):
                    break
                largest = plans or largest
                advance()
            else:
                return self._scale_up(self.rank(largest))
        return self.rank(plans)

    def _holding_context(self, plans: list[ResolvedConfig]) -> list[ResolvedConfig]:
        """Fewer GPUs must not win by leaving out the long requests."""
        if not plans or not plans[0].spec:
            return []
        wanted = min(self._workload.longest_request, self._config.max_model_len or plans[0].spec.max_positions)
        return [resolved for resolved in plans if resolved.max_model_len >= wanted]

    def _scale_up(self, ranking: list[Ranked]) -> list[Ranked]:
        """Beyond one node, only the best layouts are tried, near the size that their capacity for each GPU suggests."""
        best = ranking[0]
        if not best.capacity.met:
            return ranking
        models = [*ranking[:2], *[each for each in ranking if each.resolved.config.colocated][:1]]
        estimate = best.num_gpus * self.load.level / best.capacity.met
        num_gpus = max(int(0.8 * estimate), best.num_gpus + 1)
        while num_gpus <= min(2 * estimate + NODE_GPUS, MAX_GPUS):
            plans = [
                resolved
                for resolved in self.splits(num_gpus).plans
                if any(_is_scaled_from(resolved.config, model.resolved.config) for model in models)
            ]
            if self._any_meets_load(plans):
                return self.rank(plans)
            num_gpus += ceil(num_gpus / 32)
        return ranking

    def _any_meets_load(self, plans: Sequence[ResolvedConfig]) -> bool:
        plans = sorted(plans, key=lambda each: not each.config.colocated)
        results = map_in_parallel(lambda each: self._search.probe(each, self.load.level, Capacity()), plans)
        return any(capacity.met for capacity in results)


def _contenders(found: list[Capacity], colocated: list[int]) -> list[int]:
    """The splits that could still be the best, the runner-up or the best colocated one."""
    runner_up = sorted(capacity.met for capacity in found)[-2:][0]
    best_colocated = max((found[index].met for index in colocated), default=inf)
    return [
        index
        for index, capacity in enumerate(found)
        if capacity.met and capacity.missed > min(runner_up, best_colocated if index in colocated else inf)
    ]


def _num_ranks(resolved: ResolvedConfig) -> int:
    return sum(len(instance.ranks) for instance in resolved.plan.instances)


def _is_scaled_from(config: DeploymentConfig, model: DeploymentConfig) -> bool:
    """Whether it has the same kinds of instance, in the same ratio to within one instance."""
    pairs = (config.prefill, model.prefill), (config.decode, model.decode)
    if config.colocated != model.colocated or any((one.tp, one.dp) != (other.tp, other.dp) for one, other in pairs):
        return False
    share = model.prefill.instances / (model.prefill.instances + model.decode.instances)
    return abs(config.prefill.instances - share * (config.prefill.instances + config.decode.instances)) <= 1
