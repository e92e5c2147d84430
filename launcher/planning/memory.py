"""Estimates a rank's memory use, and the longest context that fits in the KV cache that remains."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple, Protocol

from disagg.cache.groups import CacheGroups
from disagg.layers.context import Communicator
from disagg.layers.delta_net import GatedDeltaNet
from disagg.layers.feed_forward import FeedForward
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import Decoder, ModelConfig
from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.scheduler.plan import MAX_DRAFT_ROWS
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES
from launcher.config.parsing import write_size
from launcher.planning.remedies import Change, Fixable
from topology.inventory import GIB, MIB, format_size
from topology.plan import DeploymentPlan, RankMemory, RankPlan, Section

CUDA_CONTEXT_AND_GRAPHS = GIB
STAGING = GIB
CPU_PROCESS = GIB // 2
BASE_NUM_SEQS = 256  # the sizes above cover the tables of this many batch slots
MIN_DEFAULT_CONTEXT = 1024  # the default max_model_len may shrink to fit the KV cache, but not below this
ESTIMATE_MARGIN = 0.9  # count on this share of the estimated KV space, as the engine's profiling may find less


class CacheSizes(Protocol):
    """Converts between a number of tokens and the KV cache bytes that they take on one rank."""

    def sequence_bytes(self, num_tokens: int) -> int: ...

    def tokens_within(self, num_bytes: int) -> int: ...


@dataclass(frozen=True)
class RankFootprint:
    """The memory use of one rank of a role, in bytes, independent of which GPU it gets."""

    weights: int
    working_memory: int  # an estimate of activations, CUDA context, graphs and staging buffers
    fixed_kv: int | None  # --kv-cache-memory; None if the KV cache takes all remaining memory
    cache: CacheSizes | None  # None if the size of the model's KV is not known
    step_memory: int = 0  # the part of the working memory that grows with max_num_batched_tokens

    def requirement(self, max_model_len: int) -> RankMemory:
        """The rank's minimum memory. Without a fixed size, the KV cache must hold one sequence of max_model_len."""
        one_sequence = self.cache.sequence_bytes(max_model_len) if self.cache else 0
        return RankMemory(self.weights, self.fixed_kv or one_sequence, self.working_memory, kv_grows=not self.fixed_kv)

    def kv_bytes(self, rank: RankPlan) -> int | None:
        """The size of the rank's KV cache. None if that depends on a GPU whose memory is unknown."""
        if self.fixed_kv or not rank.gpu or not rank.gpu.memory_total:
            return self.fixed_kv
        return max(int(rank.memory_fraction * rank.gpu.memory_total) - self.weights - self.working_memory, 0)

    def kv_tokens(self, rank: RankPlan, margin: float = 1.0) -> int | None:
        kv_bytes = self.kv_bytes(rank)
        return None if kv_bytes is None or not self.cache else self.cache.tokens_within(int(kv_bytes * margin))


class _Shard(NamedTuple):
    """The sizes of a role's largest rank, as a maximum over its pipeline stages."""

    first_stage: Decoder
    weight_bytes: int
    rope_bytes: int
    mlps: list[FeedForward]


def _fullest_shard(model: ModelConfig, settings: EngineSettings) -> _Shard:
    """Normalizes the settings that layers ignore, so that the search for remedies mostly hits `_build`'s cache."""
    ignored = replace(settings, max_num_batched_tokens=1, max_num_seqs=1, kv_cache_bytes=None)
    return _build(model, replace(ignored, target_gap_ms=None, catch_up_gap_ms=None))


@lru_cache(maxsize=32)
def _build(model: ModelConfig, settings: EngineSettings) -> _Shard:
    """Builds each pipeline stage as its last TP and EP rank would, without loading weights, and reads the sizes."""
    ep_size = settings.dp if settings.expert_parallel else 1
    tp, ep = Communicator(settings.tp - 1, settings.tp), Communicator(ep_size - 1, ep_size)
    decoders = [model.build(settings, tp, ep, stage) for stage in range(settings.pp)]
    stages = [decoder.modules() + (decoder.draft.modules() if decoder.draft else []) for decoder in decoders]
    return _Shard(
        decoders[0],
        max(sum(each.own_weight_bytes() for each in stage) for stage in stages),
        max(sum(each.table_bytes for each in stage if isinstance(each, RotaryEmbedding)) for stage in stages),
        [module for stage in stages for module in stage if isinstance(module, FeedForward)],
    )


def weight_bytes(model: ModelConfig, settings: EngineSettings) -> int:
    return _fullest_shard(model, settings).weight_bytes


def first_stage(model: ModelConfig, settings: EngineSettings) -> Decoder:
    return _fullest_shard(model, settings).first_stage


def cache_groups(model: ModelConfig, settings: EngineSettings) -> CacheGroups:
    stage = first_stage(model, settings)
    return CacheGroups(stage.cache_specs, settings, stage.stage_starts)


def overhead_bytes(model: ModelConfig, settings: EngineSettings) -> int:
    """An estimate of everything but weights and KV. Activations peak in the widest MLP, or in sharded experts."""
    _, _, rope_bytes, mlps = _fullest_shard(model, settings)
    width = max(mlp.local_width for mlp in mlps)
    num_tokens = settings.max_num_batched_tokens
    longest_step = min(num_tokens, SATURATING_TOKENS + settings.max_model_len + settings.max_num_seqs)
    mlp_numbers = max(3 * width * num_tokens, *(mlp.exchange_width * longest_step for mlp in mlps))
    step_bytes = (2 * model.hidden_size * num_tokens + mlp_numbers) * ITEM_BYTES[settings.dtype]
    process_bytes = CUDA_CONTEXT_AND_GRAPHS + STAGING if settings.device == "cuda" else CPU_PROCESS
    expanded_bytes = 0
    if model.quantization or settings.quantization:  # long prefills dequantize one dense matrix at a time for cuBLAS
        qkv_rows = (model.num_heads + 2 * model.num_kv_heads) * model.head_dim // settings.tp
        expanded_bytes = max(2 * width, qkv_rows) * model.hidden_size * ITEM_BYTES[settings.dtype]
    drafting_bytes = _drafting_bytes(first_stage(model, settings), settings)
    working_bytes = (
        step_bytes + drafting_bytes + model.extra_working_bytes(settings) + model.image_working_bytes(settings)
    )
    slot_bytes = max(0, settings.max_num_seqs - BASE_NUM_SEQS) * _slot_bytes(model, settings)
    return process_bytes + rope_bytes + expanded_bytes + working_bytes + slot_bytes


def _slot_bytes(model: ModelConfig, settings: EngineSettings) -> int:
    """A batch slot's rows in the sampler's two penalty tables, and in each cache group's block table."""
    block_sizes = cache_groups(model, settings).block_sizes
    return 3 * model.vocab_size + 4 * len(block_sizes) * ceil(settings.max_model_len / min(block_sizes))


def _drafting_bytes(stage: Decoder, settings: EngineSettings) -> int:
    """The n-gram drafter's tokens, the hidden states that EAGLE-3 joins, and the inputs that recurrent layers keep."""
    history_bytes = 4 * settings.max_num_seqs * settings.max_model_len if settings.speculate == "ngram" else 0
    numbers = 2 * len(stage.tapped_layers) * stage.config.hidden_size * settings.max_num_batched_tokens
    if settings.speculate:
        attentions = (layer.attention for layer in stage.layers)
        numbers += MAX_DRAFT_ROWS * sum(each.input_width for each in attentions if isinstance(each, GatedDeltaNet))
    return history_bytes + numbers * ITEM_BYTES[settings.dtype]


def native_footprint(model: ModelConfig, settings: EngineSettings) -> RankFootprint:
    working_memory = overhead_bytes(model, settings)
    return RankFootprint(
        weights=weight_bytes(model, settings),
        working_memory=working_memory,
        fixed_kv=settings.kv_cache_bytes,
        cache=cache_groups(model, settings),
        step_memory=working_memory - overhead_bytes(model, replace(settings, max_num_batched_tokens=1)),
    )


class SmallestCache(NamedTuple):
    tokens: int  # a conservative estimate of its capacity
    section: Section
    footprint: RankFootprint

    @property
    def remedy(self) -> str:
        return "--kv-cache-memory" if self.footprint.fixed_kv else "TP or --gpu-memory-utilization"

    def refusal(self, max_model_len: int) -> Fixable:
        """The error for a fixed-size KV cache that cannot hold one sequence of `max_model_len`."""
        assert self.footprint.cache and self.footprint.fixed_kv
        needed = self.footprint.cache.sequence_bytes(max_model_len)
        enough = needed // MIB + 1
        # two sizes to try, since some blocks are reserved
        sizes = [write_size(size * MIB) for size in (enough, enough + enough // 8 + 1)]
        larger: list[Change] = [{self.section: {"kv_cache_memory": size}} for size in sizes]
        return Fixable(
            f"{self.section}'s KV cache of {format_size(self.footprint.fixed_kv)} holds {self.tokens} tokens, and one "
            f"sequence of {max_model_len} needs {format_size(needed)}.",
            [larger, [{"max_model_len": self.tokens}] if self.tokens else []],
            f"Raise --{self.section}-kv-cache-memory (a size such as 2GiB), or lower --max-model-len.",
        )


def smallest_cache(footprints: Mapping[Section, RankFootprint], plan: DeploymentPlan) -> SmallestCache | None:
    """The KV cache that holds the fewest tokens, over all ranks. None if no rank's capacity is known."""
    caches = []
    for instance in plan.instances:
        if footprint := footprints.get(instance.section):
            margin = 1.0 if footprint.fixed_kv else ESTIMATE_MARGIN
            capacities = [footprint.kv_tokens(rank, margin) for rank in instance.ranks]
            caches += [SmallestCache(each, instance.section, footprint) for each in capacities if each is not None]
    return min(caches, key=lambda cache: (cache.tokens, cache.section), default=None)


def fit_max_model_len(cache: SmallestCache, wanted: int, *, is_requested: bool) -> tuple[int, list[str]]:
    """Shrinks a default max_model_len to fit the KV cache, with a note. Raises if a user-given one does not fit."""
    tokens = cache.tokens
    if not cache.footprint.fixed_kv:
        # placement already checked that this many fit
        tokens = max(tokens, wanted if is_requested else MIN_DEFAULT_CONTEXT)
    if tokens >= wanted:
        return wanted, []
    if is_requested or tokens == 0:
        raise cache.refusal(wanted)
    shortage = f"The context is {tokens} tokens, not the model's {wanted}: the KV cache holds no more."
    return tokens, [f"{shortage} Raise {cache.remedy}."]
