"""Finds the highest load under which a deployment meets the SLOs, by simulating one load after another."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from math import inf, sqrt

from launcher.api_client import Json
from launcher.bench.config import Load
from launcher.bench.load import RequestTrace
from launcher.bench.report import Summary, missed_slos, summarize
from launcher.planning import ResolvedConfig
from launcher.simulate.clock import run_virtually
from launcher.simulate.deployment import SimulatedDeployment
from launcher.simulate.runner import Simulator

MAX_BACKLOG = 0.05  # of all prompt tokens, when the last request arrives; with more, the queue would grow without end
FULL_CACHE = 0.1  # the free share of KV blocks below which a long prompt must wait
DEADLINE_MARGIN = 1.2  # a coarse run's first token is corrected to a somewhat earlier time
MAX_RANGE = 100  # the search gives up this far from its first guess


@dataclass(frozen=True)
class Capacity:
    """The SLOs are met at the level `met`, and missed at `missed`."""

    met: float = 0.0
    missed: float = inf
    summary: Summary | None = None  # of the run at `met`
    limit: str | None = None  # what went wrong at `missed`


class _Probe:
    """One run, which ends as soon as it is certain to miss the SLOs."""

    def __init__(self, simulator: Simulator, resolved: ResolvedConfig, load: Load, attainment: float) -> None:
        self.result = simulator.new_result(resolved, load)
        self.limit: str | None = None
        self._simulator = simulator
        self._deployment = SimulatedDeployment(resolved, simulator.rates, simulator.stride)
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

        def on_deadline() -> None:
            nonlocal is_late
            is_late = True
            self._count_miss("TTFT")

        seconds = DEADLINE_MARGIN * (options.max_first_token_ms or 1e12) / 1e3
        deadline = asyncio.get_running_loop().call_later(seconds, on_deadline)
        trace = await self._deployment.send(body, on_first_token=deadline.cancel)
        deadline.cancel()
        if trace.error:
            self._count_miss("429" if "HTTP 429" in trace.error else "error")
        elif not is_late and (missed := missed_slos(trace, options)):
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
                if scheduler.waiting and (is_full or role == "decode"):
                    return f"{slo}, as a {role} instance's KV cache is full"
        if slo == "TTFT":
            return "TTFT, as prompts wait for compute"
        return f"{slo}, as steps are too long"


def _backlog(traces: list[RequestTrace]) -> float:
    """The share of prompt tokens in requests that had no first token yet when the last one was sent."""
    last = max(traces, key=lambda trace: trace.sent)
    waiting = [each for each in traces if each.arrivals and each.sent + each.arrivals[0] > last.sent]
    # A burst arrives at one time, and is not yet a backlog.
    tokens = sum(each.prompt_tokens for each in waiting if each.sent < last.sent)
    return tokens / max(sum(each.prompt_tokens for each in traces), 1)


@dataclass(frozen=True)
class CapacitySearch:
    simulator: Simulator
    load: Load  # its level is what the search varies
    attainment: float

    def probe(self, resolved: ResolvedConfig, level: float, known: Capacity) -> Capacity:
        load = self.load._replace(**{self.load.kind: level})  # type: ignore[arg-type]
        probe = _Probe(self.simulator, resolved, load, self.attainment)
        run_virtually(probe.run())
        if probe.limit:
            return replace(known, missed=level, limit=probe.limit)
        return replace(known, met=level, summary=summarize(probe.result, self.simulator.options, with_traces=False))

    def narrow(self, resolved: ResolvedConfig, known: Capacity, guess: float, ratio: float) -> Capacity:
        """Goes on until `missed` is at most `ratio` times `met`. Failing runs end early, so guess high."""
        num_requests = self.simulator.workload.num_requests(self.load)
        lowest, highest = (1, num_requests) if self.load.concurrency else (guess / MAX_RANGE, guess * MAX_RANGE)
        step = max(ratio, 1.1)
        while known.missed > ratio * known.met:
            if known.met and known.missed < inf:
                level = sqrt(known.met * known.missed)
            elif known.met or known.missed < inf:
                level = known.met * step if known.met else known.missed / step
                step **= 1.3
            else:
                level = guess
            level = min(max(level, lowest), highest)
            level = round(level) if self.load.concurrency else float(f"{level:.3g}")
            if self.load.concurrency:
                level = int(min(max(level, known.met + 1), known.missed - 1))
            if not known.met < level < known.missed or level > 1.01 * highest:
                break
            known = self.probe(resolved, level, known)
        return known
