"""Everything that the supervisor does differently for the built-in engine and for vLLM.

This module imports no Ray, so that `launch --dry-run` starts quickly.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disagg.checkpoint.hub import draft_weight_files, find_folder, text_files, weight_files_by_name
from disagg.models.base import Checkpoint
from disagg.settings import Address, EngineSettings, WorkerAddresses
from disagg.tasks import run_all
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.config.vllm_options import vllm_flag_values
from launcher.network import NCCL_DEFAULTS
from launcher.planning import ResolvedConfig
from launcher.planning.collectives import shared_gpu_variables
from launcher.planning.vllm_pairs import connector_setting
from launcher.ray.actors import RankActor
from launcher.vllm.actor import VllmActor
from launcher.vllm.command import VllmCommand, VllmInvocation, preview_commands
from launcher.vllm.weights import VllmFiles
from topology.inventory import Inventory
from topology.plan import InstancePlan, RankPlan, Role, Section

if TYPE_CHECKING:
    from launcher.supervisor.actor_group import ActorGroup
    from launcher.supervisor.version_files import ReceivedUpdate

Files = dict[str, Path]  # by name
# vLLM can pair two instances only if these options are compatible, and it finds out only at the first request.
VLLM_PAIRING_OPTIONS = {"tp", "pp", "block_size", "kv_cache_dtype", "kv_layout", "vllm_args", "env"}
VLLM_RUNS = {"tool_call_parser", "reasoning_parser", "logprobs_mode"}  # otherwise these are the router's


class Backend(ABC):
    resumes_streams = False  # the router can continue an unfinished answer on another instance
    reports_all_links = False  # otherwise the router's status lists only the links that have failed
    reports_all_text_files = False  # otherwise an instance hashes only the text files that it reads
    updates_in_place = False  # its ranks can take another role, cache or weights, and pause, with no restart
    needs_download = False  # the launcher must fetch the weights for it
    vocab_size: int | None = None  # set if the router tokenizes for this engine
    # The role whose processes map their peers' whole KV cache through CUDA IPC. Such a mapping outlives the peer, and
    # keeps the peer's GPU memory allocated.
    kv_mapping_role: Role | None = None

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved = resolved
        self._config = resolved.config

    @abstractmethod
    async def start(
        self, actors: "ActorGroup", plan: InstancePlan, received: Sequence["ReceivedUpdate"]
    ) -> tuple[Address, ...]:
        """Spawns an instance's actors. Returns the address at which the router calls each data-parallel rank."""

    @abstractmethod
    def find_files(self) -> tuple[Files, Files]:
        """The weights, and the text files (config, tokenizer, templates), that the engine would load on this node."""

    def rank_settings(self, plan: InstancePlan) -> list[EngineSettings]:
        """The settings of each rank that a change of role can replace without a restart."""
        return []

    async def settings_with_pools(self, actors: "ActorGroup", plan: InstancePlan) -> list[EngineSettings]:
        """`rank_settings`, with each rank's host cache. Its node's agent makes the pool if there is none yet."""
        settings, context = self.rank_settings(plan), actors.context
        for rank, (node, name, num_bytes) in enumerate(self._resolved.host_pool_shares(plan)):
            sizes = {name: num_bytes} | context.host_pools[node]
            pool = await actors.get(context.nodes[node].agent.host_pool.remote(name, sizes))
            settings[rank] = replace(settings[rank], host_pool=pool)
        return settings

    def instance_options(self, section: Section) -> dict[str, Any]:
        """The options whose change replaces or updates the instances of this role."""
        config = self._config
        role = config.role(section)
        return role.model_dump(exclude={"instances", "min_instances", "max_instances"}) | {
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "expert_parallel": config.expert_parallel and (section == "decode" or role.dp > 1),
        }

    def version_options(self) -> object:
        """The per-role options whose change makes a new version, and so replaces all instances."""
        return self.draft_checkpoint

    async def download(self, actors: "ActorGroup", node: str) -> Path:
        """Fetches all that an instance loads. Returns the model's folder on that node."""
        if self.needs_download and (draft := self.draft_checkpoint):
            config = self._config.model_copy(update=draft._asdict())
            await actors.download_model(node, config, weights=True, tokenizer=False)
        return await actors.download_model(node, self._config, weights=self.needs_download)

    @property
    def draft_checkpoint(self) -> Checkpoint | None:
        spec = self._resolved.spec
        return spec.draft.checkpoint if spec and spec.draft else None

    def separate_tokenizer(self) -> DeploymentConfig | None:
        """If the tokenizer comes from another repository or folder, a config that has that one as its model."""
        return None

    def preview_commands(self) -> dict[str, VllmCommand]:
        """For --dry-run: the external command that each instance would run, if any."""
        return {}


class NativeBackend(Backend):
    resumes_streams = True
    reports_all_links = True
    updates_in_place = True

    def __init__(self, resolved: ResolvedConfig) -> None:
        super().__init__(resolved)
        self.needs_download = resolved.config.load_format != "dummy"
        self.vocab_size = resolved.spec.vocab_size if resolved.spec else None

    async def start(
        self, actors: "ActorGroup", plan: InstancePlan, received: Sequence["ReceivedUpdate"]
    ) -> tuple[Address, ...]:
        settings = await self.settings_with_pools(actors, plan)
        handles = {}
        addresses: dict[int, WorkerAddresses] = {}
        folders = {}

        async def start_rank(rank: int) -> None:
            handles[rank] = await self.spawn_rank(actors, plan, rank)
            addresses[rank] = await actors.get(handles[rank].listen.remote(settings[rank], rank, actors.context.secret))

        async def download(node: str) -> None:
            folders[node] = await self.download(actors, node)

        ranks = range(len(plan.ranks))
        await run_all([*map(start_rank, ranks), *map(download, plan.nodes)])  # ranks import torch while nodes download

        in_order = [addresses[rank] for rank in ranks]

        async def run_rank(rank: int, node: str) -> None:
            files = [each.on(node) for each in received]
            await actors.get(handles[rank].run.remote(self._resolved.spec, folders[node], in_order, files))

        await run_all(run_rank(rank, plan.ranks[rank].node) for rank in ranks)
        return tuple(leader.control for leader in in_order[:: plan.engine_ranks])

    async def spawn_rank(self, actors: "ActorGroup", plan: InstancePlan, rank: int) -> Any:
        devices = {"CUDA_VISIBLE_DEVICES": visible_devices(plan.ranks[rank], self._resolved.inventory)}
        role = self._config.role(plan.section)
        nccl = NCCL_DEFAULTS | shared_gpu_variables(role, plan, rank)
        return await actors.spawn(RankActor, plan.ranks[rank], f"rank {rank}", role.env | devices, default_env=nccl)

    def find_files(self) -> tuple[Files, Files]:
        folder = find_folder(self._resolved.model_location, self._config.revision)
        if folder is None:
            return {}, {}
        weights = weight_files_by_name(folder) if self.needs_download else {}
        if self.needs_download and (draft := self.draft_checkpoint) and (draft_folder := find_folder(*draft)):
            weights |= draft_weight_files(draft_folder)
        present = {name: path for name, path in weights.items() if path.exists()}
        return present, text_files(folder, self._config.trust_remote_code)

    def rank_settings(self, plan: InstancePlan) -> list[EngineSettings]:
        return [self._resolved.engine_settings(plan, rank) for rank in range(len(plan.ranks))]


class VllmBackend(Backend):
    reports_all_text_files = True

    def __init__(self, resolved: ResolvedConfig) -> None:
        super().__init__(resolved)
        config = resolved.config
        if (
            resolved.device == "cuda"
            and not config.colocated
            and connector_setting(config, "kv_buffer_device") != "cpu"
        ):
            pushes = connector_setting(config, "kv_connector") == "NixlPushConnector"
            self.kv_mapping_role = "prefill" if pushes else "decode"

    async def start(
        self, actors: "ActorGroup", plan: InstancePlan, received: Sequence["ReceivedUpdate"]
    ) -> tuple[Address, ...]:
        """One actor on the first GPU runs `vllm serve`. The reservation holds the instance's other GPUs."""
        actor = await actors.spawn(VllmActor, replace(plan.ranks[0], cores=()))  # vLLM pins its own workers
        await actors.get(actor.run.remote(VllmInvocation.of(self._resolved, plan), actors.context.secret))
        await actors.wait_until_ready(poll_seconds=0.25)  # until then, a port collision may change its address
        address = await actors.get(actor.address.remote())
        return (address,) * plan.dp  # one API server serves every data-parallel rank

    def find_files(self) -> tuple[Files, Files]:
        files = VllmFiles.of(VllmInvocation.of(self._resolved, self._resolved.plan.instances[0]))
        return files.weights(), files.text()

    def instance_options(self, section: Section) -> dict[str, Any]:
        options = super().instance_options(section)
        del options["target_gap_ms"]  # only the autoscaler reads it
        return options | self._config.model_dump(include=VLLM_RUNS)

    def version_options(self) -> object:
        """vllm_args always count, since they may name other weights or quantize them."""
        names = {"vllm_args"} if self._config.colocated else VLLM_PAIRING_OPTIONS
        return [self._config.role(section).model_dump(include=names) for section in SECTIONS]

    def separate_tokenizer(self) -> DeploymentConfig | None:
        flags = vllm_flag_values(self._config.role(self._resolved.plan.instances[0].section).vllm_args)
        source = {"model": flags.get("--tokenizer"), "revision": flags.get("--tokenizer-revision")}
        return self._config.model_copy(update=source) if source["model"] else None

    def preview_commands(self) -> dict[str, VllmCommand]:
        return preview_commands(self._resolved)


BACKENDS: dict[str, type[Backend]] = {"native": NativeBackend, "vllm": VllmBackend}


def backend_of(resolved: ResolvedConfig) -> Backend:
    return BACKENDS[resolved.engine](resolved)


def visible_devices(rank: RankPlan, inventory: Inventory) -> str:
    """A rank's CUDA_VISIBLE_DEVICES: its own GPU, which so becomes cuda:0, and then the node's other GPUs.

    NCCL and CUDA IPC need the peers' GPUs to be visible, and scaling may later put a peer on any of them.
    """
    if rank.gpu is None:
        return ""
    gpus = [rank.gpu]
    if not rank.gpu.is_mig:
        node = next(node for node in inventory.nodes if node.name == rank.node)
        gpus += [gpu for gpu in node.gpus if gpu.id != rank.gpu.id and not gpu.is_mig]
    return ",".join(str(gpu.uuid or gpu.id) for gpu in gpus)
