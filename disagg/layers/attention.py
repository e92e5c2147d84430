"""The attention base classes, and grouped-query attention (GQA) with its variants."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from disagg.cache.groups import AttentionSpec, CacheSpec, StateSpec
from disagg.kernels.specs import QKV, AttentionOptions, PackedWeight
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from disagg.layers.module import Module, Tensor, TensorSlice, Weight, as_slice
from disagg.layers.norm import RMSNorm, ShardedRMSNorm
from disagg.layers.rope import RotaryEmbedding
from kv_transfer.layout import heads_of_rank


class CacheRead(NamedTuple):
    """The work that one query does on one cache, on this rank. The simulator predicts attention's time from it."""

    spec: AttentionSpec | StateSpec
    flops: int  # for each entry
    top_k: int = 0  # if set, only this many entries are read
    dense_flops: int = 0  # if set, long prefill chunks take this many instead

    @property
    def tokens_per_entry(self) -> int:
        return 1 if isinstance(self.spec, StateSpec) else self.spec.ratio

    @property
    def max_entries(self) -> int:
        """0 if there is no limit. A recurrent state is one entry."""
        return 1 if isinstance(self.spec, StateSpec) else self.top_k or self.spec.window


class Attention(Module, ABC):
    cache_spec: CacheSpec

    def __init__(self, context: BuildContext, o_proj: RowParallelLinear) -> None:
        self._tp = context.tp
        self._o_proj = o_proj

    def __call__(self, x: Tensor, batch: LayerBatch, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """residual + scale * attention(x), all [tokens, hidden]. The result may reuse the residual's memory."""
        residual = None if residual is None else batch.outputs_of(residual)
        return self._tp.all_reduce(self._o_proj(self._attend(x, batch), batch.output_slots, residual, scale))

    def add_and_norm(
        self, x: Tensor, batch: LayerBatch, residual: Tensor, scale: float, norm: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        """The result of `__call__`, and its norm."""
        hidden = batch.outputs_of(residual)
        return hidden, self._o_proj.add_and_norm(self._attend(x, batch), batch.output_slots, hidden, scale, norm)

    def input_weight(self) -> Tensor | PackedWeight | None:
        """The weight of the main GEMM that reads x, for `RMSNorm.next_weight`."""
        return None

    def write_cache(self, x: Tensor, batch: LayerBatch) -> None:
        """Writes the KV of x [tokens, hidden], and attends for no query. Kernels need a row, so one is computed."""
        first_row = batch.positions.new_zeros(1)
        self._attend(x, replace(batch, attention=batch.attention.without_queries(), output_rows=first_row))

    @abstractmethod
    def cache_reads(self) -> list[CacheRead]: ...

    @abstractmethod
    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        """Writes all tokens to the cache. Returns this rank's heads for `batch.output_rows`: [rows, heads * dim]."""


class PagedAttention(Attention, ABC):
    """Softmax attention over a paged KV cache. The runner reads these attributes to set up the attention kernels."""

    num_local_heads: int  # query heads on this TP rank
    query_dim: int
    softmax_scale: float
    can_be_dense = False  # whether long prefill chunks may use the non-paged kernels, which are only plain causal


@dataclass(frozen=True)
class GroupedQueryConfig:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    softmax_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # if set, RMSNorm is applied to each query head and key head
    zero_centered_norms: bool = False
    window: int = 0  # sliding window size; 0 for full attention
    sinks: bool = False  # attention sinks: a learned logit per head that joins the softmax but has no value
    input_size: int = field(default=0, repr=False)  # if not hidden_size; the repr is in every stored fingerprint
    image_tokens: int = field(default=0, repr=False)  # if set, images of up to this many tokens attend both ways


class GroupedQueryAttention(PagedAttention):
    def __init__(
        self, context: BuildContext, name: str, config: GroupedQueryConfig, rope: RotaryEmbedding | None
    ) -> None:
        dim = config.head_dim
        self._heads = context.tp.shard(config.num_heads)
        self._kv_heads = heads_of_rank(config.num_kv_heads, context.tp.rank, context.tp.size)
        self._config = config
        self._rope = rope
        local = as_slice(self._heads, dim)
        q_size = config.num_heads * dim
        o_proj = RowParallelLinear(
            context, f"{name}.o_proj", q_size, config.hidden_size, local, config.output_bias, context.lora
        )
        super().__init__(context, o_proj)
        self._kv_spec = AttentionSpec(
            parts=2, num_heads=config.num_kv_heads, dim=dim, window=config.window, whole_tokens=config.image_tokens
        )
        self.cache_spec = self._kv_spec
        self.num_local_heads = len(self._heads)
        self.query_dim = dim
        self.softmax_scale = config.softmax_scale
        self.can_be_dense = not (config.window or config.sinks or config.image_tokens)

        input_size = config.input_size or config.hidden_size
        self._qkv_proj = ColumnParallelLinear(
            context, input_size, self._projections(name), config.qkv_bias, context.lora
        )
        self._q_norm = self._head_norm(context, f"{name}.q_norm")
        self._k_norm = self._head_norm(context, f"{name}.k_norm")
        self._sinks = None
        if config.sinks:
            sinks = TensorSlice(f"{name}.sinks", (config.num_heads,), (as_slice(self._heads),))
            self._sinks = Weight([sinks], "float32")

    def cache_reads(self) -> list[CacheRead]:
        return [CacheRead(self._kv_spec, flops=4 * self.num_local_heads * self.query_dim)]

    def input_weight(self) -> Tensor | PackedWeight:
        return self._qkv_proj.weight

    def _projections(self, name: str) -> list[Projection]:
        """This rank's rows of q_proj, k_proj and v_proj, in this order."""
        config = self._config
        dim = config.head_dim
        return [
            Projection(f"{name}.q_proj", config.num_heads * dim, as_slice(self._heads, dim)),
            Projection(f"{name}.k_proj", config.num_kv_heads * dim, as_slice(self._kv_heads, dim)),
            Projection(f"{name}.v_proj", config.num_kv_heads * dim, as_slice(self._kv_heads, dim)),
        ]

    def _head_norm(self, context: BuildContext, name: str) -> RMSNorm | None:
        config = self._config
        if config.qk_norm_eps is None:
            return None
        return RMSNorm(context, name, config.head_dim, config.qk_norm_eps, config.zero_centered_norms)

    def _project(self, x: Tensor, batch: LayerBatch) -> QKV:
        spare_rows = self.kernels.spare_rows(batch.attention)  # padding, since cuDNN reads past the last token
        heads = self._qkv_proj(x, batch.adapter_slots, spare_rows).view(len(x), -1, self.query_dim)
        q, k, v = heads.split([len(self._heads), len(self._kv_heads), len(self._kv_heads)], 1)
        return q, k, v

    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        q, k, v = self._project(x, batch)
        norms = None
        if self._q_norm:
            norms = (self._q_norm.weight.data, self._k_norm.weight.data if self._k_norm else None, self._q_norm.eps)
        rope = self._rope.for_batch(batch) if self._rope else None
        self.kernels.rope_and_cache((q, k, v), norms, rope, batch.cache, batch.slot_mapping)
        options = AttentionOptions(
            self.softmax_scale, self.query_dim, self._config.window, self._config.image_tokens > 0
        )
        sinks = self._sinks.data if self._sinks else None
        heads = self.kernels.attention((batch.outputs_of(q), k, v), batch.cache, batch.attention, options, sinks)
        return heads.flatten(1)


class ProjectionNormAttention(GroupedQueryAttention):
    """GQA whose QK norm spans the whole projection (all heads together), rather than each head."""

    def __init__(
        self, context: BuildContext, name: str, config: GroupedQueryConfig, rope: RotaryEmbedding | None, eps: float
    ) -> None:
        super().__init__(context, name, config, rope)
        q, k, _ = self._projections(name)
        self._norms = [
            ShardedRMSNorm(context, f"{name}.q_norm", q.out_features, q.local_features, eps),
            ShardedRMSNorm(context, f"{name}.k_norm", k.out_features, k.local_features, eps),
        ]

    def _project(self, x: Tensor, batch: LayerBatch) -> QKV:
        qkv = super()._project(x, batch)
        for heads, norm in zip(qkv, self._norms, strict=False):
            assert heads is not None
            heads.copy_(norm(heads.flatten(1)).view_as(heads))
        return qkv


class GatedAttention(GroupedQueryAttention):
    """GQA with a sigmoid gate on each head's output. The checkpoint's q_proj interleaves queries and gates by head."""

    def __init__(
        self, context: BuildContext, name: str, config: GroupedQueryConfig, rope: RotaryEmbedding | None
    ) -> None:
        super().__init__(context, name, config, rope)
        self._gate_proj = ColumnParallelLinear(
            context, config.hidden_size, self._halves(name, 1), config.qkv_bias, context.lora
        )

    def _halves(self, name: str, half: int) -> list[Projection]:
        """The rows of q_proj with each local head's query (half 0) or gate (half 1)."""
        dim = self._config.head_dim
        starts = [(2 * head + half) * dim for head in self._heads]
        size = 2 * self._config.num_heads * dim
        return [Projection(f"{name}.q_proj", size, slice(start, start + dim)) for start in starts]

    def _projections(self, name: str) -> list[Projection]:
        return self._halves(name, 0) + super()._projections(name)[1:]

    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        return super()._attend(x, batch) * self._gate_proj(batch.outputs_of(x), batch.output_slots).sigmoid_()
