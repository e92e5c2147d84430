"""Finds the highest load under which a deployment meets the SLOs, by simulating one load after another."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from math import ceil, inf, log, log2, sqrt

from launcher.api_client import Json
from launcher.bench.config import Load
from launcher.bench.load import RequestTrace
from launcher.bench.report import Summary, missed_slos, summarize
from launcher.planning import ResolvedConfig
from launcher.simulate.clock import run_virtually
from launcher.simulate.deployment import SimulatedDeployment, prompt_tokens
from launcher.simulate.runner import Simulator

MAX_BACKLOG = 0.05  # of all prompt tokens, when the last request arrives; with more, the queue would grow without end
BURST_SECONDS = 1e-6  # requests that arrive this close to the last one are its burst, and not yet a backlog
FULL_CACHE = 0.1  # the free share of KV blocks below which a long prompt must wait
DEADLINE_MARGIN = 1.2  # a coarse run's first token is corrected to a somewhat earlier time
MAX_JUMP = 4  # how far below a failed load its throughput may move the next one


@dataclass(frozen=True)
class Capacity:
    """The SLOs are met at the level `met`, and missed at `missed`."""

    met: float = 0.0
    missed: float = inf
    summary: Summary | None = None  # of the run at `met`
    limit: str | None = None  # what went wrong at `missed`
    throughput: float = inf  # the level at which prompts were served in that run
    num_runs: int = 0

    def next_level(self, guess: float, step: float) -> float:
        """Moves away from the guess in growing steps until the result changes, and then bisects."""
        if self.met and self.missed < inf:
            return sqrt(self.met * self.missed)
        if self.met:
            return self.met * step**self.num_runs
        if self.missed < inf:
            return min(self.missed / step**self.num_runs, max(self.throughput, self.missed / MAX_JUMP))
        return guess

    def runs_until(self, ratio: float) -> int:
        """How many more runs bring `missed` within this ratio of `met`. An estimate, until both are known."""
        if self.met and self.missed < inf:
            return max(ceil(log2(log(self.missed / self.met) / log(ratio))), 0)
        return 2 if self.num_runs else 3


class _Probe:
    """One run, which ends as soon as it is certain to miss the SLOs."""

    def __init__(self, simulator: Simulator, resolved: ResolvedConfig, load: Load, attainment: float) -> None:
        self.result = simulator.new_result(resolved, load)
        self.limit: str | None = None
        self.tokens_sent = self.tokens_served = 0  # of prompts
        self._simulator = simulator
        self._deployment = SimulatedDeployment(resolved, simulator.rates, simulator.stride, simulator.acceptance_rate)
        self._allowed_misses = (1 - attainment) * (simulator.workload.num_requests(load) - self.result.num_too_long)
        self._causes: Counter[str] = Counter()
        self._is_hopeless = asyncio.Event()

    async def run(self) -> None:
        running = asyncio.create_task(self._simulator.run(self._deployment, self.result, self._send, lambda _: None))
        hopeless = asyncio.create_task(self._is_hopeless.wait())
        await asyncio.wait([running, hopeless], return_when=asyncio.FIRST_COMPLETED)
        if self._is_hopeless.is_set():
            self.limit = self._causes.most_common(1)[0][0]
            return
        running.result()  # raises its error, if any
        if not self.result.load.concurrency and _backlog(self.result.traces) > MAX_BACKLOG:
            self.limit = "prefill throughput, as the queue of prompts keeps growing"

    async def _send(self, body: Json) -> RequestTrace:
        """A late first token is counted at its deadline, as under overload it may come much later."""
        options = self._simulator.options
        is_late = False
        num_tokens = len(prompt_tokens(body))
        self.tokens_sent += num_tokens

        def on_deadline() -> None:
            nonlocal is_late
            is_late = True
            self._count_miss("TTFT")

        def on_first_token() -> None:
            deadline.cancel()
            self.tokens_served += num_tokens

        seconds = DEADLINE_MARGIN * (options.max_first_token_ms or 1e12) / 1e3
        deadline = asyncio.get_running_loop().call_later(seconds, on_deadline)
        trace = await self._deployment.send(body, on_first_token)
        deadline.cancel()
        if is_late:
            return trace
        if trace.error:
            self._count_miss("429" if "HTTP 429" in trace.error else "error")
        elif missed := missed_slos(trace, options):
            self._count_miss(missed[0])
        return trace

    def _count_miss(self, slo: str) -> None:
        self._causes[self._explain(slo)] += 1
        if self._causes.total() > self._allowed_misses + 1e-9:
            self._is_hopeless.set()

    def _explain(self, slo: str) -> str:
        if slo in ("429", "error"):
            return "--max-queued-requests" if slo == "429" else "requests that fail"
        engines = self._deployment.engines
        for role in ("decode", "colocated"):
            for scheduler in (engine.core.scheduler for engine in engines.get(role, ())):
                if scheduler.waiting and len(scheduler.running) >= scheduler.settings.max_num_seqs:
                    return f"{slo}, as a {role} instance has --max-num-seqs sequences"
                is_full = scheduler.cache.num_free_blocks < FULL_CACHE * scheduler.cache.num_blocks
                # A hand-off waits only for blocks, but a prompt that is placed here may be waiting for compute.
                if (scheduler.waiting and is_full) or any(map(scheduler.handoffs.is_receiving, scheduler.waiting)):
                    return f"{slo}, as a {role} instance's KV cache is full"
        if slo == "TTFT":
            return "TTFT, as prompts wait for compute"
        return f"{slo}, as steps are too long"


def _backlog(traces: list[RequestTrace]) -> float:
    """The share of prompt tokens in requests that had no first token yet when the last one was sent."""
    end = max(trace.sent for trace in traces) - BURST_SECONDS
    tokens = sum(
        each.prompt_tokens for each in traces if each.arrivals and each.sent < end < each.sent + each.arrivals[0]
    )
    return tokens / max(sum(each.prompt_tokens for each in traces), 1)


def try_load(
    simulator: Simulator, resolved: ResolvedConfig, load: Load, attainment: float, known: Capacity
) -> Capacity:
    """Adds one run to what is known. Its level must be between `known.met` and `known.missed`."""
    probe = _Probe(simulator, resolved, load, attainment)
    run_virtually(probe.run())
    known = replace(known, num_runs=known.num_runs + 1)
    if not probe.limit:
        return replace(known, met=load.level, summary=summarize(probe.result, simulator.options, with_traces=False))
    throughput = inf if load.concurrency else load.level * probe.tokens_served / probe.tokens_sent
    return replace(known, missed=load.level, limit=probe.limit, throughput=throughput)
