"""Estimates the memory of one vLLM rank, for any model and with any `vllm_args`.

Each size is a lower bound, so a plan is refused only if it certainly does not fit. A likely problem gives a note.
"""

import json
import re
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from disagg.cache.groups import AttentionSpec
from disagg.layers.quant.modelopt import asks_for_fp8_kv, is_modelopt
from disagg.settings import EngineSettings
from launcher.config.deployment import DeploymentConfig, RoleConfig
from launcher.config.parsing import parse_size
from launcher.config.vllm_options import FIT_TO_MEMORY, parse_token_count, vllm_flag_values
from launcher.planning.memory import RankFootprint, SmallestCache
from launcher.planning.model import ModelInfo
from launcher.planning.vllm_weights import UnknownSize, rank_weight_bytes
from topology.inventory import GIB, MIB
from topology.plan import RankMemory

WORKING_MEMORY = 2 * GIB  # a guess at activations, graphs and buffers, which vLLM measures as it starts
OPAQUE_FLAGS = ("--config", "--hf-config-path", "--revision", "--offload-group-size", "--quantization-config")
HARMLESS_OVERRIDES = {"rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings"}
UNCOUNTED_FLAGS = {"--speculative-config": "a draft model", "-sc": "a draft model", "--enable-lora": "LoRA adapters"}


@dataclass(frozen=True)
class VllmCacheSizes:
    token_bytes: float  # on one rank, averaged over a full-length sequence
    block_size: int

    def sequence_bytes(self, num_tokens: int) -> int:
        return ceil(num_tokens * self.token_bytes)

    def tokens_within(self, num_bytes: int) -> int:
        num_blocks = int(num_bytes // (self.token_bytes * self.block_size))
        return max(num_blocks - 1, 0) * self.block_size  # vLLM reserves a null block


@dataclass(frozen=True)
class VllmFootprint(RankFootprint):
    kv_is_certain: bool = False  # whether vLLM is known to cache every token in every layer, as `cache` says
    utilization: float | None = None  # a --gpu-memory-utilization in vllm_args, which overrides ours
    notes: tuple[str, ...] = ()

    def requirement(self, max_model_len: int) -> RankMemory:
        if self.fixed_kv:  # then vLLM ignores --gpu-memory-utilization
            return RankMemory(self.weights, self.fixed_kv, utilization=self.utilization, within_utilization=False)
        kv = self.cache.sequence_bytes(max_model_len) if self.cache and self.kv_is_certain else MIB
        return RankMemory(self.weights, kv, kv_grows=True, utilization=self.utilization)


def vllm_footprint(
    config: DeploymentConfig, role: RoleConfig, model: ModelInfo, settings: EngineSettings
) -> VllmFootprint:
    """Raises UnknownSize. `settings` is what the built-in engine would run with."""
    flags = vllm_flag_values(role.vllm_args)
    if config.quantization:
        flags.setdefault("--quantization", config.quantization)
    _check_sizes_are_knowable(flags)
    float_bytes = 4 if flags.get("--dtype", config.dtype) in ("float32", "float") else 2  # vLLM's auto is 16 bits
    weights = rank_weight_bytes(model, role, flags, float_bytes)
    weights -= (_number(flags, "--cpu-offload-gb") or 0) * GIB

    kv_dtype = flags.get("--kv-cache-dtype", role.kv_cache_dtype)
    if kv_dtype == "auto" and is_modelopt(model.quantization_config) and asks_for_fp8_kv(model.quantization_config):
        kv_dtype = "fp8"
    kv_item_bytes = {"auto": float_bytes, "float32": 4, "bfloat16": 2, "float16": 2}.get(kv_dtype, 1)
    token_items = sum(_items_per_token(layer, role.tp, settings.max_model_len) for layer in _attention_layers(model))
    context_ranks = _number(flags, "--decode-context-parallel-size") or _number(flags, "-dcp") or 1
    token_bytes = token_items * kv_item_bytes / role.pp / context_ranks
    default_block_size = role.block_size or (16 if settings.device == "cuda" else 128)
    block_size = ceil(_number(flags, "--block-size") or default_block_size)
    has_cache = token_bytes > 0 and "--num-gpu-blocks-override" not in flags

    notes = [f"The memory of {what} is not counted." for flag, what in UNCOUNTED_FLAGS.items() if flag in flags]
    if not has_cache:
        notes.append(f"Only the weights are checked, as the size of {config.model}'s KV is not known.")
    return VllmFootprint(
        weights=max(int(weights), 0),
        working_memory=WORKING_MEMORY,
        fixed_kv=_size(flags.get("--kv-cache-memory-bytes")) or settings.kv_cache_bytes,
        cache=VllmCacheSizes(token_bytes, block_size) if has_cache else None,
        kv_is_certain=_has_plain_kv(model, kv_dtype),
        utilization=_number(flags, "--gpu-memory-utilization"),
        notes=tuple(notes),
    )


def vllm_max_model_len(config: DeploymentConfig, role: RoleConfig) -> int | None:
    """The max_model_len that vLLM is given. 0 stands for `auto`, with which vLLM fits it to its memory."""
    given = vllm_flag_values(role.vllm_args).get("--max-model-len", "")
    if given in FIT_TO_MEMORY:
        return 0
    count = str(parse_token_count(given))
    return int(count) if count.isdecimal() else config.max_model_len


def check_vllm_context(cache: SmallestCache, wanted: int, *, is_requested: bool) -> list[str]:
    """Returns a note if one full-length sequence may not fit. vLLM then fails to start, unless it gets `auto`."""
    footprint = cache.footprint
    assert isinstance(footprint, VllmFootprint) and footprint.cache
    if cache.tokens >= wanted:
        return []
    shortage = f"{cache.section}'s KV cache may hold only {cache.tokens} tokens, and one sequence has {wanted}"
    if not is_requested:
        return [f"vLLM will shorten the context to what fits: {shortage}. Raise {cache.remedy}."]
    if footprint.kv_is_certain and footprint.fixed_kv and footprint.fixed_kv < footprint.cache.sequence_bytes(wanted):
        raise cache.refusal(wanted)
    return [f"vLLM may refuse to start: {shortage}. Lower --max-model-len, or raise {cache.remedy}."]


def _check_sizes_are_knowable(flags: dict[str, str]) -> None:
    opaque = [flag for flag in flags if flag.partition(".")[0] in OPAQUE_FLAGS or flag.startswith("--hf-overrides.")]
    if flags.get("--load-format") in ("bitsandbytes", "gguf"):
        opaque.append("--load-format")
    try:
        if json.loads(flags.get("--hf-overrides", "{}")).keys() - HARMLESS_OVERRIDES:
            opaque.append("--hf-overrides")
    except (ValueError, AttributeError):
        opaque.append("--hf-overrides")
    if opaque:
        raise UnknownSize(f"{opaque[0]} in vllm_args can change the model's size")


def _attention_layers(model: ModelInfo) -> list[AttentionSpec]:
    """The layers that cache KV; others keep a small state, if anything. For an unknown family, this is a guess."""
    if model.cache_specs:
        return [each for each in model.cache_specs if isinstance(each, AttentionSpec)]
    if latent := model.find_size("kv_lora_rank"):
        full = AttentionSpec(parts=1, num_heads=1, dim=latent + (model.find_size("qk_rope_head_dim") or 0))
    else:
        full = AttentionSpec(parts=2, num_heads=model.num_kv_heads, dim=model.head_dim)

    text = model.text_config
    uses_window = text.get("use_sliding_window", True)
    window = model.find_size("sliding_window", "attention_chunk_size") if uses_window else None
    windowed = replace(full, window=window or 0)
    kinds = text.get("layer_types") or text.get("layers_block_type")
    if not isinstance(kinds, list):
        return [windowed] * (model.find_size("num_hidden_layers", "n_layer") or 0)
    by_kind = {"full_attention": full, "attention": full, "sliding_attention": windowed, "chunked_attention": windowed}
    return [by_kind[kind] for kind in map(str, kinds) if kind in by_kind]


def _items_per_token(layer: AttentionSpec, tp: int, context: int) -> float:
    """How many KV elements one rank caches for a token, averaged over a full-length sequence."""
    cached_share = min(layer.window / context, 1) if layer.window and context else 1
    return layer.parts * max(layer.num_heads // tp, 1) * layer.dim * cached_share


def _has_plain_kv(model: ModelInfo, kv_dtype: str) -> bool:
    """Whether the KV size is certain: every layer has full attention, and the checkpoint does not select fp8 KV."""
    is_full = [isinstance(each, AttentionSpec) and not each.window for each in model.cache_specs]
    has_kv_scales = any(name.endswith((".k_scale", ".kv_scale")) for name in model.headers)
    asks_for_fp8 = re.search(r'"kv_cache\w*": (?!null)', json.dumps(model.quantization_config))
    is_known_dtype = not (has_kv_scales or asks_for_fp8) if kv_dtype == "auto" else re.match("fp8|b?float", kv_dtype)
    return bool(is_full and all(is_full) and is_known_dtype)


def _number(flags: dict[str, str], flag: str) -> float | None:
    """None unless it is a positive number. vLLM reports other values itself."""
    value = flags.get(flag, "")
    return float(value) or None if re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", value) else None


def _size(value: Any) -> int | None:
    try:
        return parse_size(value)
    except ValueError:
        return None
