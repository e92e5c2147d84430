"""A planned deployment in one thread: the real router without its HTTP, and a real engine core for each engine."""

import asyncio
import os
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import aclosing, closing
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from disagg.cache.manager import CacheManager
from disagg.cache.tiers import TierSetup
from disagg.core.engine_core import EngineCore, describe_engine
from disagg.core.lockstep import Lockstep
from disagg.prompt import Prompt
from disagg.protocol import SamplingParams
from disagg.router.admission import AdmissionControl, Ticket
from disagg.router.backends.native import NativeRequest
from disagg.router.backends.native_pool import NativePool
from disagg.router.context import RequestContext
from disagg.router.dispatch import Dispatcher
from disagg.router.errors import ApiError
from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.placement import RouteOverride
from disagg.router.pool import InstanceInfo
from disagg.router.shared import RouterTable
from disagg.router.status import InstanceState
from disagg.router.tenants import ANONYMOUS, Tenants
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from disagg.settings import Address, RouterSettings
from launcher.api_client import Json
from launcher.bench.load import RequestTrace
from launcher.planning import ResolvedConfig
from launcher.planning.memory import first_stage
from launcher.simulate.device import Gpu, Pipeline, SimulatedRanks
from launcher.simulate.engine import Engine
from launcher.simulate.network import Network
from launcher.simulate.rates import DeviceRates
from launcher.simulate.scale import CoarseChunkPolicy, EngineScale, StepLog, coarse_request
from launcher.simulate.step_time import StepTimer, model_work
from launcher.simulate.tiers import SimulatedTiers
from topology.plan import InstancePlan, RankPlan, Role

BYTES_PER_TOKEN = 4  # of text, as no tokenizer is loaded


class SimulatedDeployment:
    def __init__(
        self, resolved: ResolvedConfig, rates: DeviceRates, stride: int = 1, acceptance_rate: float = 0
    ) -> None:
        self.max_model_len = resolved.max_model_len
        self._resolved = resolved
        self._rates = rates
        self._stride = stride
        self._acceptance_rate = acceptance_rate
        self._steps = StepLog(stride)
        self._network = Network()
        self._tiers = SimulatedTiers(resolved, rates)
        self._gpus: defaultdict[object, Gpu] = defaultdict(Gpu)
        self._ranks: dict[Address, SimulatedRanks] = {}
        self.engines: defaultdict[Role, list[Engine]] = defaultdict(list)

        config = resolved.config
        settings = RouterSettings(
            resolved.served_model_name,
            resolved.max_model_len,
            secret="",
            local_prefill_tokens=config.local_prefill_tokens and config.local_prefill_tokens // stride,
            local_prefill_backlog=config.local_prefill_backlog and config.local_prefill_backlog // stride,
            roles_share_hardware=resolved.plan.roles_share_hardware,
        )
        self._pool = NativePool(settings, self._network.dial)
        self._metrics = RouterMetrics()
        self._dispatcher = Dispatcher(self._pool, self._metrics)
        self._admission = AdmissionControl(config.max_queued_requests, Tenants((), ""), RouterTable.create())

    async def start(self) -> None:
        """Call it inside `run_virtually`."""
        instances = [self._start_instance(instance) for instance in self._resolved.plan.instances]
        self._pool.update(instances)
        while not all(map(self._pool.is_usable, instances)) or not self._pool.ready:
            await self._pool.wait_for_change()
        await asyncio.sleep(1)  # for the remaining links

    def counters(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for engine in chain.from_iterable(self.engines.values()):
            total.update(asdict(engine.core.scheduler.counters))
        for name in total:
            total[name] *= self._stride if "tokens" in name else 1
        return total

    async def send(self, body: Json, on_first_token: Callable[[], object] = lambda: None) -> RequestTrace:
        """Runs the body of a completion request, as the router's API would."""
        trace = RequestTrace(sent=time.monotonic())
        tokens, max_tokens = prompt_tokens(body), body["max_tokens"]
        try:
            if len(tokens) + max_tokens > self.max_model_len:
                raise ApiError(400, f"The request is longer than the context of {self.max_model_len} tokens.")
            await asyncio.sleep(self._rates.request_seconds + len(tokens) * self._rates.request_token_seconds)
            await self._generate(*coarse_request(tokens, max_tokens, self._stride), trace, on_first_token)
        except ApiError as error:
            trace.error = f"HTTP {error.status}: {error}"
            trace.seconds = time.monotonic() - trace.sent
            return trace
        trace.arrivals = self._steps.real_arrivals(trace.arrivals, trace.token_ids, max_tokens)
        answer, trace.token_ids = trace.token_ids, []
        if body.get("return_token_ids"):
            trace.token_ids = [token for token in answer for _ in range(self._stride)] + answer[-1:] * max_tokens
            del trace.token_ids[max_tokens:]
        trace.seconds, trace.prompt_tokens, trace.output_tokens = trace.arrivals[-1], len(tokens), max_tokens
        return trace

    async def _generate(
        self, tokens: "array[int]", max_tokens: int, trace: RequestTrace, on_first_token: Callable[[], object]
    ) -> None:
        with closing(Ticket(self._admission, ANONYMOUS)) as ticket:
            ticket.take_slots(1)
            summary = RequestSummary("", 200)
            context = RequestContext(request_id="", tenant=ANONYMOUS, stream=True, summary=summary, ticket=ticket)
            prompt, sampling = Prompt(tokens.tobytes()), SamplingParams(max_tokens)
            request = NativeRequest(context, RouteOverride(), prompt, sampling, self._pool, self._metrics)
            with closing(request):
                async with aclosing(self._dispatcher.dispatch(request)) as batches:
                    async for outputs in batches:
                        if not trace.arrivals:
                            on_first_token()
                        trace.arrivals += [time.monotonic() - trace.sent] * len(outputs)
        trace.token_ids = request.generated.tolist()
        trace.stages_ms = {name.removesuffix("_ms"): ms for name, ms in request.times.stage_durations().items()}

    def _start_instance(self, instance: InstancePlan) -> InstanceInfo:
        resolved = self._resolved
        assert resolved.spec
        settings = resolved.engine_settings(instance, 0)
        stage = first_stage(resolved.spec, settings)
        scale = EngineScale(stage.cache_specs, stage.stage_starts, settings, instance.role, self._stride)
        timer = StepTimer(
            model_work(resolved.spec, settings), settings, self._rates, len(set(map(_island_of, instance.ranks))) > 1
        )
        kv_bytes = min(resolved.footprints[instance.section].kv_bytes(rank) or 0 for rank in instance.ranks)
        engines: list[Engine] = []
        for first_rank in range(0, len(instance.ranks), instance.engine_ranks):
            ranks = instance.ranks[first_rank : first_rank + instance.engine_ranks]
            if not engines or not settings.expert_parallel:
                gpus = [self._gpu_of(rank) for rank in ranks[:: instance.tp]]
                pipeline = Pipeline(gpus, timer, scale, self._steps, self._acceptance_rate)
            address = (instance.name, first_rank)
            tiers, disk = self._tiers.setup(instance, first_rank, scale), self._tiers.disk(instance, first_rank, scale)
            engine = Engine(_new_core(scale, kv_bytes, tiers, key=f"{len(self._ranks):012x}"), self._network, address)
            engine.ranks = self._ranks[address] = SimulatedRanks(
                engine, _island_of(ranks[0]), pipeline, scale, self._rates, self._ranks.__getitem__, disk
            )
            engines.append(engine)
        for engine in engines if settings.expert_parallel else ():
            engine.lockstep_peers = [peer for peer in engines if peer is not engine]
        self.engines[instance.role] += engines
        addresses = tuple(engine.address for engine in engines)
        return InstanceInfo(
            instance.name, instance.role, InstanceState.READY, incarnation=instance.name, addresses=addresses
        )

    def _gpu_of(self, rank: RankPlan) -> Gpu:
        """CPU ranks share their time only if they are pinned to the same cores."""
        hardware = rank.gpu.id if rank.gpu else rank.cores
        return Gpu() if hardware == () else self._gpus[rank.node, hardware]


def _island_of(rank: RankPlan) -> tuple[str, int | None]:
    """Ranks with equal islands have NVLink between them, or on the CPU, shared memory."""
    return rank.node, rank.gpu.island if rank.gpu else None


def _new_core(scale: EngineScale, kv_bytes: int, tiers: TierSetup, key: str) -> EngineCore:
    settings = scale.settings
    num_blocks = scale.num_blocks(kv_bytes)
    cache = CacheManager(scale.groups, num_blocks, settings.prefix_caching, tiers)
    no_grammars = ConstraintManager(Path(os.devnull), vocab_size=1)
    scheduler = Scheduler(settings, cache, no_grammars)
    if scale.stride > 1:
        scheduler.chunking = CoarseChunkPolicy(scale)
        scheduler.shared_prefixes.block_keys *= scale.stride
    info = describe_engine(key, (), scheduler)
    info = replace(info, token_bytes=info.token_bytes * scale.stride)
    return EngineCore(scheduler, info, Lockstep(settings.dp - 1) if settings.expert_parallel else None)


def prompt_tokens(body: Json) -> "array[int]":
    """Text is cut into equal pieces, so that prompts which share text share tokens."""
    prompt = body.get("prompt") or body["messages"]
    if "prompt" in body and not isinstance(prompt, str):
        return prompt if isinstance(prompt, array) else array("i", [token % 2**31 for token in prompt])
    text = prompt.encode(errors="replace") if isinstance(prompt, str) else msgspec.json.encode(prompt)
    return array("i", text + bytes(-len(text) % BYTES_PER_TOKEN))
