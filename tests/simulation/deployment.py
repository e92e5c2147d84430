"""A whole deployment in one thread: real routers without their HTTP, real engine cores, and a small supervisor."""

import asyncio
import itertools
import random
from array import array
from collections import Counter
from contextlib import aclosing, closing
from dataclasses import replace

from disagg.prompt import Prompt
from disagg.protocol import SamplingParams
from disagg.router.admission import AdmissionControl, Ticket
from disagg.router.backends.native import NativeRequest
from disagg.router.backends.native_pool import NativePool
from disagg.router.context import RequestContext
from disagg.router.dispatch import Dispatcher, bind_version, parse_route_header
from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.pool import InstanceInfo
from disagg.router.shared import RouterTable
from disagg.router.tenants import ANONYMOUS, Tenants
from disagg.settings import EngineSettings, RouterSettings
from tests.simulation.device import EOS, right_answer
from tests.simulation.engine import CheckedEngine
from tests.simulation.network import SlowNetwork, later
from tests.simulation.tiers import Node

MAX_MODEL_LEN = 96
UPDATE = 10**6  # weights are a number: their version, plus this for each update by a trainer
SETTINGS = EngineSettings(
    device="cpu", dtype="float32", kv_cache_dtype="float32", max_model_len=MAX_MODEL_LEN, block_size=4, max_num_seqs=8,
    max_num_batched_tokens=64, kv_cache_bytes=None,
)  # fmt: skip
ROUTER_SETTINGS = RouterSettings("simulated", MAX_MODEL_LEN, "secret", roles_share_hardware=False)


class Router:
    def __init__(self, network):
        self.pool = NativePool(ROUTER_SETTINGS, network.dial)
        self.requests = {}  # their tasks, in a fixed order
        self._metrics = RouterMetrics()
        self._dispatcher = Dispatcher(self.pool, self._metrics)
        self._admission = AdmissionControl(1 << 20, Tenants((), "secret"), RouterTable.create())

    def status(self):
        return self.pool.status(self.pool.load(), self.pool.engine_totals).to_json()

    def kill(self):
        self.pool.update([])
        for task in self.requests:
            task.cancel()

    async def ask(self, prompt, max_tokens=4, route=None, leave_after=None):
        """Every token is checked as it comes, against the weights that the router names for it."""
        self.requests[asyncio.current_task()] = None
        try:
            with closing(Ticket(self._admission, ANONYMOUS)) as ticket:
                summary = RequestSummary("/v1/completions", 200)
                context = RequestContext(
                    request_id="client", tenant=ANONYMOUS, stream=True, summary=summary, ticket=ticket
                )
                version = await bind_version(self.pool, context)
                override = parse_route_header({"X-Disagg-Route": route}, self.pool.instances, ANONYMOUS)
                sampling = SamplingParams(max_tokens, stop_tokens=(EOS,))
                tokens = Prompt(array("i", prompt).tobytes(), "")
                request = NativeRequest(context, override, tokens, sampling, self.pool, self._metrics)
                answer, expected, span = [], None, None
                with closing(request):
                    async with ticket.interruptible(), aclosing(self._dispatcher.dispatch(request)) as batches:
                        async for outputs in batches:
                            if span != request.times.weights[-1]:
                                span = request.times.weights[-1]
                                weights = int(span.fingerprint)
                                assert (span.start, weights % UPDATE) == (len(answer), version)
                                expected = answer + right_answer(weights, prompt + answer, max_tokens - len(answer))
                            answer += [output.token for output in outputs]
                            assert answer == expected[: len(answer)], f"a token is wrong or lost: {request.times}"
                            if leave_after is not None and len(answer) >= leave_after:
                                return request
                assert answer == expected, "the answer ended early"
                return request
        finally:
            del self.requests[asyncio.current_task()]


class Deployment:
    PREFIX_CACHING = TIERS = (False, True, True)  # each engine draws from these

    def __init__(self, seed, num_prefills, num_decodes, num_routers=1):
        self.rng = random.Random(seed)
        self.network = SlowNetwork(self.rng)
        self.routers = [Router(self.network) for _ in range(num_routers)]
        self.instances, self.engines = {}, {}  # by the instance's name
        self.node = Node()
        self.version = 1
        self.updates = Counter()  # by version
        self.num_aborts = 0
        self.serves_alone = False
        self.counters = Counter()  # of the engines that are gone
        self._untold = set()  # the routers that have yet to hear of a change
        self._layout = {"prefill": num_prefills, "decode": num_decodes}
        self._serials = {role: itertools.count() for role in self._layout}
        self._start_version()

    @property
    def is_ready(self):
        return all(
            router.pool.ready and all(each["state"] == "ready" for each in router.status()["instances"])
            for router in self.routers
        )

    async def wait_until(self, condition, seconds=900):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.1)

    def kill(self, name):
        """The routers find out by themselves, before the supervisor does."""
        if name in self.engines:
            self._stop_engine(name)
            later(self.rng.uniform(0, 0.5), self.change, name, dict(state="restarting"))
            later(self.rng.uniform(0.5, 3), self._start_engine, name)

    async def convert(self, name):
        """The instance drains, and takes the other role with the engine that it has."""
        instance = self.instances[name]
        self.change(name, dict(state="draining"))
        await asyncio.sleep(0.1)
        engine = self.engines[name]
        await self.wait_until(lambda: engine.is_dead or engine.core.is_idle)
        if self.engines.get(name) is engine:
            self.change(name, dict(state="ready", role="decode" if instance.role == "prefill" else "prefill"))

    def restart_router(self, index):
        self.routers[index].kill()
        self.routers[index] = Router(self.network)
        self.routers[index].pool.update(self._infos())

    async def change_version(self):
        """A rolling update: both versions serve for a while."""
        old, old_version = list(self.instances), self.version
        self.version += 1
        self._start_version()
        await asyncio.sleep(2)
        for name in old:
            self.change(name, dict(admits=False))
        await asyncio.sleep(1)  # until every router has heard of that
        await self.wait_until(lambda: not self.has_requests_of(old_version))
        for name in old:
            del self.instances[name]
            if name in self.engines:
                self._stop_engine(name)
        self._tell_routers()

    def has_requests_of(self, version):
        return any(version in router.pool.bound.values() for router in self.routers)

    def weights_of(self, version):
        return version + self.updates[version]

    def _infos(self):
        ready = {(each.version, each.role) for each in self.instances.values() if each.state == "ready"}

        def stands_alone(each):
            return self.serves_alone and not {(each.version, role) for role in self._layout} <= ready

        return [replace(each, stands_alone=stands_alone(each)) for each in self.instances.values()]

    def total(self, counter):
        return self.counters[counter] + sum(
            getattr(each.core.scheduler.counters, counter) for each in self.engines.values()
        )

    def _start_version(self):
        for role, count in self._layout.items():
            for _ in range(count):
                name = f"{role}-{next(self._serials[role])}"
                self.instances[name] = InstanceInfo(name, role, "starting", version=self.version)
                self._start_engine(name)

    def _start_engine(self, name):
        if name not in self.instances:
            return
        choose = self.rng.choice
        settings = replace(
            SETTINGS,
            tp=choose([1, 2]),
            block_size=choose([2, 4, 8]),
            max_num_seqs=choose([1, 4, 8, 8]),
            max_num_batched_tokens=choose([16, 64]),
            target_gap_ms=choose([None, 6, 20]),
            prefix_caching=choose(self.PREFIX_CACHING),
        )
        settings = replace(settings, host_cache_bytes=choose(self.TIERS) * settings.prefix_caching)
        settings = replace(settings, disk_cache="folder" if choose(self.TIERS) and settings.prefix_caching else None)
        num_tokens = choose([MAX_MODEL_LEN + 8, 160, 400])  # so small that sequences are preempted
        weights = self.weights_of(self.instances[name].version)
        engine = self.engines[name] = CheckedEngine(self.network, settings, num_tokens, weights, self.rng, self.node)
        identity = dict(incarnation=str(engine.address[1]), addresses=(engine.address,), fingerprint=str(weights))
        self.change(name, dict(state="ready", **identity))

    def _stop_engine(self, name):
        engine = self.engines.pop(name)
        counters = engine.core.scheduler.counters
        self.counters.update({field: getattr(counters, field) for field in counters.__struct_fields__})
        engine.kill()

    def change(self, name, changes):
        if name in self.instances:
            self.instances[name] = replace(self.instances[name], **changes)
            self._tell_routers()

    def _tell_routers(self):
        """Each in its own time."""

        def tell(router):
            self._untold.discard(router)
            if router in self.routers:
                router.pool.update(self._infos())

        for router in self.routers:
            if router not in self._untold:
                self._untold.add(router)
                later(self.rng.uniform(0, 0.05), tell, router)

    def check_nothing_is_left(self):
        for name, engine in self.engines.items():
            cache = engine.core.scheduler.cache
            assert engine.core.is_idle and not engine.device.sends and not engine.device.receives, f"{name} is busy"
            assert cache.num_free_blocks == cache.num_blocks, f"{name} has leaked blocks"
            assert len(engine.device.links) <= 2 * (len(self.engines) - 1), (
                f"{name} keeps links to engines that are gone"
            )
        self.node.check_no_slot_is_leased()
        for router in self.routers:
            for engine in router.pool.endpoints.values():
                assert not (engine.attempts or engine.view.queued_tokens) and engine.view.is_idle
