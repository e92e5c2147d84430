"""The instances under supervision, and how each engine's are started."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from disagg.router.pool import InstanceInfo
from disagg.router.status import InstanceState
from disagg.settings import Address, EngineSettings, WorkerAddresses
from launcher.ray.actors import RankActor
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext, run_all
from launcher.supervisor.reconciler import InstanceSpec, ServicePhase
from launcher.supervisor.services import PermanentFailure, SupervisedService
from launcher.supervisor.version_files import list_names
from launcher.vllm.actor import VllmActor
from launcher.vllm.command import VllmInvocation, kv_mapping_role
from topology.inventory import Inventory, NodeGpu
from topology.plan import InstancePlan, RankPlan

PAUSE_SECONDS = 60  # for the ranks to end their last step, or else they restart


class InstanceService(SupervisedService):
    """A prefill, decode or colocated instance."""

    def __init__(
        self,
        context: DeploymentContext,
        spec: InstanceSpec,
        get_instances: Callable[[], Iterable["InstanceService"]],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(context.with_resolved(spec.resolved), spec.plan.name, on_change)
        self.spec = spec
        self._get_instances = get_instances
        self._addresses: tuple[Address, ...] = ()
        self._engine_settings: list[EngineSettings] = []  # what each of its ranks runs with
        self._fingerprint: str | None = None
        self._unlinked_since: float | None = None
        self._mapped_caches: dict[ActorGroup, frozenset[NodeGpu]] = {}  # peers that it may have mapped, and their GPUs

    @property
    def plan(self) -> InstancePlan:
        return self.spec.plan

    @property
    def serving(self) -> bool:
        return self.phase in (ServicePhase.READY, ServicePhase.DRAINING)

    @property
    def unlinked_seconds(self) -> float:
        return 0 if self._unlinked_since is None else time.monotonic() - self._unlinked_since

    def set_unlinked(self, unlinked: bool) -> None:
        """`unlinked`: its processes are ready, but the router cannot use it. That time is not time spent serving."""
        if unlinked:
            self._serving_since = time.monotonic()
            self._unlinked_since = self._unlinked_since or self._serving_since
        else:
            self._unlinked_since = None

    def track_pinned_gpus(self) -> frozenset[NodeGpu]:
        """The GPUs on which its processes may keep a dead peer's KV cache allocated. Call it at each change of phase.

        vLLM does not say what it has mapped. So any peer counts that has served on its node at the same time.
        """
        if self.plan.role != kv_mapping_role(self.context.resolved):
            return frozenset()
        peers = [each for each in self._serving_its_version() if each.plan.role != self.plan.role]
        live = {peer.actors: peer.plan.node_gpus for peer in peers if peer.plan.node == self.plan.node}
        if self.serving:
            self._mapped_caches |= live
        elif self.phase not in (ServicePhase.STOPPING, ServicePhase.TERMINATING):  # those processes have ended
            self._mapped_caches = {}
        return frozenset(gpu for peer, gpus in self._mapped_caches.items() if peer not in live for gpu in gpus)

    def adopt(self, spec: InstanceSpec) -> None:
        """Takes a spec that its processes, if it has any, already meet."""
        self.spec = spec
        self.context = self.actors.context = self.context.with_resolved(spec.resolved)
        self.actors.name = spec.plan.name

    def move(self, spec: InstanceSpec) -> None:
        """Takes another placement, while it has no processes."""
        self.adopt(spec)
        self._failures.clear()

    async def change_role(self, spec: InstanceSpec) -> None:
        """Keeps the processes, under the spec's name and role."""
        await self.actors.copy_logs()  # what they have written so far belongs in the old name's log
        self.adopt(spec)
        if self.serving and self._engine_settings == self._wanted_settings():
            self.set_phase(ServicePhase.READY)
        elif self.serving:
            self.actors.stage = "changing role"
            self.set_phase(ServicePhase.STARTING)

    def info(self) -> InstanceInfo:
        """What the router is told of this instance."""
        return replace(
            expected_instance(self.spec),
            state=self.state,
            incarnation=self.actors.incarnation,
            addresses=self._addresses if self.serving else (),
            pids=self.actors.pids,
            restarts=self.restarts,
            fingerprint=self._fingerprint,
        )

    async def _start_actors(self) -> None:
        start = _start_vllm if self.context.resolved.engine == "vllm" else _start_native
        self._engine_settings = self._wanted_settings()
        self._addresses = await start(self.actors, self.plan)

    def _wanted_settings(self) -> list[EngineSettings]:
        resolved = self.context.resolved
        ranks = range(len(self.plan.ranks)) if resolved.engine == "native" else ()
        return [resolved.engine_settings(self.plan, rank) for rank in ranks]

    async def _prepare_to_serve(self) -> None:
        self._check_files()
        while self._engine_settings != self._wanted_settings():  # its role has changed, and may again meanwhile
            self._engine_settings = self._wanted_settings()
            await self._reconfigure()

    async def _reconfigure(self) -> None:
        """Gives the ranks a new KV cache and scheduler. They keep their weights."""
        actors = self.actors
        actors.new_incarnation()
        handles = actors.handles
        # Each stage needs all ranks to have finished the last, or one would wait in a collective for another.
        await run_all(actors.get(handle.wait_until_idle.remote(), PAUSE_SECONDS) for handle in handles)
        await run_all(actors.get(handle.pause.remote(), PAUSE_SECONDS) for handle in handles)
        await run_all(actors.get(handle.reconfigure.remote(self._engine_settings)) for handle in handles)
        await actors.wait_until_ready(poll_seconds=0.1)

    def _check_files(self) -> None:
        """KV from other weights would give wrong text, and so would an answer that went on with other weights."""
        resolved = self.context.resolved
        files = self.context.files[self.spec.version]
        for loaded in self.actors.loaded_files:
            if changed := files.admit(loaded, all_text=resolved.engine == "vllm"):
                raise PermanentFailure(
                    f"the files of {resolved.model_location} have changed since version {self.spec.version} was made, "
                    f"or differ between nodes: {list_names(changed)}. Put the old ones back and run `disagg scale`, "
                    "or run `disagg apply` to serve the new ones"
                )
        self._fingerprint = files.fingerprint

    def _serving_its_version(self) -> list["InstanceService"]:
        return [each for each in self._get_instances() if each.serving and each.spec.version == self.spec.version]

    async def _check_health(self) -> None:
        await asyncio.sleep(1)
        if self.phase is ServicePhase.STARTING:  # its new role has other settings
            await self._prepare_to_serve()
            self.set_phase(ServicePhase.READY)
        await self.actors.check_health()


def expected_instance(spec: InstanceSpec) -> InstanceInfo:
    """What the router is told of an instance that does not exist yet, so that requests wait for it."""
    return InstanceInfo(
        spec.plan.name, spec.plan.role, InstanceState.STARTING, plan=spec.plan.summary(), version=spec.version
    )


async def _start_native(actors: ActorGroup, plan: InstancePlan) -> tuple[Address, ...]:
    """Starts an actor for each rank. Returns the address of each data-parallel rank's leader."""
    resolved = actors.context.resolved
    handles = {}
    addresses: dict[int, WorkerAddresses] = {}
    folders = {}

    async def start_rank(rank: int) -> None:
        handles[rank] = await spawn_rank(actors, plan, rank)
        settings = resolved.engine_settings(plan, rank)
        addresses[rank] = await actors.get(handles[rank].listen.remote(settings, rank, actors.context.secret))

    async def download(node: str) -> None:
        folders[node] = await actors.download_model(node, weights=resolved.config.load_format != "dummy")

    ranks = range(len(plan.ranks))
    await run_all([*map(start_rank, ranks), *map(download, plan.nodes)])  # ranks import torch while nodes download

    all_addresses = [addresses[rank] for rank in ranks]
    calls = []
    for rank, placement in enumerate(plan.ranks):
        _, device = visible_devices(placement, resolved.inventory)
        calls.append(handles[rank].run.remote(resolved.spec, folders[placement.node], device, all_addresses))
    await run_all(actors.get(call) for call in calls)
    return tuple(leader.control for leader in all_addresses[:: plan.engine_ranks])


async def spawn_rank(actors: ActorGroup, plan: InstancePlan, rank: int) -> Any:
    resolved = actors.context.resolved
    visible, _ = visible_devices(plan.ranks[rank], resolved.inventory)
    env = resolved.role_config(plan).env | {"CUDA_VISIBLE_DEVICES": visible}
    return await actors.spawn(RankActor, plan.ranks[rank], f"rank {rank}", env)


def visible_devices(rank: RankPlan, inventory: Inventory) -> tuple[str, str]:
    """A rank's CUDA_VISIBLE_DEVICES, and its torch device.

    NCCL and CUDA IPC need the peers' GPUs to be visible, and scaling may put a peer on any GPU of the inventory.
    The rank's own GPU comes first, so a library that uses the default device uses the right one.
    """
    if rank.gpu is None:
        return "", "cpu"
    gpus = [rank.gpu]
    if not rank.gpu.is_mig:
        node = next(node for node in inventory.nodes if node.name == rank.node)
        gpus += [gpu for gpu in node.gpus if gpu.id != rank.gpu.id and not gpu.is_mig]
    return ",".join(str(gpu.uuid or gpu.id) for gpu in gpus), "cuda:0"


async def _start_vllm(actors: ActorGroup, plan: InstancePlan) -> tuple[Address, ...]:
    """Starts one actor, on the instance's first GPU. The reservation holds the other GPUs for it."""
    context = actors.context
    actor = await actors.spawn(VllmActor, replace(plan.ranks[0], cores=()))  # vLLM pins its own workers
    await actors.get(actor.run.remote(VllmInvocation.of(context.resolved, plan), context.secret))
    await actors.wait_until_ready(poll_seconds=0.25)  # until then, a port collision may change its address
    address = await actors.get(actor.address.remote())
    return (address,) * plan.dp  # one API server serves every data-parallel rank
