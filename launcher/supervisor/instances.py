"""A prefill, decode or colocated instance under supervision."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from disagg.router.pool import InstanceInfo
from disagg.router.status import InstanceState
from disagg.settings import Address, EngineSettings
from disagg.tasks import run_all
from launcher.errors import Failed
from launcher.ray.actors import FLUSH_SECONDS
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext
from launcher.supervisor.rank_control import RankControl, Weights
from launcher.supervisor.reconciler import InstanceSpec
from launcher.supervisor.rolling_update import is_up_to_date
from launcher.supervisor.services import PermanentFailure, PlannedStop, SupervisedService
from topology.errors import Refused
from topology.inventory import NodeGpu
from topology.plan import InstancePlan

PAUSE_SECONDS = 60  # before a change of role, the ranks must finish their last step within this time, or they restart
ADAPTER_SECONDS = 120  # for a rank to take one adapter
ADAPTER_PIECE_BYTES = 1 << 20  # Ray's object store is smaller than a typical adapter


class InstanceService(SupervisedService):
    def __init__(self, context: DeploymentContext, spec: InstanceSpec, on_change: Callable[[], None]) -> None:
        super().__init__(context, spec.plan.name, on_change)
        self.spec = spec
        self._addresses: tuple[Address, ...] = ()
        self._rank_settings: list[EngineSettings] = []  # what its ranks run with now
        self._ranks = RankControl(self.actors, Weights.of(spec.target))
        self._is_reloading = False  # it is STARTING only to take new weights, so the routers stay connected
        self._woken = asyncio.Event()
        self._adapters: set[str] = set()  # the digests of those that its ranks hold
        self.fingerprint: str | None = None
        self._unlinked_since: float | None = None
        self._mapped_caches: dict[ActorGroup, frozenset[NodeGpu]] = {}  # peers that it may have mapped, and their GPUs

    @property
    def plan(self) -> InstancePlan:
        return self.spec.plan

    @property
    def serving(self) -> bool:
        return self.state in (InstanceState.READY, InstanceState.DRAINING)

    @property
    def reported_state(self) -> InstanceState:
        is_reloading = self._is_reloading and self.state is InstanceState.STARTING
        return InstanceState.DRAINING if is_reloading else super().reported_state

    @property
    def can_sleep(self) -> bool:
        return all(each.can_sleep for each in self._wanted_settings())

    @property
    def is_settled(self) -> bool:
        """Whether it has followed the pause and the trainer's weights. One that is not running will, as it starts."""
        return not self.serving or self._ranks.has_reached(Weights.of(self.spec.target), self.context.pause)

    @property
    def has_adapters(self) -> bool:
        return self._adapters == self.context.adapters.wanted_by(self.spec.target).keys()

    @property
    def refusal(self) -> Refused | None:
        """Why it could not follow the pause."""
        return self._ranks.refusal[1] if self.serving and self._ranks.refusal else None

    def has_loaded(self, weights: Weights) -> bool:
        return self.serving and self._ranks.weights == weights

    def wake(self) -> None:
        self._woken.set()

    async def stage(self, weights: Weights) -> None:
        """Checks weights ahead of their use, while it serves."""
        await self._ranks.stage(weights, self.plan)

    def drop_staged(self) -> None:
        if self.serving and self.spec.target.backend.updates_in_place:
            self._ranks.drop_staged()

    def track_unlinked_seconds(self, is_unlinked: bool) -> float:
        """How long it has been ready but unusable by the router. That time does not count as stable serving."""
        if not is_unlinked:
            self._unlinked_since = None
            return 0
        self._serving_since = time.monotonic()
        self._unlinked_since = self._unlinked_since or self._serving_since
        return self._serving_since - self._unlinked_since

    def track_pinned_gpus(self, instances: Iterable["InstanceService"]) -> frozenset[NodeGpu]:
        """The GPUs on which it may keep a dead peer's KV cache allocated. Call it whenever any state changes.

        vLLM does not report what it has mapped, so we assume every peer that served on its node at the same time.
        """
        if self.plan.role != self.spec.target.backend.kv_mapping_role:
            return frozenset()
        peers = [each for each in instances if each.serving and each.spec.version == self.spec.version]
        live = {
            peer.actors: peer.plan.node_gpus
            for peer in peers
            if peer.plan.role != self.plan.role and peer.plan.node == self.plan.node
        }
        if self.serving:
            self._mapped_caches |= live
        elif self.state not in (InstanceState.STOPPING, InstanceState.TERMINATING):  # its old processes have ended
            self._mapped_caches = {}
        return frozenset(gpu for peer, gpus in self._mapped_caches.items() if peer not in live for gpu in gpus)

    def move(self, spec: InstanceSpec) -> None:
        """Gives a stopped instance another placement."""
        self.spec = spec
        self._failures.clear()

    async def change_role(self, spec: InstanceSpec) -> None:
        """Takes the spec's name, role, cache and weights, and keeps the processes."""
        await self.actors.copy_logs()  # their output so far belongs in the old name's log
        is_update = not is_up_to_date(self.spec, spec.target)
        self.spec = spec
        self.actors.name = spec.plan.name
        if is_update and self.state is InstanceState.FAILED:  # it could not restart on files that are overwritten
            self._failures.clear()
            self._has_served = True
            self.set_state(InstanceState.STOPPED)
        if not self.serving:
            return
        keeps_cache = self._rank_settings == self._wanted_settings()
        if keeps_cache and self.is_settled and self.has_adapters:
            self.set_state(InstanceState.READY)
            return
        if is_update:  # like a new instance, it is not restarted if it fails, so the change is rolled back at once
            self._has_served = False
        self._is_reloading = keeps_cache
        self.actors.stage = "updating" if is_update else "changing role"
        self.set_state(InstanceState.STARTING)
        self.wake()

    async def flush_cache(self, *, to_host: bool) -> None:
        """Before a planned stop: leaves its prefix cache to later engines. Without `to_host`, only a disk counts."""
        has_tier = any(each.disk_cache or (to_host and each.host_cache_bytes) for each in self._rank_settings)
        if has_tier and self.actors.stage == "ready":
            with suppress(Failed):
                calls = [handle.flush_cache.remote() for handle in self.actors.handles]
                await run_all(self.actors.get(call, FLUSH_SECONDS + 1) for call in calls)

    def free_unused_host_pools(self) -> None:
        """A pool that no desired instance needs is freed once its last engine has let go of it."""
        for node in self.plan.nodes if any(each.host_cache_bytes for each in self._rank_settings) else ():
            self.context.nodes[node].agent.keep_host_pools.remote(list(self.context.host_pools[node]))

    def info(self) -> InstanceInfo:
        """What the routers are told about this instance."""
        return replace(
            expected_instance(self.spec),
            state=self.reported_state,
            incarnation=self.actors.incarnation,
            addresses=self._addresses if self.reported_state in (InstanceState.READY, InstanceState.DRAINING) else (),
            pids=self.actors.pids,
            restarts=self.restarts,
            fingerprint=self.fingerprint if self._ranks.weights.target == self.spec.target else None,
        )

    def _wanted_settings(self) -> list[EngineSettings]:
        return self.spec.target.backend.rank_settings(self.plan)

    async def _start_actors(self) -> None:
        weights = Weights.of(self.spec.target)
        self._ranks = RankControl(self.actors, weights)
        self._adapters = set()
        self._rank_settings = self._wanted_settings()
        self._addresses = await weights.target.backend.start(self.actors, self.plan, weights.received)

    async def _prepare_to_serve(self) -> None:
        """Whatever is wanted of it may change again meanwhile."""
        while True:
            await self._follow()
            if not self.has_adapters:
                await self._take_adapters()
                continue
            if self._rank_settings == self._wanted_settings():
                break
            if self.context.pause.is_suspended:
                await asyncio.sleep(0.1)
            else:
                self._is_reloading = False
                await self._reconfigure()
        self._is_reloading, self._has_served = False, True

    async def _follow(self) -> None:
        """Takes the wanted weights, and the deployment's pause."""
        self._check_files()
        while not self._ranks.has_reached(weights := Weights.of(self.spec.target), pause := self.context.pause):
            await self._ranks.reach(weights, pause, self.plan)
            self._check_files()

    async def _take_adapters(self) -> None:
        while self._adapters != (wanted := self.context.adapters.wanted_by(self.spec.target)).keys():
            if self._adapters - wanted.keys():
                self._adapters &= wanted.keys()
                await self._call_ranks("keep_adapters", list(self._adapters))
                continue
            adapter = next(each for digest, each in wanted.items() if digest not in self._adapters)
            for start in range(0, len(adapter.data), ADAPTER_PIECE_BYTES):
                await self._call_ranks("receive_adapter", adapter.data[start : start + ADAPTER_PIECE_BYTES])
            try:
                await self._call_ranks("add_adapter", adapter._replace(data=b""))
            except Refused as error:
                self.context.adapters.on_refused(adapter.digest, error)
            self._adapters.add(adapter.digest)  # if it was refused, the ranks that did take it drop it next

    async def _call_ranks(self, method: str, argument: object) -> None:
        await self.actors.call_all(lambda handle: getattr(handle, method).remote(argument), ADAPTER_SECONDS)

    def _on_stopped(self) -> None:
        self._is_reloading = False

    async def _reconfigure(self) -> None:
        """Gives the ranks a new KV cache and scheduler. They keep their weights."""
        actors = self.actors
        actors.new_incarnation()
        self.free_unused_host_pools()
        self._rank_settings = self._wanted_settings()
        settings = await self.spec.target.backend.settings_with_pools(actors, self.plan)
        handles = actors.handles
        # All ranks must finish each call before any gets the next, or a rank could block in a collective.
        await run_all(actors.get(handle.flush_cache.remote(), PAUSE_SECONDS) for handle in handles)
        await run_all(actors.get(handle.pause.remote(), PAUSE_SECONDS) for handle in handles)
        await run_all(actors.get(handle.reconfigure.remote(settings)) for handle in handles)
        await actors.wait_until_ready(poll_seconds=0.1)

    def _check_files(self) -> None:
        for loaded in self.actors.loaded_files:
            try:
                self._ranks.weights.check(loaded)
            except PermanentFailure:
                if self._ranks.weights.target == self.spec.target:
                    raise
                raise PlannedStop("it was restarting on files that the new version has overwritten") from None
            self.fingerprint = loaded.fingerprint

    async def _check_health(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), 1)
        self._woken.clear()
        if self.state is InstanceState.STARTING:  # change_role has given it other settings or weights
            await self._prepare_to_serve()
            self.set_state(InstanceState.READY)
        elif not self.is_settled:
            await self._follow()
        await self._take_adapters()
        await self.actors.check_health()


def expected_instance(spec: InstanceSpec) -> InstanceInfo:
    """What the routers are told about an instance that does not exist yet, so that requests wait for it."""
    plan = spec.plan
    return InstanceInfo(plan.name, plan.role, InstanceState.STARTING, plan=plan.summary(), version=spec.version)
