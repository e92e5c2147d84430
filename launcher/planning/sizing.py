"""Estimates each role's memory, places the ranks, and chooses max_num_batched_tokens and max_model_len to fit."""

import json
from dataclasses import replace
from typing import NamedTuple, cast

from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.settings import Dtype, EngineSettings, KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.planning.candidates import other_tps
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
from launcher.planning.remedies import Fixable
from launcher.planning.vllm_memory import check_vllm_context, vllm_footprint, vllm_max_model_len
from launcher.planning.vllm_weights import UnknownSize
from launcher.text import first_sentence
from topology.errors import DoesNotFit, Refused
from topology.inventory import GIB, Inventory, unique
from topology.plan import DeploymentPlan, Device, Requirements, RoleRequirements, Section
from topology.planner import plan_deployment

DEFAULT_TARGET_GAP_MS = 25.0  # inter-token latency target on GPUs; CPU steps are too slow to have one
PREFILL_SPARE_TOKENS = 32768
# The default max_num_batched_tokens is halved while activations take more memory than the KV cache gets, down to the
# first value. It drops to the second only if the rank would not fit otherwise, as that costs prefill throughput.
SHORT_STEP_TOKENS, SHORTEST_STEP_TOKENS = 2048, 512


def section_settings(
    config: DeploymentConfig, section: Section, device: Device, dtype: Dtype, max_model_len: int
) -> EngineSettings:
    """The built-in engine's settings with their defaults filled in, except those that depend on placement."""
    role = config.role(section)
    on_gpu = device == "cuda"
    expert_parallel = config.expert_parallel and role.dp > 1
    # With EP, the ITL target limits every step, as another rank may be decoding. Prefill ranks never decode: skip it.
    has_itl_target = role.pp == 1 and (not expert_parallel or section == "decode" or config.colocated)
    # Pipeline stages overlap only across chunks, so PP uses the smallest chunk that still saturates a GPU.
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
        hf_overrides=json.dumps([config.hf_overrides or {}, config.rope_scaling], sort_keys=True),
        speculate=role.speculate,
        host_cache_bytes=role.host_cache_memory or 0,
        enforce_eager=role.enforce_eager,
        prefix_caching=role.prefix_caching,
        target_gap_ms=_target_gap_ms(role, device) if has_itl_target else None,
    )


def _target_gap_ms(role: RoleConfig, device: Device) -> float | None:
    if role.target_gap_ms is None:
        return DEFAULT_TARGET_GAP_MS if device == "cuda" else None
    return role.target_gap_ms or None  # 0 turns it off


class FittedContext(NamedTuple):
    max_model_len: int
    notes: list[str]
    left_to_vllm: bool = False  # let vLLM shorten max_model_len if its KV cache is too small


class ModelSizer:
    def __init__(
        self, config: DeploymentConfig, model: ModelInfo, engine: EngineName, device: Device, dtype: Dtype
    ) -> None:
        self._config = config
        self._model = model
        self._engine = engine
        self._device = device
        self._size_notes: list[str] = []

        self._requested_context = config.max_model_len
        if engine == "vllm":
            lengths = [vllm_max_model_len(config, config.role(section)) for section in SECTIONS]
            self._requested_context = min((length for length in lengths if length is not None), default=None)
        elif model.spec and (config.max_model_len or 0) > model.spec.max_positions:
            limit = model.spec.max_positions
            cause = f"--max-model-len {config.max_model_len} exceeds the model's {limit} positions."
            raise Fixable(cause, [{"max_model_len": limit}], "Lower it.")
        self._wanted_context = self._requested_context or model.max_positions or 0
        self._shortest_context = self._requested_context or min(self._wanted_context, MIN_DEFAULT_CONTEXT)

        self.settings = {each: section_settings(config, each, device, dtype, self._wanted_context) for each in SECTIONS}
        self._usual_settings = dict(self.settings)
        footprints = {section: self._footprint(section) for section in SECTIONS}
        self.footprints = {section: footprint for section, footprint in footprints.items() if footprint}

    def requirements(self, max_model_len: int) -> Requirements:
        if self._engine == "vllm":  # vLLM shrinks a default max_model_len itself, so only the minimum must fit
            max_model_len = self._shortest_context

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

    def place(self, hardware: Inventory) -> DeploymentPlan:
        """Places the ranks, halving the default max_num_batched_tokens while activations leave too little for KV."""
        while True:
            try:
                plan = plan_deployment(hardware, self.requirements(self._shortest_context))
            except DoesNotFit as error:
                crowded = [section for section in self.footprints if section in error.sections]
                if not self._halve_token_budget(crowded, SHORTEST_STEP_TOKENS):
                    raise
            else:
                no_room, little_room = self._short_of_kv(plan, 0), self._short_of_kv(plan, 1)
                if not (
                    self._halve_token_budget(little_room, SHORT_STEP_TOKENS)
                    or self._halve_token_budget(no_room, SHORTEST_STEP_TOKENS)
                ):
                    return plan

    def _short_of_kv(self, plan: DeploymentPlan, kv_per_step_byte: int) -> list[Section]:
        """The roles whose KV cache is below its minimum, or below `kv_per_step_byte` times their activation memory."""
        crowded = []
        for instance in plan.instances:
            footprint = self.footprints.get(instance.section)
            if footprint and not footprint.fixed_kv:
                sizes = [size for size in map(footprint.kv_bytes, instance.ranks) if size is not None]
                least = footprint.requirement(self._shortest_context).kv
                if sizes and min(sizes) < max(kv_per_step_byte * footprint.step_memory, least * ESTIMATE_MARGIN):
                    crowded.append(instance.section)
        return crowded

    def _halve_token_budget(self, sections: list[Section], shortest: int) -> bool:
        """Halves max_num_batched_tokens for the role with the largest activations. False if none can be halved."""
        if self._engine != "native":
            return False
        for section in sorted(sections, key=lambda each: -self.footprints[each].step_memory):
            settings = self.settings[section]
            half = settings.max_num_batched_tokens // 2
            if not self._config.role(section).max_num_batched_tokens and half >= max(shortest, settings.max_num_seqs):
                self.settings[section] = replace(settings, max_num_batched_tokens=half)
                self.footprints[section] = self._footprint(section) or self.footprints[section]
                return True
        return False

    def fit_context(self, plan: DeploymentPlan) -> FittedContext:
        wanted = self._wanted_context
        cache = smallest_cache(self.footprints, plan)
        if cache is None or self._requested_context == 0:  # 0 means that vLLM picks the length that fits
            return FittedContext(wanted, [])
        is_requested = bool(self._requested_context)
        if self._engine == "native":
            return FittedContext(*fit_max_model_len(cache, wanted, is_requested=is_requested))
        notes = check_vllm_context(cache, wanted, is_requested=is_requested)
        return FittedContext(wanted, notes, left_to_vllm=bool(notes) and not is_requested)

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

    def _footprint(self, section: Section) -> RankFootprint | None:
        model, settings = self._model, self.settings[section]
        if self._engine == "native":
            try:
                return native_footprint(model.spec, settings) if model.spec else None
            except Refused as refusal:
                if model.spec is None or settings.tp == 1:
                    raise
                native_footprint(model.spec, replace(settings, tp=1))  # if TP 1 fails too, raise that error instead
                cause = first_sentence(str(refusal))
                raise Fixable(f"{cause}.", other_tps(self._config, model, section), "Lower the TP size.") from None
        if not model.hf_config:
            return None
        try:
            footprint = vllm_footprint(self._config, self._config.role(section), model, settings)
        except UnknownSize as reason:
            self._size_notes.append(f"Memory is not checked, as {reason}.")
            return None
        self._size_notes += footprint.notes
        return footprint

    def _prefill_kv_limit(self, footprint: RankFootprint) -> int | None:
        """The most KV that prefill needs: one full-length prompt, plus some prompts that are still being sent."""
        if self._config.colocated or self._engine == "vllm" or not footprint.cache:
            return None
        num_tokens = int(self._wanted_context / ESTIMATE_MARGIN) + PREFILL_SPARE_TOKENS
        return footprint.cache.sequence_bytes(num_tokens)


def is_memory_known(hardware: Inventory, plan: DeploymentPlan) -> bool:
    host_memory = {node.name: node.memory for node in hardware.nodes}
    ranks = [rank for instance in plan.instances for rank in instance.ranks]
    return all(rank.gpu.memory_total if rank.gpu else host_memory.get(rank.node) for rank in ranks)
