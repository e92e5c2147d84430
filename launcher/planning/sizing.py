"""Sizes a config's ranks for its engine, places them, and names the smallest TP that fits if they do not."""

from dataclasses import replace
from typing import NamedTuple, cast

from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.settings import Dtype, EngineSettings, KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.planning.engines import EngineName
from launcher.planning.memory import (
    ESTIMATE_MARGIN,
    MIN_DEFAULT_CONTEXT,
    RankFootprint,
    fit_max_model_len,
    native_footprint,
    smallest_cache,
)
from launcher.planning.model import ModelInfo
from launcher.planning.tensors import stored_tensors
from launcher.planning.vllm_memory import UnknownSize, check_vllm_context, vllm_footprint, vllm_max_model_len
from topology.errors import DoesNotFit, Refused
from topology.inventory import GIB, Gpu, Inventory, Node, unique
from topology.plan import DeploymentPlan, Device, RankMemory, Requirements, RoleRequirements, Section
from topology.planner import plan_deployment

DEFAULT_TARGET_GAP_MS = 25.0  # on GPUs; a CPU's steps take longer than any gap worth keeping
PREFILL_SPARE_TOKENS = 32768
COMMON_TPS = (1, 2, 4, 8, 16, 32)  # for a model whose heads are unknown
OTHER_REMEDIES = "a smaller --max-model-len or KV cache, a higher --gpu-memory-utilization, or a smaller model"


def section_settings(
    config: DeploymentConfig, section: Section, device: Device, dtype: Dtype, max_model_len: int
) -> EngineSettings:
    """The built-in engine's settings with their defaults filled in, except those that depend on placement."""
    role = config.role(section)
    on_gpu = device == "cuda"
    expert_parallel = config.expert_parallel and role.dp > 1
    # Ranks that share experts keep the gap in every step, as another rank may have streams. Prefill's never have.
    keeps_gap = role.pp == 1 and (not expert_parallel or section == "decode" or config.colocated)
    # Stages overlap only on different chunks, so a pipeline gets the shortest chunks that still keep a GPU busy.
    gpu_step_tokens = 16384 if role.pp == 1 else SATURATING_TOKENS
    return EngineSettings(
        device=device,
        dtype=dtype,
        kv_cache_dtype=dtype if role.kv_cache_dtype == "auto" else cast(KVDtype, role.kv_cache_dtype),
        max_model_len=max_model_len,
        block_size=role.block_size or 16,
        max_num_seqs=role.max_num_seqs or (256 if on_gpu else 64),
        max_num_batched_tokens=role.max_num_batched_tokens or (gpu_step_tokens if on_gpu else 512),
        kv_cache_bytes=role.kv_cache_memory or (None if on_gpu else GIB),
        tp=role.tp,
        pp=role.pp,
        dp=role.dp,
        expert_parallel=expert_parallel,
        dual_batch_overlap=expert_parallel and role.dual_batch_overlap,
        dummy_weights=config.load_format == "dummy",
        quantization=config.quantization,
        speculate=role.speculate,
        host_cache_bytes=role.host_cache_memory or 0,
        enforce_eager=role.enforce_eager,
        prefix_caching=role.prefix_caching,
        target_gap_ms=_target_gap_ms(role, device) if keeps_gap else None,
    )


def _target_gap_ms(role: RoleConfig, device: Device) -> float | None:
    if role.target_gap_ms is None:
        return DEFAULT_TARGET_GAP_MS if device == "cuda" else None
    return role.target_gap_ms or None  # 0 turns it off


class FittedContext(NamedTuple):
    max_model_len: int
    notes: list[str]
    left_to_vllm: bool = False  # vLLM is to shorten it, if its caches hold less


class ModelSizer:
    def __init__(
        self, config: DeploymentConfig, model: ModelInfo, engine: EngineName, device: Device, dtype: Dtype
    ) -> None:
        self._config = config
        self._model = model
        self._engine = engine
        self._device = device
        self._size_notes: list[str] = []
        reads_headers = engine == "vllm" and model.hf_config  # the built-in engine's layers know their own sizes
        self._stored = stored_tensors(config.model or "", config.revision) if reads_headers else ()

        self._requested_context = config.max_model_len
        if engine == "vllm":
            lengths = [vllm_max_model_len(config, config.role(section)) for section in SECTIONS]
            self._requested_context = min((length for length in lengths if length is not None), default=None)
        elif model.spec and (config.max_model_len or 0) > model.spec.max_positions:
            raise Refused(
                f"--max-model-len {config.max_model_len} exceeds the model's {model.spec.max_positions} positions; "
                "lower it."
            )
        self._wanted_context = self._requested_context or model.max_positions or 0
        self._shortest_context = self._requested_context or min(self._wanted_context, MIN_DEFAULT_CONTEXT)

        self.settings = {each: section_settings(config, each, device, dtype, self._wanted_context) for each in SECTIONS}
        footprints = {section: self._footprint(section, config.role(section).tp) for section in SECTIONS}
        self.footprints = {section: footprint for section, footprint in footprints.items() if footprint}

    def requirements(self, max_model_len: int) -> Requirements:
        if self._engine == "vllm":  # it shortens a context that nobody asked for
            max_model_len = self._shortest_context

        def of_role(section: Section) -> RoleRequirements:
            role = self._config.role(section)
            footprint = self.footprints.get(section)
            memory = footprint.requirement(max_model_len) if footprint else None
            if memory and footprint and section == "prefill":
                memory = replace(memory, kv_limit=self._prefill_kv_limit(footprint))
            valid_tps = self._model.valid_tps
            return RoleRequirements(section, role.instances, role.tp, role.dp, role.pp, role.gpus, memory, valid_tps)

        return Requirements(
            prefill=of_role("prefill"),
            decode=of_role("decode"),
            device=self._device,
            colocated=self._config.colocated,
            share_gpus=self._config.share_gpus,
            utilization=self._config.gpu_memory_utilization,
        )

    def place(self, hardware: Inventory) -> DeploymentPlan:
        try:
            return plan_deployment(hardware, self.requirements(self._shortest_context))
        except DoesNotFit as error:
            raise Refused(f"{error} {self._memory_remedy(error.gpu_memory)}") from None

    def fit_context(self, plan: DeploymentPlan) -> FittedContext:
        wanted = self._wanted_context
        cache = smallest_cache(self.footprints, plan)
        if cache is None or self._requested_context == 0:  # 0 asks vLLM to fit it
            return FittedContext(wanted, [])
        is_requested = bool(self._requested_context)
        if self._engine == "native":
            return FittedContext(*fit_max_model_len(cache, wanted, is_requested=is_requested))
        notes = check_vllm_context(cache, wanted, is_requested=is_requested)
        return FittedContext(wanted, notes, left_to_vllm=bool(notes) and not is_requested)

    def notes(self, hardware: Inventory, plan: DeploymentPlan) -> tuple[str, ...]:
        """What could not be checked."""
        notes = list(self._size_notes)
        has_host_cache = any(settings.host_cache_bytes for settings in self.settings.values())
        if has_host_cache and any(node.memory is None for node in hardware.nodes):
            notes.append("The host caches are not checked, as the host's memory is not known.")
        if is_memory_known(hardware, plan):
            return unique(notes)
        if self._device == "cuda":
            notes.append("Memory is not checked, as the GPUs' is not known. Give it with --gpu-memory, such as 80GiB.")
        else:
            notes.append("Memory is not checked, as the inventory gives no `memory` for a node.")
        return unique(notes)

    def _footprint(self, section: Section, tp: int) -> RankFootprint | None:
        model = self._model
        settings = replace(self.settings[section], tp=tp)
        if self._engine == "native":
            return native_footprint(model.spec, settings) if model.spec else None
        if not model.hf_config:
            return None
        role = self._config.role(section).model_copy(update={"tp": tp})
        try:
            footprint = vllm_footprint(self._config, role, model, self._stored, settings)
        except UnknownSize as reason:
            self._size_notes.append(f"Memory is not checked, as {reason}.")
            return None
        self._size_notes += footprint.notes
        return footprint

    def _prefill_kv_limit(self, footprint: RankFootprint) -> int | None:
        """Prefill holds only the prompts in flight: at worst a full-length one, and some that are being sent."""
        if self._config.colocated or self._engine == "vllm" or not footprint.cache:
            return None
        num_tokens = int(self._wanted_context / ESTIMATE_MARGIN) + PREFILL_SPARE_TOKENS
        return footprint.cache.sequence_bytes(num_tokens)

    def _memory_remedy(self, gpu_memory: int) -> str:
        roles = {section: self._config.role(section) for section in SECTIONS if self._config.role(section).instances}
        tps = {section: self._smallest_tp(section, gpu_memory) for section in roles}
        if None in tps.values():
            return f"No TP is enough. Use larger GPUs, {OTHER_REMEDIES}."
        raised = {section: tp for section, tp in tps.items() if tp != roles[section].tp}
        if not raised:
            return f"Each rank would fit on an idle GPU of its own. Use more GPUs, {OTHER_REMEDIES}."
        flags = " ".join(f"--{section}-tp {tp}" for section, tp in raised.items())
        num_gpus = sum(role.instances * (tps[section] or 0) * role.dp * role.pp for section, role in roles.items())
        on_one_node = ", with each instance of vLLM on one node" if self._engine == "vllm" else ""
        return (
            f"The smallest TP that fits is {flags}, which takes {num_gpus} GPUs{on_one_node}. "
            f"Otherwise use {OTHER_REMEDIES}."
        )

    def _smallest_tp(self, section: Section, gpu_memory: int) -> int | None:
        """From the role's own TP upwards."""
        own_tp = self._config.role(section).tp
        for tp in (own_tp, *(tp for tp in self._model.valid_tps or COMMON_TPS if tp > own_tp)):
            try:
                footprint = self._footprint(section, tp)
            except Refused:  # such as a TP that would split a quantization group
                continue
            if not footprint or self._fits_alone(footprint.requirement(self._shortest_context), gpu_memory):
                return tp
        return None

    def _fits_alone(self, memory: RankMemory, gpu_memory: int) -> bool:
        one_gpu = Inventory((Node("", (Gpu(0, memory_total=gpu_memory),)),))
        one_rank = Requirements(
            RoleRequirements("prefill", memory=memory),
            RoleRequirements("decode", instances=0),
            utilization=self._config.gpu_memory_utilization,
        )
        try:
            plan_deployment(one_gpu, one_rank)
        except DoesNotFit:
            return False
        return True


def is_memory_known(hardware: Inventory, plan: DeploymentPlan) -> bool:
    host_memory = {node.name: node.memory for node in hardware.nodes}
    ranks = [rank for instance in plan.instances for rank in instance.ranks]
    return all(rank.gpu.memory_total if rank.gpu else host_memory.get(rank.node) for rank in ranks)
