"""Predicts a step's time from the model's own layers and a device's rates.

Each kind of work takes the root of the summed squares of its memory time and its compute time. That is a roofline with
a round corner, which is how GEMMs behave where neither limit dominates. A GPU's step takes at least as long as its
host needs to launch it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, hypot, log2, prod
from typing import NamedTuple

from disagg.cache.groups import AttentionSpec, StateSpec
from disagg.layers.attention import CacheRead
from disagg.layers.context import Communicator
from disagg.layers.feed_forward import Experts
from disagg.layers.linear import VocabParallelEmbedding
from disagg.layers.module import Weight
from disagg.layers.quant.interface import ExpertsMethod, LinearMethod
from disagg.layers.quant.packed import PackedLinear
from disagg.models.base import Decoder, DecoderLayer, ModelConfig
from disagg.models.drafts.layer import DraftLayer
from disagg.scheduler.graph_limits import max_lockstep_tokens
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES, KVLayout
from launcher.simulate.rates import DeviceRates

ACTIVATION_PASSES = 10  # a layer reads or writes a token's hidden state this often, outside its GEMMs
LOGIT_BYTES = 16  # that sampling moves for each logit
MAX_UNQUANTIZED_TOKENS = 16  # in a smaller batch, an fp8 GEMM takes 16-bit inputs
QUANTIZE_BYTES = 3  # that are read and written to convert one input of a GEMM to fp8
# A chunk takes the dense attention kernels if it has more tokens, or if the paged kernel would take longer for a layer.
DENSE_CHUNK_TOKENS, DENSE_CHUNK_SECONDS = 512, 1e-3
EXPERT_TILE_ROWS = 32  # half a tile: the padding that an expert's GEMM computes on average
ATTENTION_KERNELS = 2  # in a layer, besides those that are counted with its weights
EXPERT_KERNELS = 4  # likewise: routing, sorting, the activation and the weighted sum
# The paged kernel's rates, as shares of the device's. With fp8 KV, it converts every tile that it reads.
PAGED_FLOPS = 0.76
PAGED_FP8_BYTES = 0.85
SHARED_TILE_ROWS = 32  # decodes that read a shared prefix together
MAX_PREFILL_GRAPH, MAX_MIXED_GRAPH = 2048, 4096  # tokens; a larger step launches each kernel from Python
# NCCL sends a small message by a protocol with less bandwidth, and a large one by a protocol with more latency.
LOW_LATENCY_SLOWDOWN = 3
BULK_LATENCIES = 3


class Batch(NamedTuple):
    decode_lengths: Sequence[int] = ()
    prompt_chunks: Sequence[tuple[int, int]] = ()  # each one's first position, and its tokens
    num_drafts: int = 0  # for each decode
    shared_prefixes: Sequence[tuple[int, int]] = ()  # each one's tokens, and the number of decodes that share it

    @property
    def num_tokens(self) -> int:
        return len(self.decode_lengths) * (1 + self.num_drafts) + sum(count for _, count in self.prompt_chunks)


class _Gemm(NamedTuple):
    num_bytes: int
    num_parameters: int
    is_fp8: bool = False


class _ExpertGemm(NamedTuple):
    gemm: _Gemm  # of all of this rank's experts
    share: float  # of the tokens that each expert gets


@dataclass(frozen=True)
class StageWork:
    """What one rank of a pipeline stage holds. Equal layers are counted, not listed."""

    num_layers: int
    num_kernels: int
    num_fp8_gemms: int  # outside experts; a GPU quantizes the input of each in a kernel of its own
    fp8_input_size: int  # summed over them
    gemms: list[_Gemm]
    experts: Counter[_ExpertGemm]
    reads: Counter[tuple[CacheRead, int]]  # each with the bytes of one entry
    head: _Gemm | None
    hidden_bytes: int  # of one token
    vocab_size: int
    draft: "StageWork | None" = None  # one pass of the draft network
    draft_follows: bool = False  # it also runs on every batch; an EAGLE or MTP layer only writes KV, which is left out


@cache
def model_work(model: ModelConfig, settings: EngineSettings) -> list[StageWork]:
    ep = Communicator(0, settings.dp if settings.expert_parallel else 1)
    stages = (model.build(settings, Communicator(0, settings.tp), ep, stage) for stage in range(settings.pp))
    return [_stage_work(stage, settings) for stage in stages]


def _stage_work(stage: Decoder, settings: EngineSettings) -> StageWork:
    head = None
    if stage.is_last_stage:
        head = _Gemm(stage.head.weight_bytes(), stage.head.weight_bytes() // ITEM_BYTES[settings.dtype])
    work = _layers_work(stage, stage.layers, head, settings)
    if isinstance(stage.draft, Decoder):
        return replace(work, draft=_stage_work(stage.draft, settings), draft_follows=True)
    if stage.draft:
        has_own_head = any(isinstance(each, VocabParallelEmbedding) for each in stage.draft.modules())
        return replace(work, draft=_layers_work(stage, [stage.draft], _Gemm(0, 0) if has_own_head else head, settings))
    return work


def _layers_work(
    stage: Decoder, layers: Sequence[DecoderLayer | DraftLayer], head: _Gemm | None, settings: EngineSettings
) -> StageWork:
    modules = [module for layer in layers for module in layer.modules()]
    methods = [module for module in modules if isinstance(module, LinearMethod | ExpertsMethod)]
    in_methods = {part for method in methods for part in method.modules()}
    weights = [module for module in modules if isinstance(module, Weight) and module not in in_methods]
    gemms = [_gemm(method) for method in methods if isinstance(method, LinearMethod)]
    gemms += [_Gemm(weight.weight_bytes(), prod(weight.shape)) for weight in weights if len(weight.shape) == 2]
    by_format = [[gemm for gemm in gemms if gemm.is_fp8 == is_fp8] for is_fp8 in (False, True)]
    fp8_inputs = [each.in_features for each in methods if isinstance(each, PackedLinear) and each.kind == "fp8"]
    return StageWork(
        num_layers=len(layers),
        num_kernels=len(weights) + sum(map(_num_kernels, methods)) + ATTENTION_KERNELS * len(layers),
        num_fp8_gemms=len(fp8_inputs),
        fp8_input_size=sum(fp8_inputs),
        gemms=[
            _Gemm(sum(each.num_bytes for each in same), sum(each.num_parameters for each in same), same[0].is_fp8)
            for same in by_format
            if same
        ],
        experts=Counter(_expert_gemm(module) for module in modules if isinstance(module, Experts)),
        reads=Counter(
            (read, _entry_bytes(read, settings)) for layer in layers for read in layer.attention.cache_reads()
        ),
        head=head,
        hidden_bytes=prod(stage.hidden_shape) * ITEM_BYTES[settings.dtype],
        vocab_size=stage.config.vocab_size,
    )


def _num_kernels(method: LinearMethod | ExpertsMethod) -> int:
    if isinstance(method, ExpertsMethod):
        return 2 + EXPERT_KERNELS
    return 2 if isinstance(method, PackedLinear) else 1  # a quantized GEMM is split, and its parts are then summed


def _gemm(method: LinearMethod | ExpertsMethod) -> _Gemm:
    return _Gemm(method.weight_bytes(), method.num_parameters, method.kind == "fp8")


def _expert_gemm(experts: Experts) -> _ExpertGemm:
    config = experts.config
    method = next(module for module in experts.modules() if isinstance(module, ExpertsMethod))
    return _ExpertGemm(_gemm(method), config.top_k / config.num_experts)


def _entry_bytes(read: CacheRead, settings: EngineSettings) -> int:
    """On one rank. A recurrent state is one entry, which is read and written."""
    spec = read.spec
    if isinstance(spec, StateSpec):
        return 2 * spec.rows * KVLayout(1, 1, spec.num_heads, spec.dim, "float32", settings.tp).token_bytes
    shape = (1, spec.parts, spec.num_heads, spec.dim)
    return KVLayout(*shape, settings.kv_cache_dtype, settings.tp, rotated_dim=spec.rotated_dim).token_bytes


class StepTimer:
    def __init__(
        self, work: list[StageWork], settings: EngineSettings, rates: DeviceRates, spans_islands: bool
    ) -> None:
        self._stages = work
        self._settings = settings
        self._rates = rates
        self._paged_flops, self._kv_rate = rates.attention_flops, rates.kv_bytes_per_second
        if rates.device == "cuda":
            self._paged_flops *= PAGED_FLOPS
            self._kv_rate *= PAGED_FP8_BYTES if settings.kv_cache_dtype == "fp8" else 1
        self._link_rate = rates.network_bytes_per_second if spans_islands else rates.link_bytes_per_second

    def stage_seconds(self, batches: Sequence[Batch]) -> list[float]:
        """Takes one batch, or one for each data-parallel rank that shares the experts. Those wait for each other."""
        num_tokens = [batch.num_tokens for batch in batches]
        return [
            max(
                max(self._own_seconds(stage, *each) for each in zip(batches, num_tokens, strict=True))
                + self._expert_seconds(stage, num_tokens)
                + (max(self._drafting_seconds(stage, batch) for batch in batches) if stage.draft else 0),
                self._launch_seconds(stage, batches[num_tokens.index(max(num_tokens))]),
            )
            for stage in self._stages
        ]

    def _launch_seconds(self, stage: StageWork, batch: Batch) -> float:
        """The host's time for a step. It overlaps with the GPU's, so only a small model is bound by it."""
        rates = self._rates
        seconds = rates.launch_seconds + len(batch.decode_lengths) * rates.launch_sequence_seconds
        max_graph_tokens = MAX_MIXED_GRAPH if batch.decode_lengths else MAX_PREFILL_GRAPH
        if self._settings.expert_parallel:
            max_graph_tokens = max_lockstep_tokens(self._settings.dp)
        if self._settings.enforce_eager or (batch.prompt_chunks and batch.num_tokens > max_graph_tokens):
            seconds += stage.num_kernels * rates.eager_kernel_seconds
        return seconds

    def _drafting_seconds(self, stage: StageWork, batch: Batch) -> float:
        def one_pass(draft: StageWork, batch: Batch) -> float:
            seconds = self._own_seconds(draft, batch, batch.num_tokens) - self._rates.step_seconds
            return seconds + self._expert_seconds(draft, [batch.num_tokens])

        assert stage.draft
        seconds = batch.num_drafts * one_pass(stage.draft, Batch(batch.decode_lengths))
        return seconds + (one_pass(replace(stage.draft, head=_Gemm(0, 0)), batch) if stage.draft_follows else 0)

    def _own_seconds(self, stage: StageWork, batch: Batch, num_tokens: int) -> float:
        rates = self._rates
        num_sequences = len(batch.decode_lengths) * (1 + batch.num_drafts) + len(batch.prompt_chunks)
        hidden_bytes = num_tokens * stage.hidden_bytes
        seconds = rates.step_seconds + stage.num_kernels * rates.kernel_seconds
        seconds += stage.num_layers * (
            num_sequences * rates.sequence_seconds
            + ACTIVATION_PASSES * hidden_bytes / rates.activation_bytes_per_second
            + 2 * self._collective_seconds(self._settings.tp, 2 * hidden_bytes)
        )
        if rates.device == "cuda" and num_tokens > MAX_UNQUANTIZED_TOKENS:
            quantized_bytes = QUANTIZE_BYTES * num_tokens * stage.fp8_input_size
            seconds += stage.num_fp8_gemms * rates.kernel_seconds + quantized_bytes / rates.activation_bytes_per_second
        for gemm in stage.gemms:
            seconds += self._gemm_seconds(gemm, num_tokens)
        for (read, entry_bytes), count in stage.reads.items():
            seconds += count * self._attention_seconds(read, entry_bytes, batch)
        if not stage.head:
            return seconds + rates.collective_seconds + hidden_bytes / self._link_rate  # to the next stage
        sampling = num_sequences * stage.vocab_size * LOGIT_BYTES / rates.activation_bytes_per_second
        return seconds + self._gemm_seconds(stage.head, num_sequences) + sampling

    def _gemm_seconds(self, gemm: _Gemm, num_rows: float) -> float:
        rates = self._rates
        reading = gemm.num_bytes / rates.weight_bytes_per_second
        computing = 2 * num_rows * gemm.num_parameters / (rates.fp8_flops if gemm.is_fp8 else rates.flops)
        if not rates.repack_bytes_per_second:
            return hypot(reading, computing)
        # BLAS either reads the weights once for each row, or repacks them and then computes.
        return min(
            hypot(max(num_rows, 1) * reading, computing), gemm.num_bytes / rates.repack_bytes_per_second + computing
        )

    def _attention_seconds(self, read: CacheRead, entry_bytes: int, batch: Batch) -> float:
        kv_rate, flops = self._kv_rate / entry_bytes, self._rates.attention_flops
        ratio, limit = read.tokens_per_entry, read.max_entries
        lengths = batch.decode_lengths
        entries = (sum(min(length, limit * ratio) for length in lengths) if limit else sum(lengths)) / ratio
        rows = 1 + batch.num_drafts  # they share one read of the KV, unless each picks its own entries
        seconds = 0.0
        if isinstance(read.spec, AttentionSpec) and read.spec.shares_prefixes:
            for length, count in batch.shared_prefixes:
                entries -= count * length
                padded_rows = ceil(count * rows / SHARED_TILE_ROWS) * SHARED_TILE_ROWS
                seconds += hypot(length / kv_rate, length * padded_rows * read.flops / self._paged_flops)
        seconds += hypot(entries * (rows if read.top_k else 1) / kv_rate, entries * rows * read.flops / flops)
        for start, count in batch.prompt_chunks:
            mean_entries, last_entries = (start + count / 2) / ratio, (start + count) / ratio
            if limit:
                mean_entries, last_entries = min(mean_entries, limit), min(last_entries, limit)
            computing = count * mean_entries * read.flops / self._paged_flops
            if count > DENSE_CHUNK_TOKENS or (self._rates.device == "cuda" and computing > DENSE_CHUNK_SECONDS):
                computing = count * mean_entries * (read.dense_flops or read.flops) / flops
            seconds += hypot(last_entries / kv_rate, computing)
        return seconds

    def _expert_seconds(self, stage: StageWork, tokens_by_rank: list[int]) -> float:
        """Assumes that tokens choose experts evenly. Ranks exchange their tokens padded to the longest batch."""
        seconds = 0.0
        num_tokens = sum(tokens_by_rank)
        for (gemm, share), count in stage.experts.items():
            active = 1 - (1 - share) ** num_tokens
            rows = num_tokens * share + (active * EXPERT_TILE_ROWS if self._rates.device == "cuda" else 0)
            exchanged = len(tokens_by_rank) * max(tokens_by_rank) * stage.hidden_bytes
            seconds += count * (
                self._gemm_seconds(gemm._replace(num_bytes=int(active * gemm.num_bytes)), rows)
                + 2 * self._collective_seconds(len(tokens_by_rank), exchanged)
            )
        return seconds

    def _collective_seconds(self, num_ranks: int, num_bytes: int) -> float:
        """An all-gather of this many bytes, on a ring. An all-reduce costs as much as one of twice its size."""
        if num_ranks == 1:
            return 0.0
        latency = self._rates.collective_seconds * (0.3 + 0.7 * log2(num_ranks))
        sending = num_bytes * (num_ranks - 1) / num_ranks / self._link_rate
        return latency + min(LOW_LATENCY_SLOWDOWN * sending, BULK_LATENCIES * self._rates.collective_seconds + sending)
