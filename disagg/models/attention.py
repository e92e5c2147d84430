"""Grouped-query attention."""

import torch
from torch import Tensor

from disagg.kernels.interface import HeadNorms, Queries, Rotary
from disagg.models.batch import Batch
from disagg.models.shard import ALL, Shard, widened
from disagg.models.weights import Weights
from kv_transfer.cache import KVTensor

Heads = tuple[Tensor, Tensor, Tensor | None]  # q, k, v


class Attention:
    def __init__(self, shard: Shard, weights: Weights, name: str) -> None:
        spec, dim = shard.spec, shard.spec.head_dim
        heads, first = shard.tp.share(spec.heads), shard.tp.share(spec.kv_heads).start
        kv_heads = slice(first, first + max(1, spec.kv_heads // shard.tp.size))
        parts = {"q": (spec.heads, heads), "k": (spec.kv_heads, kv_heads), "v": (spec.kv_heads, kv_heads)}

        def fused(kind: str, *inputs: int) -> Tensor:
            return torch.cat([
                weights.take(f"{name}.{part}_proj.{kind}", (count * dim, *inputs), widened(mine, dim))
                for part, (count, mine) in parts.items()
            ])  # fmt: skip

        self._shard = shard
        self._split = [mine.stop - mine.start for _, mine in parts.values()]
        self._qkv, self._qkv_bias = fused("weight", spec.hidden), fused("bias") if spec.qkv_bias else None
        self._out = weights.take(f"{name}.o_proj.weight", (spec.hidden, spec.heads * dim), ALL, widened(heads, dim))
        biased = spec.output_bias and shard.tp.rank == 0
        self._out_bias = weights.take(f"{name}.o_proj.bias", (spec.hidden,)) if biased else None
        self._norms = None
        if spec.qk_norm:
            query, key = (weights.take(f"{name}.{part}_norm.weight", (dim,)) for part in "qk")
            self._norms = HeadNorms(query, key, spec.norm_eps)

    def project(self, x: Tensor, batch: Batch, rotary: Rotary, cache: KVTensor) -> Heads:
        kernels = self._shard.kernels
        qkv = kernels.linear(x, self._qkv, self._qkv_bias, kernels.spare_rows(batch.queries))
        q, k, v = qkv.view(len(x), -1, self._shard.spec.head_dim).split(self._split, 1)
        kernels.rotate_and_store(q, k, v, rotary, self._norms, cache, batch.slots)
        return q, k, v

    def add_to(self, residual: Tensor, heads: Heads, queries: Queries, cache: KVTensor) -> None:
        spec = self._shard.spec
        mixed = self._shard.kernels.attend(*heads, cache, queries, spec.attention_scale, spec.head_dim)
        self._shard.add_partial(residual, mixed.flatten(1), self._out)
        if self._out_bias is not None:
            residual.add_(self._out_bias, alpha=spec.residual_scale)
