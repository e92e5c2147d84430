"""DeepSeek's lightning indexer: a few small heads that select the top-k cache entries ("picks") for each token.

It is replicated on every TP rank, so all ranks select the same entries without a collective.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from disagg.cache.groups import AttentionSpec
from disagg.kernels.specs import MAX_INDEX_SCORES, PagedCache
from disagg.layers.attention import CacheRead
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.linear import ColumnParallelLinear, Projection
from disagg.layers.module import Module, Tensor
from disagg.layers.norm import LayerNorm
from disagg.layers.rope import RotaryEmbedding
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES

KEY_NORM_EPS = 1e-6  # fixed regardless of rms_norm_eps, as in DeepSeek's code and vLLM


@dataclass(frozen=True)
class IndexerConfig:
    hidden_size: int
    q_lora_rank: int
    num_heads: int
    head_dim: int
    top_k: int
    rope_interleave: bool

    def working_bytes(self, settings: EngineSettings) -> int:
        """The memory that the largest batch needs for the indexer's queries, scores and picks."""
        num_tokens = settings.max_num_batched_tokens
        token_bytes = self.num_heads * self.head_dim * ITEM_BYTES[settings.dtype] + 4 * self.top_k
        return num_tokens * token_bytes + 4 * min(MAX_INDEX_SCORES, num_tokens * settings.max_model_len)


class Indexer(Module, ABC):
    def __init__(self, context: BuildContext, name: str, config: IndexerConfig, rope: RotaryEmbedding) -> None:
        self._config = config
        self._rope = rope
        q_proj = Projection(f"{name}.wq_b", config.num_heads * config.head_dim)
        self._q_proj = ColumnParallelLinear(context, config.q_lora_rank, [q_proj])
        self.weights_projection = Projection(f"{name}.weights_proj", config.num_heads)  # never quantized

    def cache_read(self, keys: AttentionSpec) -> CacheRead:
        return CacheRead(keys, flops=2 * self._config.num_heads * self._config.head_dim)

    @abstractmethod
    def _rotated_part(self, heads: Tensor) -> Tensor:
        """[..., head_dim] -> a view of the dimensions that RoPE applies to."""

    def _rotate(self, heads: Tensor, positions: Tensor) -> None:
        self.kernels.rotate(self._rotated_part(heads), (positions, self._rope.cos_sin), self._config.rope_interleave)

    def pick(self, q_latent: Tensor, batch: LayerBatch, keys: PagedCache, head_weights: Callable[[], Tensor]) -> Tensor:
        """q_latent [tokens, q_lora_rank] -> the output rows' picks, [rows, top_k].

        `head_weights` gives [rows, heads]. It is called as late as possible, and must leave the step's keys cached.
        DeepSeek's scores have two more constant factors. They are omitted, as they do not change the ranking.
        """
        config = self._config
        rows = batch.output_positions
        q = self._q_proj(batch.outputs_of(q_latent)).unflatten(1, (config.num_heads, config.head_dim))
        self._rotate(q, rows.positions)
        max_entries = ceil(len(self._rope.cos_sin) / keys.ratio)
        return self.kernels.pick_entries(q, head_weights(), keys, rows, config.top_k, max_entries)


class TokenIndexer(Indexer):
    """An indexer that caches one key per token (DeepSeek-V3.2)."""

    def __init__(self, context: BuildContext, name: str, config: IndexerConfig, rope: RotaryEmbedding) -> None:
        super().__init__(context, name, config, rope)
        self.cache_spec = AttentionSpec(parts=1, num_heads=1, dim=config.head_dim)
        self._k_proj = ColumnParallelLinear(context, config.hidden_size, [Projection(f"{name}.wk", config.head_dim)])
        self._weights_proj = ColumnParallelLinear(context.unquantized(), config.hidden_size, [self.weights_projection])
        self._k_norm = LayerNorm(f"{name}.k_norm", config.head_dim, KEY_NORM_EPS)

    def __call__(self, x: Tensor, q_latent: Tensor, batch: LayerBatch, keys: PagedCache) -> Tensor:
        k = self._k_norm(self._k_proj(x))
        self._rotate(k[:, None], batch.positions)
        self.kernels.store(k, keys)
        return self.pick(q_latent, batch, keys, lambda: self._weights_proj(batch.outputs_of(x)))

    def _rotated_part(self, heads: Tensor) -> Tensor:
        return heads[..., : self._rope.cos_sin.shape[1]]
