"""DeepSeek's latent attention. Queries move into the latent's space, so the cache is never expanded into heads."""

import torch
from torch import Tensor

from disagg.checkpoint.spec import LatentSpec
from disagg.kernels.interface import Queries, Rotary
from disagg.models.attention import Heads
from disagg.models.batch import Batch
from disagg.models.shard import ALL, Shard, widened
from disagg.models.weights import Weights
from kv_transfer.cache import KVTensor

NORM_EPS = 1e-6  # fixed in DeepSeek's own code, whatever the config says


class LatentAttention:
    def __init__(self, shard: Shard, latent: LatentSpec, weights: Weights, name: str) -> None:
        spec, heads = shard.spec, shard.tp.share(shard.spec.heads)
        self._shard, self._latent = shard, latent
        self._q_down = None
        if latent.query_rank:
            self._q_down = weights.take(f"{name}.q_a_proj.weight", (latent.query_rank, spec.hidden))
            self._q_norm = weights.take(f"{name}.q_a_layernorm.weight", (latent.query_rank,))
        q_name, q_inputs = ("q_b_proj", latent.query_rank) if latent.query_rank else ("q_proj", spec.hidden)
        q = weights.take(
            f"{name}.{q_name}.weight", (spec.heads * spec.head_dim, q_inputs), widened(heads, spec.head_dim)
        )
        self._q = self._halved(q.view(-1, spec.head_dim, q_inputs)).flatten(0, 1)
        kv_down = weights.take(f"{name}.kv_a_proj_with_mqa.weight", (latent.kv_rank + latent.rope_dim, spec.hidden))
        self._kv_down = self._halved(kv_down)
        self._kv_norm = weights.take(f"{name}.kv_a_layernorm.weight", (latent.kv_rank,))
        both = latent.plain_dim + latent.value_dim
        up = weights.take(f"{name}.kv_b_proj.weight", (spec.heads * both, latent.kv_rank), widened(heads, both))
        self._key_up, self._value_up = up.view(-1, both, latent.kv_rank).split([latent.plain_dim, latent.value_dim], 1)
        shape = (spec.hidden, spec.heads * latent.value_dim)
        self._out = weights.take(f"{name}.o_proj.weight", shape, ALL, widened(heads, latent.value_dim))

    def project(self, x: Tensor, batch: Batch, rotary: Rotary, cache: KVTensor) -> Heads:
        kernels, latent = self._shard.kernels, self._latent
        k = kernels.linear(x, self._kv_down)
        k[:, : latent.kv_rank] = kernels.rms_norm(k[:, : latent.kv_rank], self._kv_norm, NORM_EPS)
        if self._q_down is not None:
            x = kernels.rms_norm(kernels.linear(x, self._q_down), self._q_norm, NORM_EPS)
        heads = kernels.linear(x, self._q).view(len(x), len(self._key_up), -1)
        plain, turning = heads.split([latent.plain_dim, latent.rope_dim], 2)
        q = torch.cat([(plain.transpose(0, 1) @ self._key_up).transpose(0, 1), turning], 2).contiguous()
        kernels.rotate_and_store(q, k[:, None], None, rotary, None, cache, batch.slots)
        return q, k, None

    def add_to(self, residual: Tensor, heads: Heads, queries: Queries, cache: KVTensor) -> None:
        shard = self._shard
        mixed = shard.kernels.attend(*heads, cache, queries, shard.spec.attention_scale, self._latent.kv_rank)
        values = (mixed.transpose(0, 1) @ self._value_up.mT).transpose(0, 1)
        shard.add_partial(residual, values.flatten(1), self._out)

    def _halved(self, weight: Tensor) -> Tensor:
        """Reorders the rotated outputs from neighbouring pairs into two halves, as the kernels rotate them."""
        if not self._latent.interleaved:
            return weight
        plain, turning = weight[..., : -self._latent.rope_dim, :], weight[..., -self._latent.rope_dim :, :]
        return torch.cat([plain, turning[..., 0::2, :], turning[..., 1::2, :]], -2)
