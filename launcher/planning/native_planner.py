"""Plans for the built-in engine: checks its options and its kernels' limits, and fits its defaults to the memory."""

import runpy
from dataclasses import replace
from importlib.util import find_spec
from math import prod
from pathlib import Path

from disagg.router.apis.structured.syntax import REASONING_PARSERS, TOOL_CALL_PARSERS
from disagg.scheduler.graph_limits import MAX_DECODE_SIZE, max_lockstep_tokens
from disagg.settings import Dtype
from kv_transfer.layout import ITEM_BYTES
from launcher.config.deployment import DeploymentConfig
from launcher.planning.candidates import other_tps
from launcher.planning.memory import (
    BASE_NUM_SEQS,
    ESTIMATE_MARGIN,
    RankFootprint,
    SmallestCache,
    fit_max_model_len,
    native_footprint,
)
from launcher.planning.model import ModelInfo
from launcher.planning.remedies import Fixable
from launcher.planning.sizing import EnginePlanner, FittedContext
from launcher.planning.tiers import default_host_cache_bytes
from launcher.planning.tokenizer import check_tokenizer
from launcher.text import first_sentence
from topology.errors import DoesNotFit, Refused
from topology.inventory import Inventory, format_size
from topology.plan import DeploymentPlan, Device, Section
from topology.planner import plan_deployment

PREFILL_SPARE_TOKENS = 32768
# The default max_num_batched_tokens is halved while activations take more memory than the KV cache gets, down to the
# first value. It drops to the second only if the rank would not fit otherwise, as that costs prefill throughput.
SHORT_STEP_TOKENS, SHORTEST_STEP_TOKENS = 2048, 512
# On a GPU, the default max_num_seqs is raised in these steps while the added slots cost at most this share of the KV.
NUM_SEQS_STEP, MAX_SLOTS_SHARE = 128, 0.01


class NativePlanner(EnginePlanner):
    @staticmethod
    def check_options(config: DeploymentConfig, model: ModelInfo, dtype: Dtype, chat_template: str | None) -> list[str]:
        for flag, name, known in (
            ("--tool-call-parser", config.tool_call_parser, TOOL_CALL_PARSERS),
            ("--reasoning-parser", config.reasoning_parser, REASONING_PARSERS),
        ):
            if name is not None and name not in known:
                raise Refused(
                    f"The built-in engine has no {flag} {name!r}. Choose from {', '.join(known)}, or use --engine vllm."
                )
        notes = []
        if model.no_images:
            note = f"The built-in engine serves {config.model} for text only, as {model.no_images}."
            notes.append(f"{note} Images need --engine vllm.")
        if config.load_format != "dummy":
            if model.mismatch:
                raise Refused(f"The built-in engine cannot load {config.model}. {model.mismatch}")
            if model.no_headers:
                notes.append(f"The weights' names and shapes are not checked: {model.no_headers}.")
        return notes + check_tokenizer(config, model.tokenizer, is_native=True)

    @staticmethod
    def check_installed(config: DeploymentConfig, reason: str, device: Device) -> None:
        if device == "cuda" and not _torch_has_cuda():
            raise Refused(
                "This host has GPUs, but the installed torch is a CPU-only build. Install a CUDA build "
                "(pip install --force-reinstall torch), or use --device cpu."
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
                    self._check_kernels(plan)
                    return self._with_more_slots(hardware, plan)

    def memory_advice(self) -> list[str]:
        spec, settings = self._model.spec, next(iter(self.settings.values()))
        if not (spec and spec.vision):
            return []
        weights = sum(map(prod, spec.vision.tensors.values())) * ITEM_BYTES[settings.dtype]
        size = format_size(weights + spec.image_working_bytes(settings))
        return [
            f"""The vision tower takes {size}. To serve text only, give --hf-overrides '{{"vision_config": null}}'."""
        ]

    def default_host_cache(self, hardware: Inventory, plan: DeploymentPlan) -> int:
        return default_host_cache_bytes(self._config, plan.instances, hardware, self.footprints)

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
        for section in sorted(sections, key=lambda each: -self.footprints[each].step_memory):
            settings = self.settings[section]
            half = settings.max_num_batched_tokens // 2
            if not self._config.role(section).max_num_batched_tokens and half >= max(shortest, settings.max_num_seqs):
                self.settings[section] = replace(settings, max_num_batched_tokens=half)
                self.footprints[section] = self._footprint(section) or self.footprints[section]
                return True
        return False

    def _with_more_slots(self, hardware: Inventory, plan: DeploymentPlan) -> DeploymentPlan:
        before = dict(self.settings), dict(self.footprints)
        for section in self.footprints:
            self._raise_max_num_seqs(section, plan)
        try:
            if self.settings != before[0]:
                return plan_deployment(hardware, self.requirements(self._shortest_context))
        except DoesNotFit:
            self.settings, self.footprints = before
        return plan

    def _raise_max_num_seqs(self, section: Section, plan: DeploymentPlan) -> None:
        """Raises the default up to the largest CUDA graph, so that the KV cache is what limits the batch."""
        settings, footprint, spec = self.settings[section], self.footprints[section], self._model.spec
        if not spec or self._device != "cuda" or self._config.role(section).max_num_seqs:
            return
        ranks = [rank for instance in plan.instances if instance.section == section for rank in instance.ranks]
        kv_bytes = min((footprint.kv_bytes(rank) or 0 for rank in ranks), default=0)
        largest = min(MAX_DECODE_SIZE, settings.max_num_batched_tokens)
        if settings.expert_parallel:  # a rank's experts get the tokens of all ranks
            largest = min(largest, max_lockstep_tokens(settings.dp))
        for num_seqs in range(BASE_NUM_SEQS + NUM_SEQS_STEP, largest + 1, NUM_SEQS_STEP):
            larger = replace(settings, max_num_seqs=num_seqs)
            needed = native_footprint(spec, larger)
            if _fixed_bytes(needed) - _fixed_bytes(footprint) > MAX_SLOTS_SHARE * kv_bytes:
                break
            self.settings[section], self.footprints[section] = larger, needed

    def _check_kernels(self, plan: DeploymentPlan) -> None:
        """Refuses what the kernels cannot do on these GPUs. Triton would only fail after the weights have loaded."""
        head_dim = self._model.head_dim
        # KV travels in the narrower dtype, so one role's fp8 reaches every GPU.
        has_fp8_kv = any(self.settings[each.section].kv_cache_dtype == "fp8" for each in plan.instances)
        for instance in plan.instances if self._model.spec else ():
            settings = self.settings[instance.section]
            # Before Ampere (8.0), a larger head overflows the GPU's 64 KiB of shared memory.
            max_head_dim_before_ampere = 128 if settings.dtype == "float32" else 64
            for gpu in (rank.gpu for rank in instance.ranks):
                if gpu is None or gpu.capability is None:
                    continue
                has = f"{instance.name}'s GPU {gpu.id} has {'.'.join(map(str, gpu.capability))}"
                if has_fp8_kv and gpu.capability < (8, 9):
                    cause = f"--kv-cache-dtype fp8 needs compute capability 8.9, and {has}."
                    raise Fixable(cause, [{"kv_cache_dtype": "auto"}], "Leave the option out.")
                if head_dim > max_head_dim_before_ampere and gpu.capability < (8, 0):
                    cause = f"Heads of {head_dim} need compute capability 8.0, and {has}."
                    raise Fixable(cause, [{"engine": "vllm"}], "Use newer GPUs.")

    def _find_requested_context(self) -> int | None:
        spec, requested = self._model.spec, self._config.max_model_len
        if spec and requested and requested > spec.max_positions:
            cause = f"--max-model-len {requested} exceeds the model's {spec.max_positions} positions."
            raise Fixable(cause, [{"max_model_len": spec.max_positions}], "Lower it.")
        return requested

    def _footprint(self, section: Section) -> RankFootprint | None:
        spec, settings = self._model.spec, self.settings[section]
        if spec is None:
            return None
        try:
            return native_footprint(spec, settings)
        except Refused as refusal:
            native_footprint(spec, replace(settings, tp=1))  # if TP 1 fails too, raise that error instead
            cause = first_sentence(str(refusal))
            raise Fixable(f"{cause}.", other_tps(self._config, self._model, section), "Lower the TP size.") from None

    def _fit_context_to(self, cache: SmallestCache, is_requested: bool) -> FittedContext:
        max_model_len, notes = fit_max_model_len(cache, self._wanted_context, is_requested=is_requested)
        return FittedContext(
            max_model_len, notes + self.memory_advice() if notes and not cache.footprint.fixed_kv else notes
        )

    def _prefill_kv_limit(self, footprint: RankFootprint) -> int | None:
        """Prefill needs KV for one full-length prompt, plus some prompts that are still being sent."""
        if self._config.colocated or not footprint.cache:
            return None
        return footprint.cache.sequence_bytes(int(self._wanted_context / ESTIMATE_MARGIN) + PREFILL_SPARE_TOKENS)


def _fixed_bytes(footprint: RankFootprint) -> int:
    """The memory that holds no tokens' KV. A drafter's hidden states are in the cache, with blocks for each slot."""
    return footprint.working_memory + (footprint.cache.sequence_bytes(1) if footprint.cache else 0)


def _torch_has_cuda() -> bool:
    """Reads torch's version file, since importing torch takes seconds."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return False
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    return bool(version["cuda"])
