"""DeepSeek-V4's attention: one head that is both key and value, over a sliding window plus compressed KV entries.

A layer has up to five caches: the window, its compressor's tail and entries, and the same two for its indexer. The tail
holds the compressor's projections of the latest tokens. It is stored as a short sliding window, not a running state, so
that rejected draft tokens can be recomputed, and KV transfer and prefix caching need no special case.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from disagg.cache.groups import AttentionSpec, CompositeSpec
from disagg.kernels.specs import AttentionOptions, PagedCache
from disagg.layers.attention import Attention, CacheRead
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.feed_forward import MAX_SIDE_STREAM_TOKENS
from disagg.layers.indexer import Indexer, IndexerConfig
from disagg.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from disagg.layers.module import Module, Tensor, TensorSlice, Weight, as_slice
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.interface import Matrix
from disagg.layers.rope import RotaryEmbedding
from topology.errors import Refused


@dataclass(frozen=True)
class CompressedAttentionConfig:
    hidden_size: int
    num_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int  # each group of heads has its own first output projection
    o_lora_rank: int
    window: int
    norm_eps: float
    ratio: int = 0  # tokens per compressed entry; 0 if the layer has only the sliding window
    indexer: IndexerConfig | None = None  # without one, a token attends to every entry


class Compressor(Module):
    """Compresses every `ratio` tokens into one entry. With an indexer, an entry also covers the previous group."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        config: CompressedAttentionConfig,
        entry: AttentionSpec,
        rope: RotaryEmbedding,
    ) -> None:
        dim = entry.dim
        num_groups = 2 if config.indexer else 1
        width = num_groups * dim
        tail = AttentionSpec(2 * num_groups, num_heads=1, dim=dim, window=num_groups * config.ratio, is_exact=True)
        self.cache_specs = (tail, replace(entry, ratio=config.ratio))
        self.projections = [Projection(f"{name}.wkv", width), Projection(f"{name}.wgate", width)]
        self.input_width = 2 * width
        self._position_bias = Weight([TensorSlice(f"{name}.ape", (config.ratio, width))], "float32")
        self._norm = RMSNorm(context, f"{name}.norm", dim, config.norm_eps)
        self._rope = rope

    def __call__(self, projected: Tensor, batch: LayerBatch, tail: PagedCache, entries: PagedCache) -> None:
        """`projected` is the output of `projections`, [tokens, input_width]."""
        self.kernels.store(projected, tail)
        norm = (self._norm.weight.data, self._norm.eps)
        self.kernels.compress(tail, entries, batch.row_positions, self._position_bias.data, norm, self._rope.cos_sin)


class PooledIndexer(Indexer):
    """An indexer over compressed entries. It has its own compressor, which makes one key per entry."""

    def __init__(
        self, context: BuildContext, name: str, config: CompressedAttentionConfig, rope: RotaryEmbedding
    ) -> None:
        assert config.indexer
        super().__init__(context, name, config.indexer, rope)
        # no `rotated_dim`: DeepSeek quantizes the RoPE part of these keys too
        key = AttentionSpec(parts=1, num_heads=1, dim=config.indexer.head_dim)
        self._compressor = Compressor(context, f"{name}.compressor", config, key, rope)
        self.cache_specs = self._compressor.cache_specs
        self.projections = [*self._compressor.projections, self.weights_projection]

    def prepare(self, projected: Tensor, batch: LayerBatch, tail: PagedCache, keys: PagedCache) -> Tensor:
        """Takes the output of `projections`, [tokens, n]. Caches the keys, and returns the head weights for `pick`."""
        self._compressor(projected[:, : self._compressor.input_width], batch, tail, keys)
        return batch.outputs_of(projected[:, self._compressor.input_width :])

    def _rotated_part(self, heads: Tensor) -> Tensor:
        return heads[..., -self._rope.cos_sin.shape[1] :]


class CompressedAttention(Attention):
    def __init__(
        self, context: BuildContext, name: str, config: CompressedAttentionConfig, rope: RotaryEmbedding
    ) -> None:
        if config.o_groups % context.tp.size:
            raise Refused(
                f"TP {context.tp.size} does not divide the {config.o_groups} groups of the attention's output "
                "(o_groups). Use a TP size that does."
            )
        dim = config.head_dim
        heads = context.tp.shard(config.num_heads)
        groups = context.tp.shard(config.o_groups)
        o_size = config.o_groups * config.o_lora_rank
        local_o = as_slice(groups, config.o_lora_rank)
        super().__init__(context, RowParallelLinear(context, f"{name}.wo_b", o_size, config.hidden_size, local_o))
        self._config = config
        self._rope = rope
        self._num_groups = len(groups)

        inputs = [Projection(f"{name}.wq_a", config.q_lora_rank), Projection(f"{name}.wkv", dim)]
        self._q_kv_proj = ColumnParallelLinear(context, config.hidden_size, inputs)
        self._q_a_norm = RMSNorm(context, f"{name}.q_norm", config.q_lora_rank, config.norm_eps)
        q_proj = Projection(f"{name}.wq_b", config.num_heads * dim, as_slice(heads, dim))
        self._q_proj = ColumnParallelLinear(context, config.q_lora_rank, [q_proj])
        self._kv_norm = RMSNorm(context, f"{name}.kv_norm", dim, config.norm_eps)
        self._sinks = Weight([TensorSlice(f"{name}.attn_sink", (config.num_heads,), (as_slice(heads),))], "float32")
        o_a_shape = (o_size, config.num_heads * dim // config.o_groups)
        self._o_a_proj = context.weight_format.expanded(Matrix(f"{name}.wo_a", o_a_shape, (local_o,)))

        latent = AttentionSpec(parts=1, num_heads=1, dim=dim, rotated_dim=rope.dim)
        self._compressor = Compressor(context, f"{name}.compressor", config, latent, rope) if config.ratio else None
        self._indexer = PooledIndexer(context, f"{name}.indexer", config, rope) if config.indexer else None
        parts = [part for part in (self._compressor, self._indexer) if part]
        if projections := [each for part in parts for each in part.projections]:  # one GEMM, as all of them read x
            self._compressors_proj = ColumnParallelLinear(context.unquantized(), config.hidden_size, projections)
        pooled = [spec for part in parts for spec in part.cache_specs]
        self._window = replace(latent, window=config.window)
        self._num_heads = len(heads)
        self.cache_spec = CompositeSpec((self._window, *pooled))

    def cache_reads(self) -> list[CacheRead]:
        config = self._config
        flops = 4 * self._num_heads * config.head_dim
        reads = [CacheRead(self._window, flops)]
        if self._compressor:
            reads.append(
                CacheRead(self._compressor.cache_specs[1], flops, config.indexer.top_k if config.indexer else 0)
            )
        return [*reads, self._indexer.cache_read(self._indexer.cache_specs[1])] if self._indexer else reads

    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        config, cos_sin = self._config, self._rope.cos_sin
        window, *pooled = batch.caches
        rows = batch.output_positions
        finish_compressing = self._start(lambda x: self._compress(x, batch), x) if pooled else lambda: x
        q_latent, kv = self._q_kv_proj(x).split([config.q_lora_rank, config.head_dim], 1)
        q_latent = self._q_a_norm(q_latent)
        if self._indexer:
            finish_queries = self._start(lambda q_latent: self._queries(q_latent, kv, batch), q_latent)
            picks = self._indexer.pick(q_latent, batch, pooled[3], finish_compressing)
            q = finish_queries()
        else:
            q, picks = self._queries(q_latent, kv, batch), None
            finish_compressing()
        entries = pooled[1] if pooled else None
        options = AttentionOptions(config.head_dim**-0.5, value_dim=config.head_dim)
        heads = self.kernels.sparse_attention(q, rows, window, entries, picks, options, self._sinks.data)
        # Undo RoPE, since the keys double as values.
        self.kernels.rotate(heads[..., -cos_sin.shape[1] :], (rows.positions, cos_sin), interleaved=True, inverse=True)

        by_group = heads.view(len(heads), self._num_groups, -1).transpose(0, 1)
        o_a = self._o_a_proj.data.view(self._num_groups, config.o_lora_rank, -1)
        out = heads.new_empty(len(heads), self._num_groups, config.o_lora_rank)
        out.transpose(0, 1).baddbmm_(by_group, o_a.mT, beta=0)  # in place, so that no transposed copy is needed
        return out.flatten(1)

    def _start(self, compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """Returns a function that gives compute(x). A small batch's kernels run on a side stream meanwhile."""
        if len(x) <= MAX_SIDE_STREAM_TOKENS:
            return self.kernels.start_on_side_stream(compute, x)
        return lambda: compute(x)

    def _compress(self, x: Tensor, batch: LayerBatch) -> Tensor:
        """Writes x [tokens, hidden] to the compressed caches. Returns the indexer's head weights, or else x."""
        assert self._compressor
        projected, width = self._compressors_proj(x), self._compressor.input_width
        self._compressor(projected[:, :width], batch, *batch.caches[1:3])
        return self._indexer.prepare(projected[:, width:], batch, *batch.caches[3:]) if self._indexer else x

    def _queries(self, q_latent: Tensor, kv: Tensor, batch: LayerBatch) -> Tensor:
        """Writes kv [tokens, dim] to the window, and makes queries [rows, heads, dim] of q_latent [tokens, rank]."""
        eps, cos_sin, positions = self._config.norm_eps, self._rope.cos_sin, batch.output_positions.positions
        kv_rope = (batch.positions, cos_sin)
        self.kernels.norm_and_rotate(kv[:, None], self._kv_norm.weight.data, eps, kv_rope, batch.caches[0])
        q = self._q_proj(batch.outputs_of(q_latent)).view(len(positions), -1, self._config.head_dim)
        self.kernels.norm_and_rotate(q, None, eps, (positions, cos_sin), None)
        return q
