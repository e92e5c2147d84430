"""Estimates each role's memory, places the ranks, and chooses the batch limits and max_model_len to fit."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.settings import Dtype, EngineSettings, KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.planning.memory import (
    BASE_NUM_SEQS,
    MIN_DEFAULT_CONTEXT,
    RankFootprint,
    SmallestCache,
    smallest_cache,
)
from launcher.planning.model import ModelInfo
from launcher.planning.tiers import DEFAULT_DISK_BYTES
from topology.inventory import GIB, Inventory, unique
from topology.plan import DeploymentPlan, Device, InstancePlan, Requirements, RoleRequirements, Section

DEFAULT_TARGET_GAP_MS = 25.0  # inter-token latency target on GPUs; CPU steps are too slow to have one
CATCH_UP_GAP_MS = 40.0  # leaves room for jitter below the usual SLO of 50 ms


def section_settings(
    config: DeploymentConfig, section: Section, device: Device, dtype: Dtype, max_model_len: int
) -> EngineSettings:
    """The built-in engine's settings with their defaults filled in, except those that depend on placement."""
    role = config.role(section)
    on_gpu = device == "cuda"
    expert_parallel = config.expert_parallel and role.dp > 1
    # With EP, the ITL target limits every step, as another rank may be decoding. Prefill ranks never decode: skip it.
    has_itl_target = role.pp == 1 and (not expert_parallel or section == "decode" or config.colocated)
    target_gap_ms = _target_gap_ms(role, device) if has_itl_target else None
    # A target that the user gave is never raised, and nor is a split's, whose purpose is steady streams.
    may_catch_up = config.colocated and target_gap_ms and role.target_gap_ms is None
    # Pipeline stages overlap only across chunks, so PP uses the smallest chunk that still saturates a GPU.
    gpu_step_tokens = 16384 if role.pp == 1 else SATURATING_TOKENS
    return EngineSettings(
        device=device,
        dtype=dtype,
        kv_cache_dtype=dtype if role.kv_cache_dtype == "auto" else cast(KVDtype, role.kv_cache_dtype),
        max_model_len=max_model_len,
        block_size=role.block_size or 16,
        max_num_seqs=role.max_num_seqs or (BASE_NUM_SEQS if on_gpu else 64),
        max_num_batched_tokens=role.max_num_batched_tokens or (gpu_step_tokens if on_gpu else 512),
        kv_cache_bytes=role.kv_cache_memory or (None if on_gpu else GIB),
        tp=role.tp,
        pp=role.pp,
        dp=role.dp,
        expert_parallel=expert_parallel,
        dual_batch_overlap=expert_parallel and role.dual_batch_overlap,
        dummy_weights=config.load_format == "dummy",
        quantization=config.quantization,
        hf_overrides=json.dumps([config.hf_overrides or {}, config.rope_scaling], sort_keys=True),
        max_loras=config.max_loras or 0,
        max_lora_rank=config.max_lora_rank or 0,
        speculate=role.speculate,
        host_cache_bytes=role.host_cache_memory or 0,
        disk_cache=role.disk_cache,
        disk_cache_bytes=role.disk_cache_size or DEFAULT_DISK_BYTES,
        enforce_eager=role.enforce_eager,
        enable_sleep_mode=role.enable_sleep_mode,
        prefix_caching=role.prefix_caching,
        target_gap_ms=target_gap_ms,
        catch_up_gap_ms=CATCH_UP_GAP_MS if may_catch_up else None,
    )


def _target_gap_ms(role: RoleConfig, device: Device) -> float | None:
    if role.target_gap_ms is None:
        return DEFAULT_TARGET_GAP_MS if device == "cuda" else None
    return role.target_gap_ms or None  # 0 turns it off


class BatchLimits(NamedTuple):
    """A limit is None if the engine picks its own default."""

    max_num_batched_tokens: int | None
    max_num_seqs: int | None


class FittedContext(NamedTuple):
    max_model_len: int
    notes: list[str]
    left_to_vllm: bool = False  # let vLLM shorten max_model_len if its KV cache is too small


class EnginePlanner(ABC):
    """Checks one config for an engine, sizes its ranks and places them. Each engine has a subclass."""

    @staticmethod
    @abstractmethod
    def check_options(config: DeploymentConfig, model: ModelInfo, dtype: Dtype, chat_template: str | None) -> list[str]:
        """Raises Refused for options that the engine cannot run. Returns notes for the user."""

    @staticmethod
    @abstractmethod
    def check_installed(config: DeploymentConfig, reason: str, device: Device) -> None:
        """Raises Refused if this host lacks the engine's software. `reason` says why the engine was chosen."""

    @staticmethod
    def check_placement(instances: Sequence[InstancePlan]) -> list[str]:
        """Raises DoesNotFit if the engine cannot run on these GPUs. Returns any unusual demands on the hardware."""
        return []

    def __init__(self, config: DeploymentConfig, model: ModelInfo, device: Device, dtype: Dtype) -> None:
        self._config = config
        self._model = model
        self._device = device
        self._size_notes: list[str] = []

        self._requested_context = self._find_requested_context()
        self._wanted_context = self._requested_context or model.max_positions or 0
        self._shortest_context = self._requested_context or min(self._wanted_context, MIN_DEFAULT_CONTEXT)

        self.settings = {each: section_settings(config, each, device, dtype, self._wanted_context) for each in SECTIONS}
        self._usual_settings = dict(self.settings)
        footprints = {section: self._footprint(section) for section in SECTIONS}
        self.footprints = {section: footprint for section, footprint in footprints.items() if footprint}

    @abstractmethod
    def place(self, hardware: Inventory) -> DeploymentPlan:
        """Places the ranks for the shortest acceptable context."""

    @abstractmethod
    def _find_requested_context(self) -> int | None:
        """The max_model_len that the user asked for. 0 means that vLLM picks the length that fits."""

    @abstractmethod
    def _footprint(self, section: Section) -> RankFootprint | None:
        """The memory of one of the role's ranks, or None if it is not known."""

    @abstractmethod
    def _fit_context_to(self, cache: SmallestCache, is_requested: bool) -> FittedContext: ...

    def _prefill_kv_limit(self, footprint: RankFootprint) -> int | None:
        """The most KV memory that a prefill rank can use, if there is such a limit."""
        return None

    def memory_advice(self) -> list[str]:
        """Ways to leave more memory for KV that no remedy can try, as they change the model."""
        return []

    def default_host_cache(self, hardware: Inventory, plan: DeploymentPlan) -> int:
        """Each rank's share of the host cache, in bytes, for a role that sets none."""
        return 0

    def batch_limits(self, section: Section) -> BatchLimits:
        settings = self.settings[section]
        return BatchLimits(settings.max_num_batched_tokens, settings.max_num_seqs)

    def requirements(self, max_model_len: int) -> Requirements:
        def of_role(section: Section) -> RoleRequirements:
            role = self._config.role(section)
            footprint = self.footprints.get(section)
            memory = footprint.requirement(max_model_len) if footprint else None
            if memory and footprint and section == "prefill":
                memory = replace(memory, kv_limit=self._prefill_kv_limit(footprint))
            return RoleRequirements(section, role.instances, role.tp, role.dp, role.pp, role.gpus, memory)

        return Requirements(
            prefill=of_role("prefill"),
            decode=of_role("decode"),
            device=self._device,
            colocated=self._config.colocated,
            share_gpus=self._config.share_gpus,
            utilization=self._config.gpu_memory_utilization,
        )

    def fit_context(self, plan: DeploymentPlan) -> FittedContext:
        cache = smallest_cache(self.footprints, plan)
        if cache is None or self._requested_context == 0:
            return FittedContext(self._wanted_context, [])
        return self._fit_context_to(cache, is_requested=bool(self._requested_context))

    def notes(self, hardware: Inventory, plan: DeploymentPlan) -> tuple[str, ...]:
        """Notes for the user: defaults that were lowered, and memory that could not be checked."""
        notes = list(self._size_notes)
        for section in SECTIONS:
            chosen, usual = (each[section].max_num_batched_tokens for each in (self.settings, self._usual_settings))
            if chosen != usual:
                notes.append(
                    f"{section} runs at most {chosen} tokens in a step, not {usual}, to leave memory for KV. "
                    "--max-num-batched-tokens overrides that."
                )
        has_host_cache = any(settings.host_cache_bytes for settings in self.settings.values())
        if has_host_cache and any(node.memory is None for node in hardware.nodes):
            notes.append("The host caches are not checked, as the host's memory is not known.")
        if is_memory_known(hardware, plan):
            return unique(notes)
        if self._device == "cuda":
            notes.append("Memory is not checked, as GPU memory is unknown. Give it with --gpu-memory, such as 80GiB.")
        else:
            notes.append("Memory is not checked, as the inventory gives no `memory` for a node.")
        return unique(notes)


def is_memory_known(hardware: Inventory, plan: DeploymentPlan) -> bool:
    host_memory = {node.name: node.memory for node in hardware.nodes}
    ranks = [rank for instance in plan.instances for rank in instance.ranks]
    return all(rank.gpu.memory_total if rank.gpu else host_memory.get(rank.node) for rank in ranks)
