"""A Ray cluster's nodes, our agent on each of them, and the GPUs that we reserve there."""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from disagg.checkpoint.digests import Digests
from disagg.checkpoint.hub import download
from disagg.checkpoint.text_copy import copy_text_files
from disagg.settings import HostPoolFile, ReceivedFile
from launcher.errors import Failed
from launcher.processes import ProcessActivity, ProcessId, make_own_logs_private
from launcher.ray.connection import USER_UMASK_VARIABLE, connected
from launcher.ray.host_pools import HostPools
from launcher.ray.received_files import ReceivedFiles
from topology.discovery import local_node
from topology.errors import Refused
from topology.inventory import Gpu, GpuId, Inventory, Node, parse_gpu_ids
from topology.plan import InstancePlan, RankPlan

READ_BYTES = 64 << 10  # small enough that Ray sends it inline, not through the object store
SHARED_GPU_FRACTION = 0.01  # a rank's Ray resource with --share-gpus; our plan divides the memory, not Ray
DENIED_STATES = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES", "REMOVED")
IDENTIFY_SECONDS = 120  # for a task to start on each reserved GPU, and report its id
SCHEDULER_LAG_SECONDS = 1.0  # Ray's scheduler learns a little late that a GPU has come free


class NodeAgent:
    """An actor on each node, for work that must outlive the ranks there: downloads, reading logs, killing ranks.

    It also keeps the node's host caches. It is an async actor, so any number of instances can wait for one download.
    """

    def __init__(self) -> None:
        make_own_logs_private()
        if USER_UMASK_VARIABLE in os.environ:  # downloads go to the hub's cache, which users may share
            os.umask(int(os.environ[USER_UMASK_VARIABLE]))
        self._weights_lock = asyncio.Lock()
        self._tokenizer_lock = asyncio.Lock()
        self._progress = (0, 0)
        self._copies: Path | None = None
        self._host_pools = HostPools()
        self._received_files = ReceivedFiles()

    def __repr__(self) -> str:
        return "node agent"

    def hardware(self) -> Node:
        return local_node()

    async def download(
        self, model: str, revision: str | None, weights: bool, env: Mapping[str, str], tokenizer: bool = True
    ) -> Path:
        os.environ.update(env)
        lock = self._weights_lock if weights else self._tokenizer_lock
        on_progress = self._set_progress if weights else None
        async with lock:  # a second caller then finds the files in the cache
            return await asyncio.to_thread(
                download, model, revision, weights=weights, tokenizer=tokenizer, on_progress=on_progress
            )

    async def copy_text_files(self, folder: Path, trust_remote_code: bool) -> tuple[Path, Digests]:
        """Copies them into an owner-only folder, which is removed with Ray's session."""
        if self._copies is None:
            context = ray.get_runtime_context()
            session = Path(context.get_temp_dir(), context.get_session_name())
            self._copies = Path(tempfile.mkdtemp(prefix="tokenizers-", dir=session))
        return await asyncio.to_thread(copy_text_files, folder, trust_remote_code, self._copies)

    def host_pool(self, name: str, sizes: Mapping[str, int]) -> HostPoolFile:
        """`sizes` has every pool that the node should have. Any other is freed once its engines have stopped."""
        self._host_pools.keep_only(sizes)
        self._host_pools.grow(sizes)
        return self._host_pools.pools[name]

    def keep_host_pools(self, names: Collection[str]) -> None:
        self._host_pools.keep_only(names)

    def new_received_file(self, name: str, num_bytes: int) -> ReceivedFile:
        return self._received_files.create(name, num_bytes)

    def keep_received_files(self, names: Collection[str]) -> None:
        self._received_files.keep_only(names)

    def download_progress(self) -> tuple[int, int]:
        """The bytes of weights that have arrived, and their total."""
        return self._progress

    def read(self, path: str, offset: int) -> bytes:
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                return file.read(READ_BYTES)
        except FileNotFoundError:
            return b""

    def activity(self, process: ProcessId, worker_pids: tuple[int, ...]) -> ProcessActivity:
        return process.activity(worker_pids)

    async def kill(self, process: ProcessId, subreapers: tuple[ProcessId, ...]) -> None:
        """Uses a signal, since a frozen actor ignores Ray. Its subreapers then end their process trees, and exit."""
        process.signal(signal.SIGKILL)
        while process.alive or any(subreaper.alive for subreaper in subreapers):
            await asyncio.sleep(0.02)

    def _set_progress(self, done: int, total: int) -> None:
        self._progress = (done, total)


@dataclass(frozen=True)
class ClusterNode:
    name: str  # its name in plans
    node_id: str
    address: str
    gpu_count: int

    @property
    def actor_options(self) -> dict[str, Any]:
        """Ray's options for an actor that runs here and reserves nothing."""
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node_id, soft=False)}

    @cached_property
    def agent(self) -> Any:
        """The handle of this node's NodeAgent, which starts at first use."""
        options = {"max_restarts": -1, "max_task_retries": 3, "enable_task_events": False}
        return ray.remote(NodeAgent).options(**self.actor_options, **options).remote()


def cluster_nodes() -> dict[str, ClusterNode]:
    """The live nodes by name, with this process's node first."""
    own_id = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeID"] != own_id, node["NodeManagerAddress"], node["NodeID"]))

    # Name the nodes by the most readable field that tells them all apart.
    fields = ("NodeManagerHostname", "NodeManagerAddress", "NodeID")
    name_field = next(field for field in fields if len({node[field] for node in alive}) == len(alive))
    nodes = {}
    for node in alive:
        name = node[name_field]
        gpu_count = int(node["Resources"].get("GPU", 0))
        nodes[name] = ClusterNode(name, node["NodeID"], node["NodeManagerAddress"], gpu_count)
    return nodes


def lost_nodes(nodes: Mapping[str, ClusterNode]) -> frozenset[str]:
    """The nodes that Ray has declared dead. That is final: a host that rejoins is a new node."""
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return frozenset(name for name, node in nodes.items() if node.node_id not in alive)


class GpuReservation:
    """Holds particular GPUs, with one placement group for each.

    Ray cannot be asked for a particular GPU. So we reserve all that are free, see which they are, and release those
    that the plan does not use. The groups outlive the actors, so a restarted instance gets the same GPUs.
    """

    def __init__(self, nodes: Mapping[str, ClusterNode]) -> None:
        self._nodes = dict(nodes)
        self._groups: dict[str, dict[GpuId, PlacementGroup]] = {name: {} for name in nodes}

    def reserve_free(self) -> None:
        """Reserves every GPU that no other job holds."""
        requested: dict[PlacementGroup, str] = {}
        for name, node in self._nodes.items():
            for _ in range(node.gpu_count - len(self._groups[name])):
                group = placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node.node_id}])
                requested[group] = name

        deadline = time.monotonic() + SCHEDULER_LAG_SECONDS
        granted = [group for group in requested if _is_granted(group, deadline)]
        for group in requested.keys() - granted:
            remove_placement_group(group)

        identify = ray.remote(max_calls=0)(_assigned_gpu_id)  # by default, each task with a GPU costs a new process
        calls = {group: identify.options(**_options_in(group, 1)).remote() for group in granted}
        deadline = time.monotonic() + IDENTIFY_SECONDS
        for group, call in calls.items():
            try:
                gpu_id = ray.get(call, timeout=max(0, deadline - time.monotonic()))
            except RayError:  # its node has just been lost
                remove_placement_group(group)
            else:
                self._groups[requested[group]][gpu_id] = group

    def forget_node(self, name: str) -> None:
        """Releases a lost node's GPUs, and leaves it out from now on."""
        del self._nodes[name]
        for group in self._groups.pop(name).values():
            remove_placement_group(group)

    def keep_only(self, instances: Iterable[InstancePlan]) -> None:
        """Releases every GPU that these instances do not use."""
        gpus = {each for instance in instances for each in instance.node_gpus if each.node in self._nodes}
        needed = {self._group_of(each.node, each.gpu) for each in gpus}
        for groups in self._groups.values():
            for gpu_id, group in list(groups.items()):
                if group not in needed:
                    del groups[gpu_id]
                    remove_placement_group(group)

    def gpu_ids(self, node: str) -> list[GpuId]:
        """Ray's ids of the GPUs that we hold on a node: indices first, then UUIDs."""
        return sorted(self._groups[node], key=lambda gpu_id: (isinstance(gpu_id, str), gpu_id))

    def restrict(self, inventory: Inventory) -> Inventory:
        """The inventory, with only the nodes that are left and the GPUs that we hold."""
        nodes = []
        for node in inventory.nodes:
            if node.name not in self._nodes:
                continue
            held = self.gpu_ids(node.name)
            gpus = tuple(gpu for gpu in node.gpus if any(gpu.matches(ray_id) for ray_id in held))
            nodes.append(replace(node, gpus=gpus))
        return Inventory(tuple(nodes))

    def actor_options(self, rank: RankPlan, share_gpus: bool) -> dict[str, Any]:
        """Ray's options that put an actor where the plan has this rank."""
        if rank.node not in self._nodes:
            raise Failed(f"its node {rank.node} is lost")
        if rank.gpu is None:
            return self._nodes[rank.node].actor_options
        return _options_in(self._group_of(rank.node, rank.gpu), SHARED_GPU_FRACTION if share_gpus else 1)

    def _group_of(self, node: str, gpu: Gpu) -> PlacementGroup:
        for ray_id, group in list(self._groups[node].items()):  # a copy, as reserve_free may run on another thread
            if gpu.matches(ray_id):
                return group
        raise Refused(f"Another Ray job holds GPU {gpu.id} of {node}. Try again, or choose others with --gpus.")


def _assigned_gpu_id() -> GpuId:
    """Ray's ids are the entries of its node's CUDA_VISIBLE_DEVICES, where a UUID may be abbreviated."""
    return parse_gpu_ids(str(ray.get_gpu_ids()[0]))[0]


def _options_in(group: PlacementGroup, gpus: float) -> dict[str, Any]:
    return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}


def _is_granted(group: PlacementGroup, deadline: float) -> bool:
    """Waits for the scheduler's decision, not for a GPU to come free. A denial counts only after `deadline`."""
    while True:
        info = placement_group_table(group)
        if info["state"] == "CREATED":
            return True
        if time.monotonic() > deadline and info["stats"]["scheduling_state"] in DENIED_STATES:
            return False
        time.sleep(0.01)


def cluster_inventory(address: str) -> Inventory:
    """A cluster's hardware, without the GPUs that other jobs hold. Leaves nothing reserved."""
    with connected(address):
        nodes = cluster_nodes()
        reservation = GpuReservation(nodes)
        inventory = reserve_inventory(nodes, reservation)
        reservation.keep_only(())
        return inventory


def reserve_inventory(nodes: Mapping[str, ClusterNode], reservation: GpuReservation) -> Inventory:
    """A cluster's hardware. Every free GPU stays reserved, so that no other job takes one before the launch."""
    calls = {name: node.agent.hardware.remote() for name, node in nodes.items()}
    hardware: dict[str, Node] = {}
    for name, call in calls.items():
        try:
            hardware[name] = ray.get(call)
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Refused(f"Cannot inspect node {name}: {reason}. Every node needs this version of disagg.") from None

    reservation.reserve_free()
    described = []
    for name, node in hardware.items():
        gpus = tuple(_find_gpu(node, ray_id) for ray_id in reservation.gpu_ids(name))
        described.append(replace(node, name=name, gpus=gpus))
    return Inventory(tuple(described))


def _find_gpu(node: Node, ray_id: GpuId) -> Gpu:
    """Ray may be configured with GPUs that NVML does not list. For those, we know only the id."""
    return next((gpu for gpu in node.gpus if gpu.matches(ray_id)), Gpu(ray_id))
