"""DeepSeek's multi-head latent attention (MLA): over every token, or over those that an indexer picks."""

from dataclasses import dataclass

from disagg.cache.groups import AttentionSpec, CompositeSpec
from disagg.kernels.specs import AttentionOptions
from disagg.layers.attention import CacheRead, PagedAttention
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.indexer import TokenIndexer
from disagg.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from disagg.layers.module import Tensor, WeightLoader, as_slice
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.interface import Matrix
from disagg.layers.rope import RotaryEmbedding


@dataclass(frozen=True)
class LatentAttentionConfig:
    hidden_size: int
    num_heads: int
    q_lora_rank: int  # 0 if queries are not compressed
    kv_lora_rank: int
    qk_nope_head_dim: int  # the part of a query or key head that is not rotated
    qk_rope_head_dim: int
    v_head_dim: int
    softmax_scale: float
    rope_interleave: bool  # RoPE pairs adjacent dimensions (GPT-J style), not the two halves (NeoX style)
    norm_eps: float


class LatentAttention(PagedAttention):
    """MLA. Each token caches one vector for all heads: the compressed KV latent, followed by the key's RoPE part.

    Decodes and short chunks use the absorbed form: queries are projected into the latent space, and outputs back out.
    Long prefill chunks use the expanded form, which builds K and V per head and needs about a third of the FLOPs.
    """

    def __init__(
        self, context: BuildContext, name: str, config: LatentAttentionConfig, rope: RotaryEmbedding | None
    ) -> None:
        assert rope
        hidden_size = config.hidden_size
        heads = context.tp.shard(config.num_heads)
        v_size = config.num_heads * config.v_head_dim
        o_proj = RowParallelLinear(
            context, f"{name}.o_proj", v_size, hidden_size, as_slice(heads, config.v_head_dim), lora=context.lora
        )
        super().__init__(context, o_proj)
        self.query_dim = config.kv_lora_rank + config.qk_rope_head_dim
        self._latent = AttentionSpec(parts=1, num_heads=1, dim=self.query_dim, rotated_dim=config.qk_rope_head_dim)
        self.cache_spec = self._latent
        self.num_local_heads = len(heads)
        self.softmax_scale = config.softmax_scale
        head_dims = (config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim)
        self.can_be_dense = all(dim % 8 == 0 for dim in head_dims)  # the dense kernel needs 16-byte alignment
        self._config = config
        self._rope = rope

        q_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        q_name = "q_b_proj" if config.q_lora_rank else "q_proj"
        q_proj = Projection(f"{name}.{q_name}", config.num_heads * q_dim, as_slice(heads, q_dim))
        self._q_proj = ColumnParallelLinear(context, config.q_lora_rank or hidden_size, [q_proj], lora=context.lora)
        if config.q_lora_rank:
            q_a_proj = Projection(f"{name}.q_a_proj", config.q_lora_rank)
            self._q_a_proj = ColumnParallelLinear(context, hidden_size, [q_a_proj], lora=context.lora)
            self._q_a_norm = RMSNorm(context, f"{name}.q_a_layernorm", config.q_lora_rank, config.norm_eps)

        kv_a_proj = Projection(f"{name}.kv_a_proj_with_mqa", self.query_dim)
        self._kv_a_proj = ColumnParallelLinear(context, hidden_size, [kv_a_proj], lora=context.lora)
        self._kv_a_norm = RMSNorm(context, f"{name}.kv_a_layernorm", config.kv_lora_rank, config.norm_eps)
        kv_dim = config.qk_nope_head_dim + config.v_head_dim
        kv_b_shape = (config.num_heads * kv_dim, config.kv_lora_rank)
        kv_b_proj = Matrix(f"{name}.kv_b_proj", kv_b_shape, (as_slice(heads, kv_dim),))
        self._kv_b_proj = context.weight_format.expanded(kv_b_proj)

    def load_own_weights(self, loader: WeightLoader) -> None:
        config = self._config
        by_head = self._kv_b_proj.data.view(self.num_local_heads, -1, config.kv_lora_rank)
        # [heads, qk_nope_head_dim, kv_lora_rank] and [heads, v_head_dim, kv_lora_rank]
        self._key_up, self._value_up = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)

    def cache_reads(self) -> list[CacheRead]:
        config = self._config
        absorbed = self.query_dim + config.kv_lora_rank
        expanded = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        per_dim = 2 * self.num_local_heads
        return [CacheRead(self._latent, per_dim * absorbed, dense_flops=per_dim * expanded if self.can_be_dense else 0)]

    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        config = self._config
        rank = config.kv_lora_rank
        latent, k_rope = self._kv_a_proj(x, batch.adapter_slots).split([rank, config.qk_rope_head_dim], 1)
        k = self._with_rope_part(k_rope[:, None])
        k[:, 0, :rank] = self._kv_a_norm(latent)

        q_input = self._q_a_norm(self._q_a_proj(x, batch.adapter_slots)) if config.q_lora_rank else x
        heads = self._q_proj(q_input, batch.adapter_slots).view(len(x), self.num_local_heads, -1)
        q_nope, q_rope = heads.split([config.qk_nope_head_dim, config.qk_rope_head_dim], 2)
        q = self._with_rope_part(q_rope)
        rope = (batch.positions, self._rope.cos_sin)
        self.kernels.rope_and_cache((q, k, None), None, rope, batch.cache, batch.slot_mapping)
        q_nope, q = batch.outputs_of(q_nope), batch.outputs_of(q)

        expanded_spans = batch.attention.dense_prefills
        absorbed_rows = _rows_outside([span.rows for span in expanded_spans], len(q))
        for rows in absorbed_rows:
            q[rows, :, :rank] = _per_head_matmul(q_nope[rows], self._key_up)
        latents = self._read_cache(x, q_input, q, batch, AttentionOptions(self.softmax_scale, value_dim=rank))

        out = q.new_empty(len(q), self.num_local_heads, config.v_head_dim)
        for rows in absorbed_rows:
            out[rows] = _per_head_matmul(latents[rows], self._value_up.mT)
        for span in expanded_spans:
            out[span.rows] = self.kernels.expanded_attention(
                (q_nope, q[..., rank:]), k, self._kv_b_proj.data, batch.cache, batch.attention, span, self.softmax_scale
            )
        return out.flatten(1)

    def _read_cache(
        self, x: Tensor, q_input: Tensor, q: Tensor, batch: LayerBatch, options: AttentionOptions
    ) -> Tensor:
        """q [rows, heads, query_dim] -> [rows, heads, kv_lora_rank]. `x` and `q_input` are for an indexer."""
        return self.kernels.attention((q, None, None), batch.cache, batch.attention, options)

    def _with_rope_part(self, rope: Tensor) -> Tensor:
        """Allocates [tokens, heads, query_dim] that ends with `rope` in NeoX layout. The caller fills in the latent."""
        rank = self._config.kv_lora_rank
        vectors = rope.new_empty(*rope.shape[:2], self.query_dim)
        if self._config.rope_interleave:
            vectors[..., rank:].unflatten(-1, (2, -1)).copy_(rope.unflatten(-1, (-1, 2)).mT)
        else:
            vectors[..., rank:] = rope
        return vectors


def _per_head_matmul(x: Tensor, matrices: Tensor) -> Tensor:
    """[rows, heads, n] and [heads, n, m] -> [rows, heads, m]"""
    return (x.transpose(0, 1) @ matrices).transpose(0, 1)


def _rows_outside(spans: list[slice], num_rows: int) -> list[slice]:
    """The row ranges that the sorted `spans` do not cover."""
    starts = [0, *(span.stop for span in spans)]
    stops = [*(span.start for span in spans), num_rows]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


class SparseLatentAttention(LatentAttention):
    """DeepSeek sparse attention (DSA). A layer with no indexer reuses the top-k picks of the previous indexer."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        config: LatentAttentionConfig,
        rope: RotaryEmbedding | None,
        indexer: TokenIndexer | None,
        top_k: int,
    ) -> None:
        super().__init__(context, name, config, rope)
        self.cache_spec = CompositeSpec((self._latent, indexer.cache_spec) if indexer else (self._latent,))
        self.can_be_dense = False
        self._indexer = indexer
        self._top_k = top_k

    def cache_reads(self) -> list[CacheRead]:
        reads = [read._replace(top_k=self._top_k) for read in super().cache_reads()]
        return [*reads, self._indexer.cache_read(self._indexer.cache_spec)] if self._indexer else reads

    def _read_cache(
        self, x: Tensor, q_input: Tensor, q: Tensor, batch: LayerBatch, options: AttentionOptions
    ) -> Tensor:
        if self._indexer:
            batch.picks = self._indexer(x, q_input, batch, keys=batch.caches[1])
        else:
            assert batch.picks is not None
            batch.picks = batch.outputs_of(batch.picks)
        return self.kernels.sparse_attention(q, batch.output_positions, None, batch.caches[0], batch.picks, options)
