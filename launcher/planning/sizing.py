"""Weighs the model and its context length against memory."""

from collections.abc import Mapping
from math import ceil

from disagg.checkpoint.spec import ModelSpec
from disagg.settings import EngineSettings
from launcher.config.schema import RoleConfig
from launcher.planning.footprint import block_bytes, overhead_bytes, weight_bytes
from topology.errors import Refused
from topology.inventory import format_size
from topology.plan import DeploymentPlan, RankPlan
from topology.wishes import MemoryNeed, Section

SHORTEST_DEFAULT = 1024  # a GPU that holds fewer tokens is refused, unless --max-model-len asks for fewer
ESTIMATE_MARGIN = 0.9  # the engine measures its own overhead, and may find less room than we did


def native_need(spec: ModelSpec, settings: EngineSettings) -> MemoryNeed:
    kv = settings.kv_cache_bytes or _sequence_bytes(spec, settings, settings.max_model_len)
    return MemoryNeed(weight_bytes(spec, settings), kv, overhead_bytes(spec, settings), not settings.kv_cache_bytes)


def vllm_need(spec: ModelSpec, settings: EngineSettings, role: RoleConfig) -> MemoryNeed | None:
    """Only what is certain. Extra arguments may quantize or offload the weights."""
    if role.vllm_args:
        return None
    weights = weight_bytes(spec, settings) // role.pp
    return MemoryNeed(weights, role.kv_cache_memory or 1 << 20, kv_grows=not role.kv_cache_memory)


def fit_max_model_len(
    spec: ModelSpec, settings: Mapping[Section, EngineSettings], plan: DeploymentPlan, asked: int | None
) -> tuple[int, list[str]]:
    """The context length, and a note if it had to be less than the model's."""
    if asked and asked > spec.max_positions:
        raise Refused(f"--max-model-len {asked} exceeds the model's {spec.max_positions} positions; lower it.")
    wanted = asked or spec.max_positions
    held, section = min(
        (_tokens_held(spec, settings[instance.section], rank, wanted), instance.section)
        for instance in plan.instances
        for rank in instance.ranks
    )
    if held >= wanted:
        return wanted, []
    size = settings[section].kv_cache_bytes
    if size and (asked or not held):
        needed = format_size(_sequence_bytes(spec, settings[section], wanted))
        raise Refused(
            f"{section}'s KV cache of {format_size(size)} holds {held} tokens, and one sequence of {wanted} needs "
            f"{needed}. Raise --{section}-kv-cache-memory (a size such as 2GiB), or lower --max-model-len."
        )
    if asked:
        return asked, []  # the planner has found room for it, if not with our margin
    remedy = "--kv-cache-memory" if size else "TP or --gpu-memory-utilization"
    return held, [
        f"The context is {held} tokens, not the model's {wanted}: the KV cache holds no more. Raise {remedy}."
    ]


def _tokens_held(spec: ModelSpec, settings: EngineSettings, rank: RankPlan, otherwise: int) -> int:
    if settings.kv_cache_bytes:
        return settings.kv_cache_bytes // block_bytes(spec, settings) * settings.block_size
    if not (rank.gpu and rank.gpu.memory_total):
        return otherwise
    room = rank.memory_fraction * rank.gpu.memory_total - weight_bytes(spec, settings) - overhead_bytes(spec, settings)
    return max(int(room * ESTIMATE_MARGIN) // block_bytes(spec, settings) * settings.block_size, SHORTEST_DEFAULT)


def _sequence_bytes(spec: ModelSpec, settings: EngineSettings, tokens: int) -> int:
    return ceil(tokens / settings.block_size) * block_bytes(spec, settings)
